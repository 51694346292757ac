"""The real engine over real stages, in one process and without Ray."""

from itertools import pairwise

import numpy as np
import torch

from cluster.checkpoint.source import ModelSource
from cluster.engine.request import Request
from cluster.engine.scheduler import Engine
from cluster.messages import BatchResult, Sampling
from cluster.model.sampler import sample
from cluster.model.stage import Stage
from tests import tiny


def assert_as_transformers(model, prompts, results):
    """`results` of `Chain.greedy` against one float32 pass over each prompt and its answer."""
    for prompt, (tokens, logits) in zip(prompts, results, strict=True):
        right = tiny.oracle_logits(model, prompt + tokens[:-1])[-len(tokens) :].numpy()
        assert tokens == right.argmax(axis=1).tolist()
        assert np.abs(logits - right).max() < 1e-3


class Chain:
    def __init__(self, model, cuts, devices=None, **options):
        """`devices` has one for each stage. Other options go to them all."""
        source = ModelSource.find(model)
        self.ranges = list(pairwise(cuts))
        each = [{"device": name} for name in devices] if devices else [{}] * len(self.ranges)
        self.stages = [
            Stage(source, [layers], **options | own)
            for layers, own in zip(self.ranges, each, strict=True)
        ]

    def greedy(self, prompts, count, budget=16, blocks=64):
        """For each prompt, the new tokens and the logits that each was chosen from."""
        self.engine = engine = Engine(blocks, len(self.stages), budget, max_running=8)
        for stage in self.stages:
            stage.allocate(blocks)
        requests = [
            Request(list(prompt), len(prompt) + count, Sampling(seed=index))
            for index, prompt in enumerate(prompts)
        ]
        logits = [{} for _ in prompts]
        for request in requests:
            engine.add(request)
        while batches := list(iter(engine.next_batch, None)):
            for batch in batches:
                boundary = {}
                for stage, layers in zip(self.stages, self.ranges, strict=True):
                    boundary = stage.forward(layers, batch.chunks, boundary)
                samples = []
                wanted = [chunk for chunk in batch.chunks if chunk.sampling]
                rows = torch.as_tensor(boundary["logits"]).float().cpu().numpy()
                for chunk, row in zip(wanted, rows, strict=True):
                    logits[chunk.sampling.seed][chunk.end] = row
                    samples.append(sample(row, chunk.sampling, chunk.end))
                engine.complete(BatchResult(batch.id, samples))
        return [
            (request.tokens[-count:], np.stack([rows[end] for end in sorted(rows)]))
            for request, rows in zip(requests, logits, strict=True)
        ]

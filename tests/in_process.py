"""The real engine over real stages, in one process and without Ray."""

from itertools import pairwise

import numpy as np

from cluster.checkpoint.source import ModelSource
from cluster.engine.request import Request
from cluster.engine.scheduler import Engine
from cluster.messages import BatchResult, Sampling
from cluster.model.sampler import sample
from cluster.model.stage import Stage


class Chain:
    def __init__(self, model, cuts, **options):
        source = ModelSource.find(model)
        self.ranges = list(pairwise(cuts))
        self.stages = [Stage(source, [layers], **options) for layers in self.ranges]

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
                for chunk, row in zip(wanted, boundary["logits"], strict=True):
                    logits[chunk.sampling.seed][chunk.end] = row
                    samples.append(sample(row, chunk.sampling, chunk.end))
                engine.complete(BatchResult(batch.id, samples))
        return [
            (request.tokens[-count:], np.stack([rows[end] for end in sorted(rows)]))
            for request, rows in zip(requests, logits, strict=True)
        ]

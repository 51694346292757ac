"""The real engine over real stages, in one process and without Ray."""

import pickle
import random
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch

from cluster.cache_spec import PoolSpec
from cluster.checkpoint.source import ModelSource
from cluster.engine.request import Request
from cluster.engine.scheduler import Scheduler
from cluster.messages import BatchResult, Chunk, Sampling, Scoring
from cluster.model.hf.traced_model import TracedModel
from cluster.model.sampler import sample
from cluster.model.spec import StageSpec
from cluster.model.stage import Stage
from tests.support import tiny

_RANDOM = random.Random(0)
# Longer than any tiny window and than a block. In four blocks they preempt each other.
PROMPTS = [[_RANDOM.randrange(tiny.VOCAB) for _ in range(length)] for length in (1, 29, 62, 7)]


def assert_as_transformers(model, prompts, results):
    """`results` of `Chain.greedy` against one float32 pass over each prompt and its answer."""
    for prompt, (tokens, logits) in zip(prompts, results, strict=True):
        right = tiny.oracle_logits(model, prompt + tokens[:-1])[-len(tokens) :].numpy()
        assert tokens == right.argmax(axis=1).tolist()
        assert np.abs(logits - right).max() < 1e-3


def assert_scores_as_transformers(chain, model, prompt, tolerance=1e-3):
    """The prompt goes in two chunks, and only the second samples."""
    for stage in chain.stages:
        stage.allocate(1)
    first = Chunk(prompt[:3], 0, [0], None, 0, Scoring(0, prompt[1:4], 1))
    second = Chunk(prompt[3:], 3, [0], Sampling(logprobs=0), 0, Scoring(3, prompt[4:], 1))
    early, (drawn, *late) = chain.step([first]), chain.step([second])
    right = tiny.oracle_logits(model, prompt).log_softmax(-1)
    assert [one.token_id for one in early + late] == prompt[1:]
    for one, row in zip([*early, *late, drawn], right, strict=True):
        assert abs(one.logprob - row[one.token_id]) < tolerance


def assert_right_at_every_cut(model, cuts, layers, each_alone=False):
    """Whole and at all the cuts, with packing, chunks and preemption."""
    stages, right = {}, None
    for split in dict.fromkeys([(), *((cut,) for cut in cuts if each_alone), tuple(cuts)]):
        chain = Chain(model, (0, *split, layers), built=stages)
        results = chain.greedy(PROMPTS, 6, blocks=4)
        assert chain.scheduler.preemptions > 0
        right = right or [
            tiny.oracle_logits(model, prompt + tokens[:-1])[-len(tokens) :].numpy()
            for prompt, (tokens, _) in zip(PROMPTS, results, strict=True)
        ]
        for (tokens, logits), expected in zip(results, right, strict=True):
            error = np.abs(logits - expected).max()
            assert error < 1e-3, f"logits are off by {error} with cuts {split}"
            assert tokens == expected.argmax(axis=1).tolist()
            assert np.ptp(expected, axis=1).min() > 0.1, "the logits are too flat to show a fault"
        assert_scores_as_transformers(chain, model, PROMPTS[3], 2e-3)


def stage_of(model, ranges, warm=True, **options):
    """`options` are fields of `StageSpec`, or arguments of `Stage`."""
    source = model if isinstance(model, ModelSource) else ModelSource.find(str(model))
    fields = {name: options.pop(name) for name in options.keys() & StageSpec._fields}
    stage = Stage(StageSpec(source, ranges, **fields), **options)
    if warm:
        stage.warm_up()
    return stage


def steps_of(*stages):
    """By name, since a GPU's tests cannot import the CPU's steps."""
    return {type(step).__name__ for stage in stages for step in stage.compiler.steps.values()}


class Chain:
    def __init__(self, model, cuts, devices=None, built=None, **options):
        """`devices` has one for each stage. `built` keeps stages, by range, for other chains."""
        source = ModelSource.find(model)
        self.ranges = list(pairwise(cuts))
        each = [{"device": name} for name in devices] if devices else [{}] * len(self.ranges)
        built = {} if built is None else built
        # As in a worker, each stage is built from one trace.
        trace = cache(lambda: TracedModel(source.folder()).trace)
        model_of = partial(TracedModel, source.folder(), options.get("quantize"))
        for layers, own in zip(self.ranges, each, strict=True):
            built[layers] = built.get(layers) or stage_of(
                source, [layers], traced_model=model_of(trace=trace()), **options | own
            )
        self.stages = [built[layers] for layers in self.ranges]

    def pools(self, slots=10, window_tokens=1 << 20):
        """Those that its layers need. The window pool holds at most `window_tokens`."""
        layers = [layer for stage in self.stages for layer in stage._runner.attention.values()]
        local = [spec for layer in layers for spec in layer.specs if spec.window]
        slots *= any(stage.state_bytes_per_request for stage in self.stages)
        if not local:
            return PoolSpec(state_slots=slots)
        window, is_chunked = max(s.window for s in local), all(s.is_chunked for s in local)
        return PoolSpec(window, is_chunked, 0, window_tokens, window_tokens, slots)

    def allocate(self, blocks, pools):
        for stage in self.stages:
            stage.allocate(blocks, pools.state_slots, pools.window_blocks(blocks))

    def greedy(self, prompts, count, budget=16, blocks=64):
        """For each prompt, the new tokens and the logits that each was chosen from."""
        self.scheduler = scheduler = Scheduler(blocks, len(self.stages), budget, 8, self.pools())
        self.allocate(blocks, scheduler.pools)
        requests = [
            Request(list(prompt), len(prompt) + count, Sampling(seed=index))
            for index, prompt in enumerate(prompts)
        ]
        logits = [{} for _ in prompts]
        for request in requests:
            scheduler.add(request)
        while batches := list(iter(scheduler.next_batch, None)):
            for batch in batches:
                boundary = {}
                for stage, layers in zip(self.stages, self.ranges, strict=True):
                    boundary, found, _ = stage.forward(layers, batch.chunks, boundary)
                samples = []
                wanted = [chunk for chunk in batch.chunks if chunk.sampling]
                rows = torch.as_tensor(found).float().cpu().numpy() if wanted else []
                for chunk, row in zip(wanted, rows, strict=True):
                    logits[chunk.sampling.seed][chunk.end] = row
                    samples.append(sample(row, chunk.sampling, chunk.end))
                scheduler.complete(BatchResult(batch.id, samples))
        return [
            (request.tokens[-count:], np.stack([rows[end] for end in sorted(rows)]))
            for request, rows in zip(requests, logits, strict=True)
        ]

    def step(self, chunks):
        output, chunks = {}, pickle.loads(pickle.dumps(chunks))
        for stage, layers in zip(self.stages, self.ranges, strict=True):
            output = stage.step(layers, chunks, output)
        return output

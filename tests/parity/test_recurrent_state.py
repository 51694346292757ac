"""Per-request state under failed batches, preemption and requests that end in flight."""

import random
from collections import deque

import pytest

from cluster.cache_spec import PoolSpec
from cluster.checkpoint.source import ModelSource
from cluster.engine.request import Request
from cluster.engine.scheduler import Scheduler
from cluster.messages import BatchResult, Chunk, Sample, Sampling
from tests.support import tiny
from tests.support.in_process import PROMPTS, stage_of

POISON = -7


def fold(state, tokens):
    for token in tokens:
        state = (31 * state + token + 1) % 1009
    return state


class Folding:
    """Two layers, whose states sum up every token so far. A batch can fail between them."""

    def __init__(self):
        self.states = [{}, {}]

    def run(self, batch, fails):
        for states in self.states:
            for chunk in batch.chunks:
                states[chunk.slot] = fold(
                    states.get(chunk.slot, 1) if chunk.start else 0, chunk.token_ids
                )
            if fails:
                return BatchResult(batch.id, error="out of memory")
        wanted = [chunk.slot for chunk in batch.chunks if chunk.sampling]
        return BatchResult(batch.id, [Sample(sum(s[slot] for s in self.states)) for slot in wanted])


@pytest.mark.parametrize("seed", range(100))
def test_state_is_right_whatever_happens_in_flight(seed):
    dice, model, in_flight = random.Random(seed), Folding(), deque()
    scheduler = Scheduler(
        5, dice.randint(1, 4), dice.randint(4, 40), max_running=3, pools=PoolSpec(state_slots=3)
    )
    prompts = [[dice.randrange(99) for _ in range(dice.randint(1, 70))] for _ in range(6)]
    requests = [Request(prompt, len(prompt) + 9, Sampling()) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    failures, holders = 2, {}
    while scheduler.running or scheduler.waiting or in_flight:
        for batch in iter(scheduler.next_batch, None):
            busy = {chunk.slot for earlier in in_flight for chunk in earlier.chunks}
            for entry in scheduler._in_flight[batch.id]:  # A slot changes hands only when idle.
                slot = entry.chunk.slot
                assert holders.get(slot) is entry.allocation or slot not in busy
                holders[slot] = entry.allocation
            in_flight.append(batch)
        fails = failures > 0 and dice.random() < 0.1
        failures -= fails
        for request, sample, _ in scheduler.complete(model.run(in_flight.popleft(), fails)):
            assert sample.token_id == 2 * fold(0, request.tokens[:-1])
        if dice.random() < 0.03:
            scheduler.abort(dice.choice(requests))
    assert (scheduler.kv.states.free, scheduler.kv.main.free) == (3, 5)


def test_a_token_that_always_fails_far_into_a_prompt_fails_its_request_alone():
    scheduler, model, ends = (
        Scheduler(40, 2, 64, max_running=2, pools=PoolSpec(state_slots=2)),
        Folding(),
        {},
    )
    bad, good = Request([1] * 600 + [POISON, 1], 610, Sampling()), Request([2] * 9, 99, Sampling())
    scheduler.add(bad)
    scheduler.add(good)
    for _ in range(10_000):
        for batch in list(iter(scheduler.next_batch, None)):
            result = model.run(batch, any(POISON in chunk.token_ids for chunk in batch.chunks))
            ends |= {out.request: out.finish for out in scheduler.complete(result) if out.finish}
    assert ends == {bad: "error", good: "length"}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.mark.slow
def test_a_real_model_in_a_v_recovers_from_batches_that_fail_halfway(hybrid):
    source, ranges = ModelSource.find(hybrid), [(0, 1), (1, 2), (2, 3), (3, 4)]
    outer, inner = stage_of(source, ranges[::3]), stage_of(source, ranges[1:3])
    scheduler = Scheduler(6, 2, 32, max_running=2, pools=PoolSpec(state_slots=2))
    requests = [Request(list(prompt), len(prompt) + 4, Sampling()) for prompt in PROMPTS]
    for stage in outer, inner:
        stage.allocate(6, 2)
    for request in requests:
        scheduler.add(request)
    while batches := list(iter(scheduler.next_batch, None)):
        for batch in batches:
            output, fails = {}, batch.id in (2, 9)
            for stage, layers in list(zip((outer, inner, inner, outer), ranges, strict=True))[
                : 2 if fails else 4
            ]:
                output = stage.step(layers, batch.chunks, output)
            scheduler.complete(
                BatchResult(batch.id, error="lost") if fails else BatchResult(batch.id, output)
            )
    for prompt, request in zip(PROMPTS, requests, strict=True):
        assert request.tokens[len(prompt) :] == tiny.oracle_greedy(hybrid, prompt, 4)


def test_a_stage_counts_its_state_and_refuses_a_chunk_without_a_slot(hybrid):
    stage = stage_of(hybrid, [(0, 1)])
    convolution, heads = (2 * 2 * 16 + 4 * 16) * 4, 4 * 16 * 16
    assert stage.state_bytes_per_request == 4 * (convolution + heads)
    needed = stage.weight_bytes + 3 * stage.state_bytes_per_request
    assert stage.blocks_that_fit(needed, 8, 3) > 0 == stage.blocks_that_fit(needed - 1, 8, 3)
    with pytest.raises(ValueError, match="needs a state slot"):
        stage.step((0, 1), [Chunk([1], 0, [0], None)], {})

"""The real engine over a fake pipeline, whose next token is a hash of the KV that it reads."""

import random
from collections import deque

import pytest

from cluster.engine.request import Request
from cluster.engine.scheduler import Engine
from cluster.errors import RequestError
from cluster.messages import BLOCK_TOKENS, BatchResult, Sample, Sampling

VOCAB, POISON = 97, 1000


def next_token(tokens):
    return hash(tuple(tokens)) % VOCAB


def undisturbed(prompt, max_length, stop_ids):
    tokens = list(prompt)
    while len(tokens) < max_length:
        tokens.append(next_token(tokens))
        if tokens[-1] in stop_ids:
            break
    return tokens[len(prompt) :]


class FakePipeline:
    """Each stage has a queue and its own KV, and works only when it is told to."""

    def __init__(self, stages, most_tokens):
        self.queues = [deque() for _ in range(stages + 1)]
        self._kv, self._most_tokens = [{} for _ in range(stages)], most_tokens

    def send(self, batch):
        self.queues[0].append((batch, None, None))

    def work(self, stage):
        batch, seen, error = self.queues[stage].popleft()
        tokens = [token for chunk in batch.chunks for token in chunk.token_ids]
        if stage == len(self._kv) // 2 and (len(tokens) > self._most_tokens or POISON in tokens):
            error = "out of memory"
        if not error:
            reads = [self._attend(self._kv[stage], chunk) for chunk in batch.chunks]
            # A stage that read anything else than those before it spoils the token.
            seen = [a if a == b else [-1] for a, b in zip(reads, seen or reads, strict=True)]
        self.queues[stage + 1].append((batch, seen, error))

    def result(self):
        batch, seen, error = self.queues[-1].popleft()
        if error:
            return BatchResult(batch.id, error=error)
        pairs = zip(batch.chunks, seen, strict=True)
        return BatchResult(
            batch.id, [Sample(next_token(s)) for chunk, s in pairs if chunk.sampling]
        )

    def blocks_in_flight(self):
        return {b for q in self.queues for item in q for c in item[0].chunks for b in c.blocks}

    @staticmethod
    def _attend(kv, chunk):
        slots = [(chunk.blocks[i // BLOCK_TOKENS], i % BLOCK_TOKENS) for i in range(chunk.end)]
        kv.update(zip(slots[chunk.start :], chunk.token_ids, strict=True))
        return [kv.get(slot, -1) for slot in slots]


def simulate(seed):
    draw = random.Random(seed)
    stages, blocks, budget = draw.randint(1, 4), draw.randint(2, 9), draw.choice([1, 5, 16, 64])
    engine = Engine(blocks, stages, budget, max_running=draw.randint(1, 8))
    pipeline = FakePipeline(stages, most_tokens=draw.choice([3, 20, 1000, 1000]))
    unborn, expected, got, finishes, aborted = deque(), {}, {}, {}, set()
    for _ in range(draw.randint(1, 12)):
        length = draw.randint(2, min(80, blocks * BLOCK_TOKENS))
        prompt = [draw.randrange(VOCAB) for _ in range(draw.randint(1, length - 1))]
        if draw.random() < 0.04:
            prompt[draw.randrange(len(prompt))] = POISON
        request = Request(list(prompt), length, Sampling(), frozenset({draw.randrange(VOCAB)}))
        expected[request] = (
            None if POISON in prompt else undisturbed(prompt, length, request.stop_ids)
        )
        unborn.append(request)

    for _ in range(200_000):
        if not (unborn or engine.running or engine.waiting or engine.in_flight):
            break
        if unborn and draw.random() < 0.1:
            got[unborn[0]] = []
            engine.add(unborn.popleft())
        if got and draw.random() < 0.004:
            aborted.add(victim := draw.choice(list(got)))
            engine.abort(victim)
        while batch := engine.next_batch():
            assert sum(len(chunk.token_ids) for chunk in batch.chunks) <= budget
            pipeline.send(batch)
        assert engine.in_flight or not (engine.running or engine.waiting), "stuck"
        assert engine.pool.free <= blocks - len(pipeline.blocks_in_flight())
        if pipeline.queues[stage := draw.randint(0, stages)] and stage < stages:
            pipeline.work(stage)
        elif pipeline.queues[stage]:
            for request, sample, finish in engine.complete(pipeline.result()):
                assert request not in finishes and request not in aborted
                got[request] += [] if sample.error else [sample.token_id]
                finishes |= {request: finish} if finish else {}
    else:
        pytest.fail("it never finished")

    assert engine.pool.free == blocks and engine.pool.returning == 0
    for request, tokens in expected.items():
        if request in aborted and request not in finishes:
            assert got[request] == (tokens or [])[: len(got[request])]
        elif tokens is None:
            assert (finishes[request], got[request]) == ("error", [])
        else:
            assert got[request] == tokens
            assert finishes[request] == ("stop" if tokens[-1] in request.stop_ids else "length")
    return (
        engine.preemptions,
        len(aborted - finishes.keys()),
        list(finishes.values()).count("error"),
    )


def test_each_token_arrives_once_and_in_order_and_no_block_leaks():
    events = []
    for seed in range(300):
        try:
            events.append(simulate(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert min(map(sum, zip(*events, strict=True))) > 20  # Preemptions, aborts and failures.


def test_a_request_larger_than_the_pool_is_refused():
    with pytest.raises(RequestError, match="needs 65 tokens, but the whole KV pool holds 64"):
        Engine(2, 1, 8, 8).add(Request([1], 65, Sampling()))


def test_chunks_of_one_prompt_follow_each_other_without_waiting():
    engine = Engine(9, 3, 16, 8)
    engine.add(Request([1] * 200, 201, Sampling()))
    assert [batch.chunks[0].start for batch in iter(engine.next_batch, None)] == [0, 16, 32, 48]


def test_decodes_are_spread_evenly_over_the_stages():
    engine = Engine(20, 4, 64, 16)
    for _ in range(12):
        engine.add(Request([1], 9, Sampling()))
    first = engine.next_batch()
    engine.complete(BatchResult(first.id, [Sample(1)] * 12))
    assert [len(batch.chunks) for batch in iter(engine.next_batch, None)] == [3, 3, 3, 3]

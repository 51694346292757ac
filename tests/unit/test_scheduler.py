"""The real engine over a fake pipeline, whose next token is a hash of the KV that it reads."""

import random
from collections import Counter, deque
from itertools import product

import pytest

from cluster.cache_spec import PoolSpec
from cluster.engine.kv_manifest import choose
from cluster.engine.logits_processor import LogitsProcessor
from cluster.engine.prefix_cache import BlockHashes
from cluster.engine.request import PromptScores, Request
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.speculator import Speculator
from cluster.engine_client import Steering
from cluster.errors import RequestError
from cluster.kv_messages import Pool
from cluster.messages import BLOCK_TOKENS, BatchResult, Sample, Sampling, blocks_for

VOCAB, POISON, DEADLY = 97, 1000, 1001  # POISON fails a step, and DEADLY kills the stage.


def next_token(tokens):
    return hash(tuple(tokens)) % VOCAB


class Echo:
    """A constraint whose mask is every token that it has been told of."""

    def __init__(self):
        self.told = bytearray()

    def advance(self, token_id):
        self.told.append(token_id)

    def mask(self, may_end):
        return bytes(self.told)


def edited(tokens, logits_edits):
    if not logits_edits:
        return next_token(tokens)
    return next_token([*tokens, *(logits_edits.mask or b""), len(logits_edits.seen) // 4])


def undisturbed(prompt, max_length, stop_ids, logits_processor):
    tokens = list(prompt)
    while len(tokens) < max_length:
        mask = tokens[len(prompt) :] if logits_processor and logits_processor.constraint else []
        logits_edits = [*mask, len(set(tokens))] if logits_processor else []
        tokens.append(next_token(tokens + logits_edits))
        if tokens[-1] in stop_ids:
            break
    return tokens[len(prompt) :]


class FakePipeline:
    """Each stage has a queue and its own KV, and works only when it is told to."""

    def __init__(self, stages, blocks, most_tokens, pools):
        self.queues, self._pools = [deque() for _ in range(stages + 1)], pools
        self.stages, self.blocks, self.is_dead = stages, blocks, False
        self.cancelled, self.skipped = set(), 0
        self._kv, self._most_tokens = [{} for _ in range(stages)], most_tokens

    def take_over(self, old, kv_manifest, draw):
        """Any old stage will do as the source, since all of them must hold the same."""
        main, window, states = (zip(kept.old, kept.new, strict=True) for kept in kv_manifest)
        numbers = dict(main) | {f"state {old}": f"state {new}" for old, new in states}
        numbers |= {("window", old): ("window", new) for old, new in window}
        for kv in self._kv:
            source = draw.choice(old._kv).items()
            kv.update(((numbers[b], i), value) for (b, i), value in source if b in numbers)

    def send(self, batch):
        self.queues[0].append((batch, None, None))

    def work(self, stage):
        batch, seen, error = self.queues[stage].popleft()
        tokens = [token for chunk in batch.chunks for token in chunk.token_ids]
        if stage == len(self._kv) // 2 and (len(tokens) > self._most_tokens or POISON in tokens):
            error = "out of memory"
        if batch.id in self.cancelled:
            error, self.skipped = "cancelled", self.skipped + 1
        self.is_dead |= not error and stage == self.stages - 1 and DEADLY in tokens
        if self.is_dead:
            return
        if not error:
            reads = [self._read(self._kv[stage], chunk) for chunk in batch.chunks]
            # A stage that read anything else than those before it spoils the token.
            seen = [a if a == b else [-1] for a, b in zip(reads, seen or reads, strict=True)]
        self.queues[stage + 1].append((batch, seen, error))

    def result(self):
        batch, seen, error = self.queues[-1].popleft()
        if error:
            return BatchResult(batch.id, error=error)
        pairs = list(zip(batch.chunks, seen, strict=True))
        samples = [Sample(edited(s, c.sampling.logits_edits)) for c, s in pairs if c.sampling]
        for chunk, read in pairs:
            start, targets, _ = chunk.scoring or (chunk.start, [], 0)
            assert chunk.start <= start <= chunk.end - len(targets)
            samples += (Sample(t, next_token(read[:n])) for n, t in enumerate(targets, start + 1))
        return BatchResult(batch.id, samples)

    def blocks_in_flight(self):
        return {b for q in self.queues for item in q for c in item[0].chunks for b in c.blocks}

    def _read(self, kv, chunk):
        """The chunk's context, if the window pool and the state agree with the main pool."""
        seen = self._attend(kv, chunk)
        if self._pools.window:
            assert max(chunk.window_blocks) < self._pools.window_blocks(self.blocks)
            local = chunk._replace(blocks=[("window", block) for block in chunk.window_blocks])
            first = self._pools.first_needed(chunk.start)
            seen = seen if self._attend(kv, local)[first:] == seen[first:] else [-1]
        if chunk.slot is not None:
            before = kv.get((f"state {chunk.read_slot}", 0), [-1]) if chunk.start else []
            state = kv[f"state {chunk.slot}", 0] = before + chunk.token_ids
            seen = seen if state == seen else [-1]
        return seen

    @staticmethod
    def _attend(kv, chunk):
        slots = [(chunk.blocks[i // BLOCK_TOKENS], i % BLOCK_TOKENS) for i in range(chunk.end)]
        kv.update(zip(slots[chunk.start :], chunk.token_ids, strict=True))
        return [kv.get(slot, -1) for slot in slots]


def manifest_of(scheduler, blocks, lost=()):
    """`lost` has the pools and ids of cached blocks that no store can give."""

    def has(pool, block_hash):
        return (pool, scheduler.kv.pools[pool].prefixes.entries.get(block_hash)) not in lost

    return choose(scheduler.kv, scheduler.running, scheduler.waiting, has, blocks, blocks, 999)


def random_pools(draw, running):
    """The window pool may be as small as one request needs."""
    slots = (running + draw.choice([0, 1, 4])) * (draw.random() < 0.3)
    if not (window := draw.choice([0, 0, 1, 9, 32, 40])):
        return PoolSpec(state_slots=slots)
    tokens = BLOCK_TOKENS * (blocks_for(window) + draw.choice([2, 2, 9]))
    return PoolSpec(window, draw.random() < 0.3, 0, tokens, tokens, slots)


def simulate(seed, faults=0, sharing=False, draft_host=None):
    """For its first `faults` turns, the pipeline may die or be replaced at any point.

    `draft_host` makes a fake draft model and its host, as in `test_speculation.py`.
    """
    draw = random.Random(seed)
    stages, blocks, budget = draw.randint(1, 4), draw.randint(2, 9), draw.choice([1, 5, 16, 64])
    blocks, budget = (draw.randint(3, 7), 4 * budget) if sharing else (blocks, budget)
    running, most_tokens = draw.randint(1, 8), draw.choice([3, 20, 1000, 1000])
    scheduler = Scheduler(blocks, stages, budget, running, pools := random_pools(draw, running))
    if draft_host := draft_host and draft_host(draw):
        scheduler.speculator = Speculator(draft_host.drafter)
    cached, common = draw.choice([0, 1, 9, 9]), [draw.randrange(VOCAB) for _ in range(80)]
    scheduler.switch(blocks, stages, budget, cached=cached)
    pipeline, late, counts = FakePipeline(stages, blocks, most_tokens, pools), [], Counter()
    unborn, expected, got, finishes, aborted = deque(), {}, {}, {}, set()
    for _ in range(draw.randint(1, 5 if faults and not sharing else 12)):
        length = draw.randint(2, min(45 if faults else 80, blocks * BLOCK_TOKENS))
        prompt = [draw.randrange(VOCAB) for _ in range(draw.randint(1, length - 1))]
        if sharing:
            prompt = common[: draw.choice([31, 32, 33, 64, 70])] + prompt[: draw.randint(0, 2)]
            length = len(prompt) + draw.randint(1, 24)
        if draw.random() < 0.04:
            prompt[draw.randrange(len(prompt))] = (
                draw.choice([POISON, DEADLY]) if faults else POISON
            )
        request = Request(list(prompt), length, Sampling(), frozenset({draw.randrange(VOCAB)}))
        if draw.random() < 0.3:
            constraint = None if draft_host and draw.random() < 0.7 else Echo()
            request.logits_processor = LogitsProcessor(
                len(prompt), Steering(repetition_penalty=2.0), constraint=constraint
            )
        if draw.random() < 0.3:
            request.scores = PromptScores(len(prompt), 0)
        request.priority = draw.choice([0, 0, 0, -1, 5])
        terms = prompt, length, request.stop_ids, request.logits_processor
        expected[request] = None if max(prompt) >= POISON else undisturbed(*terms)
        unborn.append(request)

    def hear(outputs):
        for request, sample, finish in outputs:
            assert request not in finishes and request not in aborted
            if request.scores and not sample.error:  # Whole by the first token, and then unchanged.
                later = enumerate(request.tokens[1 : request.scores.prompt_length], 1)
                right = [Sample(token, next_token(request.tokens[:n])) for n, token in later]
                assert request.scores.samples == right
                counts["replayed scores"] += not got[request] and request.attempt > bool(finish)
                request.scores = request.scores if draw.random() < 0.5 else None
            got[request] += [] if sample.error else [sample.token_id]
            finishes.update({request: finish} if finish else {})

    def replacement():
        least = blocks_for(max(request.max_length for request in expected))  # As `switch` needs.
        return FakePipeline(draw.randint(1, 4), draw.randint(max(2, least), 9), most_tokens, pools)

    target = kv_manifest = held_before = None  # Of the move under way.
    for turn in range(200_000):
        if not (unborn or scheduler.running or scheduler.waiting or scheduler.in_flight):
            break
        if unborn and draw.random() < (0.03 if sharing else 0.1):
            got[unborn[0]] = []
            scheduler.add(unborn.popleft())
        if got and draw.random() < 0.004:
            aborted.add(victim := draw.choice(list(got)))
            scheduler.abort(victim)
        # Four deaths in a row with no progress are, by design, blamed on the request.
        spared = any(request.crashes == 3 for request in scheduler.running)
        if pipeline.is_dead or (turn < faults and draw.random() < 0.03 and not spared):
            late += [pipeline.result() for _ in range(len(pipeline.queues[-1]))]
            hear(scheduler.interrupt("it died"))
            counts["deaths"] += 1
            counts["deaths in a move"] += bool(target)
            old, pipeline, target, kv_manifest = pipeline, replacement(), None, None
            share = draw.choice([0, 0.8, 1, 1])  # Of the blocks, those that a mirror had.
            lost = {key for key in product(Pool, range(99)) if draw.random() >= share}
            kept = manifest_of(scheduler, pipeline.blocks, lost)
            pipeline.take_over(old, kept, draw)
            counts["deaths with KV"] += bool(kept[Pool.MAIN].old)
            scheduler.switch(pipeline.blocks, pipeline.stages, budget, kept, cached)
        if late and draw.random() < 0.2:
            assert scheduler.complete(late.pop()) == []
            counts["late results"] += 1
        if kv_manifest and draw.random() < 0.3:
            if draw.random() < 0.8:  # Otherwise the move fails.
                counts["moves with KV"] += bool(kv_manifest[Pool.MAIN].old)
                before = {request: request.sent for request in scheduler.running}
                fits = (
                    pipeline.blocks - scheduler.kv.main.free + len(held_before) <= target.blocks
                ) and (
                    scheduler.kv.window.total - scheduler.kv.window.free
                    <= pools.window_blocks(target.blocks)
                )
                held = [
                    block for request in scheduler.running for block in request.allocation.blocks
                ]
                counts["moves with shared KV"] += len(held) > len(set(held))
                scheduler.switch(target.blocks, target.stages, budget, kv_manifest, cached)
                assert not fits or all(request.sent == sent for request, sent in before.items())
                counts["moves that preempt"] += len(scheduler.running) < len(before)
                pipeline = target
            target = kv_manifest = None
        elif target and not kv_manifest and not scheduler.in_flight:
            held_before = {b for request in scheduler.running for b in request.allocation.blocks}
            target.take_over(pipeline, kv_manifest := manifest_of(scheduler, target.blocks), draw)
        elif not target and turn < faults and draw.random() < 0.03:
            target = replacement()
        stages, blocks = pipeline.stages, pipeline.blocks
        while not target and (batch := scheduler.next_batch()):
            assert sum(len(chunk.token_ids) for chunk in batch.chunks) <= budget
            pipeline.send(batch)
        is_busy = (
            (draft_host and draft_host.turn(scheduler, pipeline)) or target or scheduler.in_flight
        )
        assert is_busy or not (scheduler.running or scheduler.waiting), "stuck"
        assert all(block < blocks for block in pipeline.blocks_in_flight())
        assert len(scheduler.kv.main.prefixes.idle) <= cached
        assert scheduler.kv.main.free <= blocks - len(pipeline.blocks_in_flight())
        if pipeline.queues[stage := draw.randint(0, stages)] and stage < stages:
            pipeline.work(stage)
        elif pipeline.queues[stage]:
            hear(scheduler.complete(pipeline.result()))
    else:
        pytest.fail("it never finished")

    kv = scheduler.kv
    assert kv.main.free == blocks and kv.returning == 0
    assert (kv.window.free, kv.states.free) == (pools.window_blocks(blocks), pools.state_slots)
    for request, tokens in expected.items():
        if request in aborted and request not in finishes:
            assert got[request] == (tokens or [])[: len(got[request])]
        elif tokens is None:
            assert (finishes[request], got[request]) == ("error", [])
        else:
            assert got[request] == tokens
            assert finishes[request] == ("stop" if tokens[-1] in request.stop_ids else "length")
    errors = [request for request, finish in finishes.items() if finish == "error"]
    counts += draft_host.finish(scheduler) if draft_host else Counter()
    return counts + Counter(
        preemptions=scheduler.preemptions,
        hits=(hits := sum(bool(request.cached_tokens) for request in expected)),
        window_hits=hits * bool(pools.window),
        state_hits=hits * bool(pools.state_slots),
        aborts=len(aborted - finishes.keys()),
        errors=len(errors),
        culprits=sum(DEADLY in request.tokens for request in errors),
    )


def simulate_all(seeds, **how):
    counts = Counter()
    for seed in seeds:
        try:
            counts += simulate(seed, **how)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    return counts


def test_each_token_arrives_once_and_in_order_and_no_block_leaks():
    counts = simulate_all(range(300))
    assert min(counts[kind] for kind in ("preemptions", "aborts", "errors")) > 20


def test_deaths_and_moves_at_any_point_change_no_token():
    counts = simulate_all(range(2000), faults=200)
    rare = "deaths in a move", "late results", "moves with KV", "moves that preempt", "culprits"
    assert min(counts[kind] for kind in (*rare, "replayed scores", "deaths with KV")) > 30, counts


def test_shared_prefixes_change_no_token_through_deaths_moves_and_preemption():
    counts = simulate_all(range(400), faults=400, sharing=True)
    rare = "hits", "window_hits", "state_hits", "moves with shared KV", "preemptions"
    assert min(counts[kind] for kind in rare) > 5, counts


def cached_tokens(scheduler, tokens, **options):
    """Run a request to its first token."""
    scheduler.add(request := Request(list(tokens), len(tokens) + 1, Sampling(), **options))
    while batch := scheduler.next_batch():
        scheduler.complete(BatchResult(batch.id, [Sample(1)]))
    return request.cached_tokens


def test_whole_blocks_of_a_prefix_are_reused_and_the_least_recent_is_evicted_from_its_end():
    scheduler, a, b = Scheduler(20, 1, 512, 8), [1] * 100, [2] * 100
    scheduler.switch(20, 1, 512, cached=4)
    prompts = a, a, a[:96], [*a[:40], 9, *a[41:]], b, a, [9, *a[1:]]
    assert [cached_tokens(scheduler, prompt) for prompt in prompts] == [0, 96, 64, 32, 0, 32, 0]
    assert (scheduler.prefix_queries, scheduler.prefix_hits) == (696, 224)
    assert cached_tokens(scheduler, a, block_hashes=BlockHashes("another tenant")) == 0


@pytest.mark.parametrize("pools", [PoolSpec(100, False, 0, 1024, 1024), PoolSpec(state_slots=12)])
def test_an_agents_next_turn_resumes_near_the_end_of_its_last(pools):
    """The window pool holds a tenth of the history."""
    scheduler, history = Scheduler(999, 2, 256, 2, pools), list(range(10_000))
    scheduler.switch(999, 2, 256, cached=999)
    scheduler.add(first := Request(list(history), 10_100, Sampling()))
    while batch := scheduler.next_batch():
        scheduler.complete(BatchResult(batch.id, [Sample(1)]))
    assert cached_tokens(scheduler, [*first.tokens, 7]) == 10_080
    assert cached_tokens(scheduler, history) == 9984
    assert cached_tokens(scheduler, history[:-200] + [7] * 99) >= 9728  # Its answer was rewritten.
    # The second request to part at one place leaves a checkpoint there for the third.
    cached_tokens(scheduler, history[:5000] + [7] * 300)
    assert cached_tokens(scheduler, history[:5000] + [8] * 300) == 4992


def test_a_long_answer_reuses_the_slots_of_its_snapshots_but_for_a_few():
    scheduler = Scheduler(99, 1, 256, 2, PoolSpec(state_slots=80))
    scheduler.switch(99, 1, 256, cached=99)
    scheduler.add(first := Request([5] * 10, 1000, Sampling()))
    while batch := scheduler.next_batch():
        scheduler.complete(BatchResult(batch.id, [Sample(1)]))
    assert scheduler.kv.states.filled == 4 and scheduler.kv.states.touched <= 6
    assert cached_tokens(scheduler, [*first.tokens, 7]) == 992
    assert cached_tokens(scheduler, first.tokens[:700] + [7] * 9) == 512  # It was rewritten.


def test_snapshots_take_no_more_memory_than_the_prefix_cache_can_use():
    scheduler = Scheduler(99, 1, 256, 2, PoolSpec(state_slots=80))
    scheduler.switch(99, 1, 256, cached=6)
    for token in range(30):
        cached_tokens(scheduler, [token] * 70)
    assert scheduler.kv.states.touched <= 9
    assert cached_tokens(scheduler, [28] * 70) == 64


@pytest.mark.parametrize(("is_chunked", "held"), [(False, 9), (True, 3)])
def test_a_request_holds_only_its_window(is_chunked, held):
    scheduler = Scheduler(999, 1, 64, 1, PoolSpec(256, is_chunked, 0, 512, 512))
    scheduler.add(Request([1] * (8192 + 70), 9000, Sampling()))
    while scheduler.waiting or scheduler.running[0].sent < 8192 + 70:
        scheduler.complete(BatchResult(scheduler.next_batch().id, [Sample(1)]))
    assert scheduler.kv.window.total - scheduler.kv.window.free == held


def test_a_request_larger_than_the_pool_is_refused():
    with pytest.raises(RequestError, match="needs 65 tokens, but the whole KV pool holds 64"):
        Scheduler(2, 1, 8, 8).add(Request([1], 65, Sampling()))


def test_chunks_of_one_prompt_follow_each_other_without_waiting():
    scheduler = Scheduler(9, 3, 16, 8)
    scheduler.add(Request([1] * 200, 201, Sampling()))
    assert [batch.chunks[0].start for batch in iter(scheduler.next_batch, None)] == [0, 16, 32, 48]


def test_decodes_are_spread_evenly_over_the_stages():
    scheduler = Scheduler(20, 4, 64, 16)
    for _ in range(12):
        scheduler.add(Request([1], 9, Sampling()))
    first = scheduler.next_batch()
    scheduler.complete(BatchResult(first.id, [Sample(1)] * 12))
    assert [len(batch.chunks) for batch in iter(scheduler.next_batch, None)] == [3, 3, 3, 3]

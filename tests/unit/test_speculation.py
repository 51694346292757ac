"""The speculative engine over the fake pipeline of `test_engine.py`, and its drafters."""

import math
from collections import Counter, deque
from itertools import islice, repeat

import pytest

from cluster.engine.logits_processor import LogitsProcessor
from cluster.engine.request import Request
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.drafter import Drafter, DraftToken
from cluster.engine.speculation.model import ModelDrafter
from cluster.engine.speculation.ngram import NgramDrafter
from cluster.engine.speculation.policy import Timings
from cluster.engine.speculation.speculator import Speculator
from cluster.engine_client import Steering
from cluster.messages import BatchResult, Sample, Sampling
from tests.unit.test_scheduler import DEADLY, POISON, VOCAB, FakePipeline, edited, simulate_all

DOUBT = -0.01  # The logprob that marks a draft token as spoilt on purpose.


class CheckedDrafter(ModelDrafter):
    """Its model is the target itself, so a draft token that is wrong by accident shows bad KV."""

    def propose(self, request, draft_tokens):
        run = super().propose(request, draft_tokens)
        for answer in islice(run, 1):  # It calls this again for the next.
            if isinstance(answer, DraftToken) and answer.confidence == 1:
                logits_edits = request.next_sampling(draft_tokens).logits_edits
                assert answer.token_id == edited([*request.tokens, *draft_tokens], logits_edits)
            yield answer
        yield from run


class FakeDraftHost:
    """A draft that answers late, errs, stalls and dies. It passes cancellations on, some late."""

    def __init__(self, draw):
        self.drafter = CheckedDrafter(draw.choice([40, 96, 400]), 2000, 2000, draw.random() < 0.8)
        self._draw, self._kv, self._step, self._counts = draw, {}, [], Counter()
        self._errs, self._speed = draw.choice([0, 0.2, 0.7]), draw.choice([0.1, 0.9, 1])
        self._propose_s = draw.choice([0, 0.01, 0.1])

    def turn(self, scheduler, pipeline):
        """True if the engine may have something new to send."""
        draw, drafter = self._draw, self.drafter
        scheduler.speculator.timings.trip_s = 1.0
        pipeline.cancelled |= {batch for batch in scheduler.newly_stale() if draw.random() < 0.8}
        self._counts["skipped"] += pipeline.skipped
        pipeline.skipped = 0
        self._step = self._step or drafter.next_step()
        if not self._step:
            drafter.is_answering = True
            return False
        if draw.random() < 0.01:
            drafter.lose_kv()
            self._kv, self._step = {}, []
            self._counts["lost drafts"] += 1
        elif draw.random() < self._speed:
            self._answer()
        elif draw.random() < 0.05:
            drafter.is_answering = False
        return True

    def finish(self, scheduler):
        if self._step:
            self._answer()
        assert self.drafter.kv.main.free == self.drafter.blocks
        drafted, right = scheduler.speculator.drafted, scheduler.speculator.accepted
        assert not scheduler.speculator._ahead
        return self._counts + Counter(right=right, wrong=drafted - right)

    def _answer(self):
        draw, samples = self._draw, []
        for chunk in self._step:
            seen = FakePipeline._attend(self._kv, chunk)
            if chunk.sampling and draw.random() < self._errs:
                samples.append(Sample(draw.choice([*range(VOCAB), POISON, DEADLY]), DOUBT))
            elif chunk.sampling:
                samples.append(Sample(edited(seen, chunk.sampling.logits_edits), 0.0))
        self.drafter.complete(samples, self._propose_s)
        self._step = []


def test_right_wrong_and_late_draft_tokens_change_no_token_through_deaths_and_moves():
    counts = simulate_all(range(300), faults=200, draft_host=FakeDraftHost)
    kinds = "right", "wrong", "skipped", "lost drafts", "deaths", "moves with KV", "aborts"
    assert min(counts[kind] for kind in kinds) > 10, counts


def test_no_draft_token_reaches_the_prefix_cache_or_outlasts_a_preemption():
    counts = simulate_all(range(150), faults=400, sharing=True, draft_host=FakeDraftHost)
    counts += simulate_all(range(60), draft_host=FakeDraftHost)
    assert min(counts[kind] for kind in ("right", "wrong", "hits", "preemptions")) > 5, counts


class Counting(Drafter):
    """The model counts upwards. So does this draft, but for the tokens in `misses`."""

    def __init__(self, propose_s=0.0, misses=()):
        self.propose_s, self.misses, self.calls = propose_s, misses, 0

    def propose(self, request, draft_tokens):
        token = [*request.tokens, *draft_tokens][-1]
        while True:
            self.calls += 1
            token = -(token + 1) if token + 1 in self.misses else token + 1
            yield DraftToken(token, 0.95)

    def forget(self, request):
        pass


def started(drafter, depth, requests=1, width=4):
    """Each request has had its first token."""
    scheduler = Scheduler(900, depth, 64, 64)
    scheduler.speculator = speculator = Speculator(drafter)
    speculator.timings.trip_s, speculator.timings.width = 1.0, width
    for _ in range(requests):
        scheduler.add(Request([0], 999, Sampling()))
    answer(scheduler, scheduler.next_batch())
    return scheduler


def answer(scheduler, batch):
    samples = [Sample(chunk.token_ids[-1] + 1) for chunk in batch.chunks]
    return [output.sample.token_id for output in scheduler.complete(BatchResult(batch.id, samples))]


def rows(batch):
    return [token for chunk in batch.chunks for token in chunk.token_ids]


def run(scheduler, steps):
    """The draft tokens that were sent in so many steps."""
    flying, before = deque(), scheduler.speculator.drafted
    for _ in range(steps):
        flying += iter(scheduler.next_batch, None)
        answer(scheduler, flying.popleft())
    for batch in flying:
        answer(scheduler, batch)
    return scheduler.speculator.drafted - before


def test_draft_tokens_fill_the_pipe_and_those_behind_a_wrong_one_are_cancelled():
    scheduler = started(Counting(misses={7}), depth=3)
    first, second, third = iter(scheduler.next_batch, None)
    assert [rows(first), rows(second), rows(third)] == [
        [1, 2, 3, 4],
        [5, 6, -7, -6],
        [-5, -4, -3, -2],
    ]
    assert (answer(scheduler, first), scheduler.newly_stale()) == ([2, 3, 4, 5], [])
    fourth = scheduler.next_batch()
    assert answer(scheduler, second) == [6, 7]
    assert (scheduler.newly_stale(), scheduler.newly_stale()) == ([third.id, fourth.id], [])
    assert rows(corrected := scheduler.next_batch()) == [7, 8, 9, 10]  # It does not wait for those.
    assert (
        scheduler.complete(BatchResult(third.id, error="cancelled"))
        == answer(scheduler, fourth)
        == []
    )
    assert answer(scheduler, corrected) == [8, 9, 10, 11]
    assert rows(scheduler.next_batch()) == [11, 12, 13, 14]  # A skipped batch is no failure.


@pytest.mark.parametrize(
    ("propose_s", "requests", "draft_tokens"),
    [(0, 4, True), (0, 6, False), (0.01, 2, True), (0.01, 3, False)],
)
def test_drafting_stops_under_load_and_returns_after_it(propose_s, requests, draft_tokens):
    scheduler = started(drafter := Counting(propose_s), depth=2, requests=requests)
    assert (run(scheduler, 10) > 0, drafter.calls > 0) == (draft_tokens, draft_tokens)
    for request in scheduler.running[1:]:
        scheduler.abort(request)
    assert run(scheduler, 10) > 20


@pytest.mark.parametrize("propose_s", [0, 0.1])
def test_drafting_stops_while_draft_tokens_miss_and_returns_when_they_hit(propose_s):
    scheduler = started(drafter := Counting(propose_s, misses=range(300)), depth=2)
    assert run(scheduler, 10) > 10
    run(scheduler, 140)
    drafter.calls = 0
    assert run(scheduler, 64) == 0
    assert not propose_s or drafter.calls <= 8  # A draft that costs time is only probed.
    drafter.misses = ()
    run(scheduler, 80)
    assert run(scheduler, 10) > 20


@pytest.mark.parametrize(("propose_s", "waits"), [(0.05, True), (0.9, False)])
def test_a_token_waits_only_for_a_draft_that_is_quick_enough(propose_s, waits):
    scheduler = started(drafter := Counting(propose_s), depth=2)
    drafter.propose = lambda *_: iter(["soon"])
    assert (scheduler.next_batch() is None) == waits
    drafter.propose = lambda *_: iter([])
    assert (scheduler.next_batch() is None) != waits


@pytest.mark.parametrize(("free_rows", "width"), [(1, 2), (4, 6), (100, 65)])
def test_a_batch_is_as_wide_as_the_steps_have_shown_to_be_cheap(free_rows, width):
    timings = Timings()
    for count, noise in ((64, 1), (1, 3), (1, 1)):
        timings.add(count, noise * max(1, count / free_rows), 1)
    assert timings.width == width


def test_one_late_step_does_not_keep_batches_narrow():
    timings = Timings()
    timings.add(1, 1, 1)
    timings.add(3, 9, 9)
    assert timings.width == 2
    for _ in range(5):
        timings.add(timings.width, 1, 1)
    assert timings.width >= 7


@pytest.mark.parametrize(("width", "sent"), [(2, [1]), (8, [1, 2])])
def test_a_doubtful_draft_token_rides_only_where_rows_are_cheap(width, sent):
    scheduler = started(drafter := Counting(), depth=1, width=width)
    drafter.propose = lambda *_: repeat(DraftToken(2, 0.2))
    assert rows(scheduler.next_batch()) == sent


@pytest.mark.parametrize(
    ("tokens", "verdict"), [([2, 3], (2, False)), ([2, 3, 9], (2, True)), ([9], (0, True))]
)
def test_a_run_may_be_verified_at_once(tokens, verdict):
    scheduler = started(Counting(), depth=1)
    assert rows(scheduler.next_batch()) == [1, 2, 3, 4]
    assert scheduler.speculator.verify(*scheduler.running, list(map(Sample, tokens))) == verdict


def test_draft_tokens_steer_as_the_same_tokens_would_and_leave_no_trace():
    def logits_processor():
        return LogitsProcessor(2, Steering(0, 1.5, 0.5, 0.25, min_tokens=3), frozenset({9}))

    tokens, draft_tokens, used = [1, 2, 3], [3, 7], logits_processor()
    assert used.logits_edits(tokens, draft_tokens) == logits_processor().logits_edits(
        tokens + draft_tokens
    )
    assert used.logits_edits(tokens) == logits_processor().logits_edits(tokens)
    assert used.logits_edits(tokens).shifts[9] == -math.inf


def test_ngram_continues_the_longest_match_and_then_its_own_draft_tokens():
    drafter, request = NgramDrafter(), Request([1, 2, 3, 70_000, 9, 3, 5, 8], 99, Sampling())
    assert not list(drafter.propose(request, []))
    request.tokens += [1, 2]
    runs = (islice(drafter.propose(request, past), 3) for past in ([], [3], [4, 3]))
    expected = [[3, 70_000, 9], [70_000, 9, 3], [5, 8, 1]]
    assert [[one.token_id for one in run] for run in runs] == expected

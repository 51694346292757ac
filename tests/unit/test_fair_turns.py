"""Who waits for whom, counted in batches."""

from collections import deque
from itertools import pairwise

import pytest

from cluster.cache_spec import PoolSpec
from cluster.engine.admission import MOST_OVERTAKES
from cluster.engine.images import PromptImages
from cluster.engine.request import Request
from cluster.engine.scheduler import Scheduler
from cluster.engine_client import PromptImage
from cluster.messages import BatchResult, Sample, Sampling


class Engine:
    """Two stages, and one batch comes back at each tick."""

    def __init__(self, blocks=999, running=64, pools=None):
        self.scheduler = Scheduler(blocks, 2, 48, running, pools or PoolSpec())
        self.scheduler.switch(blocks, 2, 48, cached=blocks)
        self.now = self.computed = self.most_running = 0
        self.heard, self._in_flight = {}, deque()

    def add(self, tokens, new=1, priority=0):
        request = Request(list(tokens), len(tokens) + new, Sampling(), priority=priority)
        self.scheduler.add(request)
        self.heard[request] = []
        return request

    def tick(self, count=1):
        for _ in range(count):
            self._in_flight += iter(self.scheduler.next_batch, None)
            self.most_running = max(self.most_running, len(self.scheduler.running))
            self.now += 1
            if self._in_flight:
                batch = self._in_flight.popleft()
                self.computed += sum(len(chunk.token_ids) for chunk in batch.chunks)
                samples = [Sample(1) for chunk in batch.chunks if chunk.sampling]
                for output in self.scheduler.complete(BatchResult(batch.id, samples)):
                    self.heard[output.request].append(self.now)

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.tick()


@pytest.mark.parametrize("longs", [1, 5])
def test_a_short_request_and_its_decodes_pass_long_prompts(longs):
    engine = Engine()
    first, *_ = (engine.add([n] * 5700) for n in range(longs))
    engine.tick(10)
    short = engine.add([9] * 30, new=20)
    engine.finish()
    times = [10, *engine.heard[short]]
    assert max(b - a for a, b in pairwise(times)) <= 4
    assert engine.heard[first][0] <= 5700 // 48 + 3


def test_a_cached_history_counts_as_short():
    engine = Engine()
    engine.add([1] * 9000)
    engine.finish()
    engine.add([2] * 5000)
    start, turn = engine.now, engine.add([1] * 9030)
    engine.finish()
    assert engine.heard[turn][0] - start <= 2


@pytest.mark.parametrize(("priority", "most_ticks"), [(0, 4 * 21), (1, 65 * 21)])
def test_a_long_prompt_gets_its_turns_among_endless_short_ones(priority, most_ticks):
    engine = Engine()
    long = engine.add([1] * 960, priority=priority)
    while not engine.heard[long]:
        while len(engine.scheduler.running) + len(engine.scheduler.waiting) < 9:
            engine.add([2] * 24)
        engine.tick()
        assert engine.now < most_ticks


def test_a_short_request_passes_one_that_has_no_room_yet():
    engine = Engine(blocks=100)
    engine.add([1] * 2000, new=200)
    waiting, short = engine.add([2] * 2000), engine.add([3] * 30)
    engine.finish()
    assert engine.heard[short][0] <= 2 and engine.heard[waiting]


@pytest.mark.parametrize("priority", [0, 1])
def test_a_request_that_needs_the_whole_pool_is_not_passed_for_ever(priority):
    engine = Engine(blocks=20)
    engine.add([2] * 8, new=9)
    engine.tick()
    large = engine.add([1] * 630, priority=priority)
    while not engine.heard[large]:
        engine.add([2] * 8, new=9)
        engine.tick()
        assert engine.now < 3 * MOST_OVERTAKES


def test_the_lowest_priority_is_admitted_first_and_preempted_last():
    engine = Engine(running=1)
    requests = [engine.add([n] * 8, 3, priority) for n, priority in enumerate([5, 0, -3, 0])]
    engine.finish()
    assert sorted(range(4), key=lambda n: engine.heard[requests[n]]) == [2, 1, 3, 0]

    engine = Engine(blocks=4)
    old = engine.add([1] * 30, new=90, priority=1)
    engine.tick(3)
    urgent = engine.add([2] * 30, new=90)
    engine.finish()
    assert engine.scheduler.preemptions and engine.heard[urgent][-1] < engine.heard[old][-1]
    assert urgent.attempt == 1  # Only by finishing.


@pytest.mark.parametrize(
    "pools", [PoolSpec(), PoolSpec(64, False, 0, 4096, 4096), PoolSpec(state_slots=40)]
)
def test_agents_whose_shared_prefix_is_half_the_pool_run_together(pools):
    engine, prefix = Engine(blocks=200, running=16, pools=pools), [1] * 3200
    for agent in range(16):
        engine.add(prefix + [agent + 2] * 20, new=100)
    engine.finish()
    assert (engine.most_running, engine.scheduler.preemptions) == (16, 0)
    assert engine.computed == 3200 + 16 * (20 + 99)


def test_waiting_for_a_shared_prefix_is_no_longer_than_computing_it():
    engine = Engine()
    engine.add([1] * 5000)
    engine.add([2] * 96 + [3] * 6000)
    short = engine.add([2] * 96 + [4] * 9)
    engine.finish()
    assert engine.heard[short][0] <= 7 and short.cached_tokens == 96


def with_photographs(engine, count):
    request = engine.add([count] * (4 * count + 1))
    images = [PromptImage(b"", b"", range(4 * n, 4 * n + 4), cost=25_000_000) for n in range(count)]
    request.images = PromptImages(images)
    return request


def test_large_images_of_few_tokens_go_one_at_a_time_and_a_short_request_passes_them():
    engine = Engine()
    chats = [with_photographs(engine, count) for count in range(7, 11)]
    engine.tick(2)
    short = engine.add([99] * 30)
    while engine.scheduler.running or engine.scheduler.waiting:
        engine._in_flight += iter(engine.scheduler.next_batch, None)
        assert sum(len(c.images) for batch in engine._in_flight for c in batch.chunks) <= 1
        engine.tick()
    assert engine.heard[short][0] <= 4 and all(engine.heard[chat] for chat in chats)


def test_stages_may_skip_a_batch_once_all_of_its_clients_have_left():
    scheduler = (engine := Engine()).scheduler
    short, long = engine.add([1] * 30), engine.add([2] * 500)
    shared, *own = iter(scheduler.next_batch, None)
    scheduler.abort(long)
    assert scheduler.newly_stale() == [batch.id for batch in own] != []
    [output] = scheduler.complete(BatchResult(shared.id, [Sample(1)]))
    assert output.request is short
    for batch in own:
        assert scheduler.complete(BatchResult(batch.id, error="cancelled")) == []
    again = engine.add([2] * 500)
    assert len(scheduler.next_batch().chunks[0].token_ids) == 48 and again.cached_tokens == 0

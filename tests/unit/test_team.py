"""How the CPU kernels' threads share work, and what happens when one of them cannot do its part."""

import ctypes
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import psutil
import pytest
import torch

from cluster.codecs.integers import INT8
from cluster.kernels.cpu.attention import paged as attention
from cluster.kernels.cpu.base import jit, team
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.messages import AttentionShape, BatchLayout, Chunk
from cluster.quantization import Scheme
from tests.support.live import wait_until

TOO_MANY = 1 << 50  # No address space holds this many floats.
ROUTINE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 9)


def work_through(steps, threads, do):
    kept = ROUTINE(lambda _, part, parts, step, *__: do(step, part))
    routine = SimpleNamespace(address=ctypes.cast(kept, ctypes.c_void_p).value)
    team.run(routine, np.zeros(1), threads, 0, 0, 0, 0, 0, steps=steps)


@pytest.mark.parametrize("parts", [1, 2, 3, 5])
def test_each_part_is_done_once_and_after_the_step_before(parts):
    log = []

    def do(step, part):
        log.append((step, part))
        time.sleep(0.001 * (part == step % parts))  # The others would run ahead if they could.
        log.append((step, part))
        return True

    work_through(20, parts, do)
    assert sorted(log) == sorted(2 * [(step, part) for step in range(20) for part in range(parts)])
    assert log == sorted(log, key=lambda entry: entry[0])


def test_runs_of_any_shape_follow_each_other_on_more_threads_than_cores():
    @numba.cfunc(numba.int64(*[numba.int64] * 8))
    def count(counter, part, parts, step, b, c, d, e):
        return team.increment(counter) // parts == step

    def lead(seed):
        draw, counter = random.Random(seed), np.zeros(1, np.int64)
        for _ in range(1000):
            counter[0], steps, threads = 0, draw.randint(1, 4), draw.choice([2, 3, 7])
            team.run(count, counter, threads, *[0] * 5, steps=steps)
            assert counter[0] == steps * threads

    with ThreadPoolExecutor(2) as leaders:
        list(leaders.map(lead, range(2)))


def test_a_thread_takes_its_own_part_and_then_the_nearest_of_those_that_never_come(monkeypatch):
    monkeypatch.setattr(team, "_teams", team._Teams())
    monkeypatch.setattr(threading.Thread, "start", lambda _: None)
    done = []
    work_through(2, 5, lambda step, part: done.append((step, part)) or True)
    assert done == [(step, part) for step in range(2) for part in (0, 4, 1, 3, 2)]


def test_threads_sleep_between_runs_wake_for_the_next_and_end_with_their_leader():
    def lead():
        helpers, meeting = team._teams.of(3).helpers, threading.Barrier(3, timeout=60)
        for _ in range(2):
            for helper in helpers:
                wait_until(lambda one=helper: psutil.Process(one.native_id).status() == "sleeping")
            work_through(2, 3, lambda *_: meeting.wait() + 1)
        return helpers

    with ThreadPoolExecutor(1) as leader:
        helpers = leader.submit(lead).result()
    wait_until(lambda: not any(helper.is_alive() for helper in helpers))


def test_a_failed_part_ends_the_work_for_all():
    begun = set()

    def do(step, part):
        begun.add(step)
        return (step, part) != (2, 1)

    with pytest.raises(MemoryError, match="no memory"):
        work_through(20, 3, do)
    assert begun == {0, 1, 2}
    work_through(2, 3, do)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_product_without_memory_is_an_error_and_not_a_result(threads):
    record = QuantizedMatrix(64, 32, Scheme(INT8, 32, torch.float32), Arena()).record(None)
    record["depth"] = TOO_MANY
    x, out = np.ones((1, 32), np.float32), np.empty((1, 64), np.float32)
    with pytest.raises(MemoryError, match="no memory"):
        matmul.multiply(x, record, out, jit.use_threads(threads))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_attention_without_memory_is_an_error_and_not_a_result(threads):
    shape, one = AttentionShape(1, 1, 8, 1.0, 0, 0.0), torch.ones(1, 1, 8)
    cache = attention.PagedCache(shape, 1, threads=jit.use_threads(threads))
    cache.record["values"]["used"] = TOO_MANY
    layout = BatchLayout.of([Chunk([0], 0, [0], None)])
    with pytest.raises(MemoryError, match="no memory"):
        cache.attend(one, one, one, layout)

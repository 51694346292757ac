"""How the CPU kernels' threads share work, and what happens when one of them cannot do its part."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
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

TOO_MANY = 1 << 50  # No address space holds this many floats.


def work_through(steps, parts, threads, do):
    counters = np.zeros(team.counter_bytes(parts), np.uint8)

    def work(thread):
        while (taken := team.take(counters.ctypes.data, steps, thread, parts))[0] < steps:
            team.finish(counters.ctypes.data, do(*taken))

    with ThreadPoolExecutor(threads) as pool:
        for future in [pool.submit(work, thread) for thread in range(threads)]:
            future.result()


@pytest.mark.parametrize(("parts", "threads"), [(1, 1), (3, 1), (2, 2), (5, 3), (1, 4)])
def test_each_part_is_done_once_and_after_the_step_before(parts, threads):
    log = []

    def do(step, part):
        log.append((step, part))
        time.sleep(0.001 * (part == step % parts))  # The others would run ahead if they could.
        log.append((step, part))
        return True

    work_through(20, parts, threads, do)
    assert sorted(log) == sorted(2 * [(step, part) for step in range(20) for part in range(parts)])
    assert log == sorted(log, key=lambda entry: entry[0])


def test_a_thread_takes_its_own_part_and_then_the_nearest():
    counters = np.zeros(team.counter_bytes(5), np.uint8)
    for step in range(2):
        taken = [team.take(counters.ctypes.data, 2, 2, 5) for _ in range(5)]
        assert taken == [(step, part) for part in (2, 1, 3, 0, 4)]
        for _ in taken:
            team.finish(counters.ctypes.data, True)


def test_a_failed_part_ends_the_work_for_all():
    begun = set()

    def do(step, part):
        begun.add(step)
        return (step, part) != (2, 1)

    work_through(20, 3, 3, do)
    assert begun == {0, 1, 2}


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

"""What this machine can do at best, measured with no kernel of ours, and what follows from it."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import torch

from benchmarks.workloads import Workload
from cluster.plan.description import ModelDescription

_TRIES = 7
_MEMORY_WORDS = 64_000_000  # Half a gigabyte, far more than a cache holds.
_SIDE = 1536


class Machine(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    def best(self, other: "Machine") -> "Machine":
        return Machine(*map(max, self, other))


def measure(cores: int) -> Machine:
    return Machine(_bytes_per_s(cores), _flops_per_s(cores))


def tokens_per_second(
    machine: Machine, model: ModelDescription, bits: int, work: Workload, prompt_tokens: float
) -> float:
    """Each step reads every weight once or does its arithmetic, whichever takes longer.

    All the clients go together: one step for their prompts, then one for each further token.
    """
    body, head = sum(layer.parameters for layer in model.layers), model.head_parameters
    width = sum(shape.heads * shape.head_size for x in model.layers if (shape := x.attention))

    def step_s(flops_a_client: float) -> float:
        read_s = (body + head) * bits / 8 / machine.bytes_per_s
        return max(read_s, work.clients * flops_a_client / machine.flops_per_s)

    prefill_s = step_s(2 * (body * prompt_tokens + head + width * prompt_tokens**2))
    wave_s = prefill_s + (work.new_tokens - 1) * step_s(2 * (body + head))
    return work.rate(round(work.clients * work.waves * prompt_tokens), work.waves * wave_s)


def _bytes_per_s(cores: int) -> float:
    memory = np.ones((cores, 4, _MEMORY_WORDS // (4 * cores)), np.int64)
    with ThreadPoolExecutor(cores) as threads:
        return memory.nbytes / _best_s(lambda: list(threads.map(_read, memory)))


@numba.njit(nogil=True)
def _read(runs: np.ndarray) -> int:
    """Four runs side by side, since a library's sum of one leaves some bandwidth unused."""
    total = 0
    for i in range(runs.shape[1]):
        total ^= runs[0, i] ^ runs[1, i] ^ runs[2, i] ^ runs[3, i]
    return total


def _flops_per_s(cores: int) -> float:
    """By the quicker of torch's BLAS and NumPy's, which always takes every core."""
    torch.set_num_threads(cores)
    square, out = torch.rand(2, _SIDE, _SIDE)
    seconds = _best_s(lambda: torch.mm(square, square, out=out))
    if cores == len(os.sched_getaffinity(0)):
        array, other = square.numpy(), square.numpy().copy()
        seconds = min(seconds, _best_s(lambda: np.matmul(array, other, out=out.numpy())))
    return 2 * _SIDE**3 / seconds


def _best_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)

"""What this machine can do at best, measured with no kernel of ours, and what follows from it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from benchmarks.workloads import Workload
from cluster.kernels.cpu.base import simd
from cluster.plan.description import ModelDescription

_TRIES = 7
_MEMORY_WORDS = 64_000_000  # Half a gigabyte, far more than a cache holds.
_TURNS, _SUMS = 10_000_000, 12  # Enough sums at once to fill two units of four cycles.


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

    def used(tokens: float) -> float:
        """Parameters, of which the experts count only if one of the tokens chooses them."""
        unused = (x.expert_parameters * (1 - x.chosen_share) ** tokens for x in model.layers)
        return body - sum(unused)

    def step_s(tokens_a_client: float, flops_a_client: float) -> float:
        read_s = (used(work.clients * tokens_a_client) + head) * bits / 8 / machine.bytes_per_s
        return max(read_s, work.clients * flops_a_client / machine.flops_per_s)

    prefill_s = step_s(
        prompt_tokens, 2 * (used(1) * prompt_tokens + head + width * prompt_tokens**2)
    )
    wave_s = prefill_s + (work.new_tokens - 1) * step_s(1, 2 * (used(1) + head))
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
    """Multiply-adds that touch no memory. A BLAS falls far short of them on some processors."""
    with ThreadPoolExecutor(cores) as threads:
        seconds = _best_s(lambda: list(threads.map(_multiply_add, [_TURNS] * cores)))
    return cores * _TURNS * _SUMS * 2 * simd.LANES / seconds


def _emit_multiply_adds(builder: Any, turns: Any) -> Any:
    start = simd.emit_splat(builder, builder.sitofp(turns, ir.FloatType()))
    half = simd.FLOATS(0.5)
    # Each begins elsewhere and all are returned, so that none can be merged or dropped.
    firsts = [builder.fadd(start, simd.FLOATS(float(i))) for i in range(_SUMS)]
    sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
    with cgutils.for_range(builder, turns):
        for total in sums:
            builder.store(simd.emit_multiply_add(builder, builder.load(total), half, start), total)
    return reduce(builder.fadd, map(builder.load, sums))


_multiply_adds = simd.operation(simd.VectorType()(numba.int64), _emit_multiply_adds)


@numba.njit(nogil=True)
def _multiply_add(turns: int) -> float:
    return simd.lane_sum(_multiply_adds(turns))


def _best_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)

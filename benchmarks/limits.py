"""What this machine can do at best, measured with no kernel of ours, and what follows from it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from benchmarks.workloads import Workload
from cluster.kernels.cpu.base import simd
from cluster.plan.description import LayerDescription, ModelDescription

_TRIES = 7
_MEMORY_WORDS = 64_000_000  # Half a gigabyte, far more than a cache holds.
_TURNS, _SUMS = 10_000_000, 12  # Enough sums at once to fill two units of four cycles.
# The first that the processor has: its feature, its instructions, and its products in a lane.
_SPARE = "%zmm15" if simd.LANES == 16 else "%ymm15"
_BYTE_PRODUCTS = (
    ("+avx512vnni", "vpdpbusd $2, $2, $0", 4),
    ("+avxvnni", "{vex} vpdpbusd $2, $2, $0", 4),
    ("+avx2", f"vpmaddubsw $2, $2, {_SPARE}; vpaddw {_SPARE}, $0, $0", 4),
)
_BFLOAT16_PRODUCTS = (("+avx512bf16", "vdpbf16ps $2, $2, $0", 2),)


class Machine(NamedTuple):
    """Bytes read a second, then operations a second for each value of `--activations`."""

    bytes_per_s: float
    exact: float
    int8: float
    bfloat16: float

    def best(self, other: "Machine") -> "Machine":
        return Machine(*map(max, self, other))


def measure(cores: int) -> Machine:
    floats = _operations_per_s(cores, _emit_multiply_add, 1)
    others = (
        _operations_per_s(cores, partial(_emit_assembly, found[1]), found[2])
        if (found := next((one for one in forms if one[0] in simd.FEATURES.split(",")), None))
        else floats
        for forms in (_BYTE_PRODUCTS, _BFLOAT16_PRODUCTS)
    )
    return Machine(_bytes_per_s(cores), floats, *others)


def tokens_per_second(
    machine: Machine, model: ModelDescription, activations: str, work: Workload, prompt: float
) -> float:
    """Each step reads every weight once or does its arithmetic, whichever takes longer.

    All the clients go together: one step for their prompts, then one for each further token. Of a
    prompt, the last layer and the head need only the last token. Attention is in float32.
    """
    size, rate = model.bytes_per_parameter, getattr(machine, activations)

    def used(layer: LayerDescription, whole: float, experts: float, tokens: float) -> float:
        """Experts count only if one of the tokens chooses them."""
        return whole - experts * (1 - layer.chosen_share) ** tokens

    def step_s(tokens: float) -> float:
        read = model.packed_head.bytes_of(model.head_parameters, size)
        seconds = 2 * model.head_parameters / rate
        for layer, own in zip(model.layers, [tokens] * (len(model.layers) - 1) + [1], strict=True):
            experts = layer.packed_experts.bytes_of(layer.expert_parameters, size)
            whole = layer.packed.bytes_of(layer.parameters, size)
            read += used(layer, whole, experts, work.clients * own)
            seconds += 2 * own * used(layer, layer.parameters, layer.expert_parameters, 1) / rate
            if shape := layer.attention:
                keys = min(own / 2, shape.window or own)
                width = shape.heads * (shape.head_size + shape.value_size)
                seconds += 2 * own * keys * width / machine.exact
        return max(read / machine.bytes_per_s, work.clients * seconds)

    wave_s = step_s(prompt) + (work.new_tokens - 1) * step_s(1)
    return work.rate(round(work.clients * work.waves * prompt), work.waves * wave_s)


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


def _operations_per_s(cores: int, emit: Callable[..., Any], in_a_lane: int) -> float:
    """Multiply-adds that touch no memory. A BLAS falls far short of them on some processors."""
    loop = _loop_of(emit)
    with ThreadPoolExecutor(cores) as threads:
        seconds = _best_s(lambda: list(threads.map(loop, [_TURNS] * cores)))
    return cores * _TURNS * _SUMS * 2 * simd.LANES * in_a_lane / seconds


def _emit_multiply_add(builder: Any, total: Any, other: Any) -> Any:
    return simd.emit_multiply_add(builder, total, simd.FLOATS(0.5), other)


def _emit_assembly(text: str, builder: Any, total: Any, other: Any) -> Any:
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(total.type, [total.type] * 2)
    return builder.asm(signature, text, "=v,0,v,~{ymm15}", [total, other], side_effect=True)


def _loop_of(emit: Callable[..., Any]) -> Callable[[int], float]:
    def emit_loop(builder: Any, turns: Any) -> Any:
        start = simd.emit_splat(builder, builder.sitofp(turns, ir.FloatType()))
        # Each begins elsewhere and all are returned, so that none can be merged or dropped.
        firsts = [builder.fadd(start, simd.FLOATS(float(i))) for i in range(_SUMS)]
        sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
        with cgutils.for_range(builder, turns):
            for total in sums:
                builder.store(emit(builder, builder.load(total), start), total)
        return reduce(builder.fadd, map(builder.load, sums))

    sums = simd.operation(simd.VectorType()(numba.int64), emit_loop)
    return numba.njit(nogil=True)(lambda turns: simd.lane_sum(sums(turns)))


def _best_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)

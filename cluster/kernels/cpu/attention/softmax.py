"""An online softmax in base 2, which is cheaper than e: queries are scaled by `LOG2_E` first.

A row's state is three vectors: the factor by which its earlier sums shrink, its greatest score so
far, and its weights' sum. A masked key adds exactly zero, so no sum depends on other rows.
"""

import math

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS, floats_at
from cluster.kernels.cpu.base.tile import PANEL

LOG2_E = 1 / math.log(2)
LOWEST = np.float32(-1e30)  # Finite, since a row may see none of the first keys.
STATE = 3 * 4 * LANES  # In bytes.
_PEAK, _TOTAL = LANES, 2 * LANES
# Of (2^r - 1) / r. Within a half of zero, 2^r is then right to 1e-7, and 2^0 is exactly 1.
_SERIES = 0.693147, 0.24022242, 0.055507336, 0.009671518, 0.0013264742


def _emit_exp2(builder: IRBuilder, x: Value) -> Value:
    """For x up to zero. Exactly 0 far below it, where denormal numbers would be slow."""
    rounder = FLOATS(1.5 * 2**23 + 127)  # Adding it leaves the result's exponent in the low bits.
    shifted = builder.fadd(x, rounder)
    rest, series = builder.fsub(x, builder.fsub(shifted, rounder)), FLOATS(_SERIES[-1])
    for term in *reversed(_SERIES[:-1]), 1.0:
        series = simd.emit_multiply_add(builder, series, rest, FLOATS(term))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    negligible = builder.fcmp_ordered("<", x, FLOATS(-86.0))
    return builder.select(negligible, FLOATS(0.0), builder.fmul(series, power))


_exp2 = simd.operation(simd.VectorType()(simd.VectorType()), _emit_exp2)


@helper()
def begin(state: CPointer, floats: int) -> None:
    """Clear a state and the sums that follow it."""
    for i in range(0, floats, LANES):
        simd.store(state, i, simd.splat(0))
    simd.store(state, _PEAK, simd.splat(LOWEST))


@helper()
def find_peak(
    state: CPointer, scores: CPointer, count: int, low: int, high: int, cap: float
) -> None:
    """Cap `count` scores, mask those outside `[low:high]`, and update the peak."""
    if cap:
        one, limit = simd.splat(1), simd.splat(cap)
        for i in range(0, count, LANES):
            exponential = simd.exp(simd.load(scores, i) * simd.splat(2 / cap))
            simd.store(scores, i, (exponential - one) / (exponential + one) * limit)
    for i in range(min(low, count)):
        scores[i] = -np.inf
    for i in range(max(high, 0), count):
        scores[i] = -np.inf
    even = odd = before = simd.load(state, _PEAK)
    for i in range(0, count, PANEL):
        even = simd.maximum(even, simd.load(scores, i))
        odd = simd.maximum(odd, simd.load(scores, i + LANES))
    peak = simd.splat(simd.lane_maximum(simd.maximum(even, odd)))
    simd.store(state, _PEAK, peak)
    simd.store(state, 0, before - peak)  # `weigh` has other work to overlap with its power.


@helper()
def weigh(state: CPointer, scores: CPointer, count: int) -> None:
    """After `find_peak`, turn the scores into weights."""
    peak, factor, total = simd.load(state, _PEAK), _exp2(simd.load(state, 0)), simd.splat(0)
    for i in range(0, count, PANEL):
        even, odd = _exp2(simd.load(scores, i) - peak), _exp2(simd.load(scores, i + LANES) - peak)
        simd.store(scores, i, even)
        simd.store(scores, i + LANES, odd)
        total = total + (even + odd)
    simd.store(state, 0, factor)
    simd.store(state, _TOTAL, simd.load(state, _TOTAL) * factor + total)


@helper()
def merge(
    state: int, so_far: CPointer, out: CPointer, width: int, is_first: bool, is_last: bool
) -> None:
    """Add the sums that follow a state to `out`, whose peak and total are `so_far`."""
    own, sums = floats_at(state), floats_at(state + STATE)
    peak = max(so_far[0], own[_PEAK])
    earlier = simd.lane_maximum(_exp2(simd.splat(so_far[0] - peak)))
    later = simd.lane_maximum(_exp2(simd.splat(own[_PEAK] - peak)))
    total = so_far[1] * earlier + simd.lane_sum(simd.load(own, _TOTAL)) * later
    so_far[0], so_far[1] = peak, total
    if is_last:
        earlier, later = earlier / total, later / total
    for i in range(width):
        out[i] = sums[i] * later + (np.float32(0) if is_first else out[i] * earlier)

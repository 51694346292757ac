"""The activation between an MLP's products, as a `Gating` describes it."""

from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES, WORDS, maximum, minimum, splat
from cluster.kernels.gating import HALVES, INTERLEAVED, Gating

GATING = np.dtype([(name, np.float64) for name in Gating._fields])


def _emit_alternate(first: int, builder: IRBuilder, low: Value, high: Value) -> Value:
    return builder.shuffle_vector(low, high, ir.Constant(WORDS, list(range(first, 2 * LANES, 2))))


_VECTOR = simd.VectorType()
_evens, _odds = (
    simd.operation(_VECTOR(_VECTOR, _VECTOR), partial(_emit_alternate, first)) for first in range(2)
)


@helper()
def gate_row(how: np.record, gates: CPointer, ups: CPointer, target: CPointer, count: int) -> None:
    """Makes `count` values, in whole vectors. `ups` is read only for `HALVES`."""
    zero, one, slope, cubic = splat(0), splat(1), splat(how.slope), splat(how.cubic)
    gate_limit, curve_limit = splat(how.gate_limit), splat(how.curve_limit)
    up_limit, offset, gain = splat(how.up_limit), splat(how.offset), splat(how.gain)
    form, is_squared_relu = int(how.form), how.is_squared_relu != 0
    for i in range(0, count, LANES):
        if form == INTERLEAVED:
            low, high = simd.load(gates, 2 * i), simd.load(gates, 2 * i + LANES)
            x, up = _evens(low, high), _odds(low, high)
        else:
            x, up = simd.load(gates, i), simd.load(ups, i) if form == HALVES else one
        x, up = minimum(gate_limit, x), maximum(zero - up_limit, minimum(up_limit, up))
        if is_squared_relu:
            curve = maximum(zero, x) * maximum(zero, x)
        else:
            curve = x / (one + simd.exp(zero - x * (slope + cubic * x * x)))
        simd.store(target, i, gain * minimum(curve_limit, curve) * (up + offset))

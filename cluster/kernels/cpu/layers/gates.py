"""The activation between an MLP's two products."""

import math

from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES

SILU, GELU_TANH = range(2)
_GELU = 2 * math.sqrt(2 / math.pi)


@helper()
def gate_row(gates: CPointer, ups: CPointer, first: int, last: int, kind: int) -> None:
    """gates = activation(gates) * ups, in these columns. Both kinds are x times a sigmoid."""
    zero, one = simd.splat(0), simd.splat(1)
    for i in range(first, last, LANES):
        x = inner = simd.load(gates, i)
        if kind == GELU_TANH:
            inner = x * (simd.splat(_GELU) + simd.splat(0.044715 * _GELU) * x * x)
        simd.store(gates, i, x / (one + simd.exp(zero - inner)) * simd.load(ups, i))

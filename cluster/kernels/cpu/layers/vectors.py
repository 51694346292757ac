"""Arithmetic on vectors for runs of any length.

The end of a run is a partial vector and not a scalar loop, so a value has the same bits wherever
the work is cut.
"""

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.types import CPointer

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS, VectorType

_VECTOR = VectorType()


def emit_first(builder: IRBuilder, count: Value) -> Value:
    """A mask of the first `count` lanes."""
    limit = simd.emit_splat(builder, builder.trunc(count, WORDS.element))
    return builder.icmp_signed("<", ir.Constant(WORDS, list(range(LANES))), limit)


def _emit_store_first(builder: IRBuilder, address: Value, vector: Value, count: Value) -> None:
    wanted = emit_first(builder, count)
    terms = vector, builder.inttoptr(address, FLOATS.as_pointer()), WORDS.element(4), wanted
    simd.emit_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *terms)


_store_first = simd.operation(types.void(types.int64, _VECTOR, types.int64), _emit_store_first)
multiply_add = simd.operation(_VECTOR(_VECTOR, _VECTOR, _VECTOR), simd.emit_multiply_add)
prefetch = simd.operation(types.void(types.int64), tile.prefetch)


@helper()
def load_at(address: int, count: int) -> VectorType:
    """At most `count` floats, and then zeros."""
    floats: CPointer = simd.floats_at(address)
    return simd.load(floats, 0) if count >= LANES else simd.load_first(floats, 0, count)


@helper()
def store_at(address: int, count: int, vector: VectorType) -> None:
    if count >= LANES:
        simd.store(simd.floats_at(address), 0, vector)
    else:
        _store_first(address, vector, count)


@helper()
def copy(source: int, count: int, target: int) -> None:
    for i in range(0, count, LANES):
        store_at(target + 4 * i, count - i, load_at(source + 4 * i, count - i))


@helper()
def sigmoid(x: VectorType) -> VectorType:
    return simd.splat(1) / (simd.splat(1) + simd.exp(simd.splat(0) - x))


@helper()
def softplus(x: VectorType) -> VectorType:
    """max(x, 0) + log(1 + e), where e <= 1 and the logarithm is 2 atanh(e / (2 + e))."""
    zero, two = simd.splat(0), simd.splat(2)
    e = simd.exp(zero - simd.maximum(zero - x, x))
    ratio, series = e / (two + e), zero
    for power in range(15, 0, -2):
        series = multiply_add(series, ratio * ratio, simd.splat(np.float32(1 / power)))
    return multiply_add(two * ratio, series, simd.maximum(zero, x))

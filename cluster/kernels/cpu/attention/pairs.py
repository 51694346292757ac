"""Products of 16-bit integers, two in each lane. They add exactly, on any processor.

No sum can overflow. A query and a key are each scaled to a length of `SHORT_PEAK`, which bounds
their product. A row's weights for one segment are scaled to a sum of that.
"""

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, PANEL, Tile, pointer
from cluster.kernels.cpu.quantized.byte_products import SHORTS, add_short_products
from cluster.kernels.pages import LEAST_SIZE, SHORT_PEAK

PAIRED = 8  # A kind of rows is their bytes for each value, plus this if they are multiplied so.
_VECTOR = simd.VectorType()


class PairTile(Tile):
    """Its sums are integers, in the floats' place."""

    def multiply_add(self, value: Value, weights: Value, total: Value) -> Value:
        words = (self.builder.bitcast(one, WORDS) for one in (total, weights, value))
        return self.builder.bitcast(add_short_products(self.builder, *words), FLOATS)

    def floats_of(self, row: int) -> list[Value]:
        totals = (self.builder.load(self.sums[row, 0, half]) for half in range(2))
        return [self.builder.sitofp(self.builder.bitcast(one, WORDS), FLOATS) for one in totals]


def _picked(builder: IRBuilder, first: Value, second: Value, lanes: list[int]) -> Value:
    mask = ir.Constant(ir.VectorType(INT32, len(lanes)), lanes)
    return builder.shuffle_vector(first, second, mask)


def _emit_packed(builder: IRBuilder, first: Value, second: Value) -> Value:
    """Two vectors, rounded to integers, as a word for each two neighbours."""
    rounder = FLOATS(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.
    low, high = (builder.bitcast(builder.fadd(one, rounder), SHORTS) for one in (first, second))
    return builder.bitcast(_picked(builder, low, high, list(range(0, 2 * PANEL, 2))), FLOATS)


packed = simd.operation(_VECTOR(_VECTOR, _VECTOR), _emit_packed)


@helper()
def unit_of(values: CPointer, size: int) -> np.float32:
    """NaN or infinite if any value is."""
    squares = simd.splat(0)
    for i in range(0, size, LANES):
        some = simd.load_first(values, i, size - i)
        squares = squares + some * some
    return np.sqrt(simd.lane_sum(squares) + np.float32(LEAST_SIZE)) / np.float32(SHORT_PEAK)


def emit_load(builder: IRBuilder, itemsize: int, at: Value) -> Value:
    """`PANEL` values of one or two bytes, as a word for each two neighbours."""
    stored = pointer(builder, at, ir.VectorType(ir.IntType(8 * itemsize), PANEL))
    return builder.bitcast(builder.sext(builder.load(stored, align=1), SHORTS), WORDS)


def emit_zipped(builder: IRBuilder, lines: list[Value]) -> list[Value]:
    """From `emit_load` of two rows to a pair for each column.

    The two results take four columns in turn, since no value then leaves its 128 bits.
    """
    first, second = (builder.bitcast(line, SHORTS) for line in lines)
    orders = ([i // 8 * 8 + h + i % 8 // 2 + i % 2 * PANEL for i in range(PANEL)] for h in (0, 4))
    return [_picked(builder, first, second, order) for order in orders]


def emit_in_order(builder: IRBuilder, sums: list[Value]) -> list[Value]:
    """From the columns' order in `emit_zipped` to their own."""
    order = [i // 8 * 4 + i % 4 + i // 4 % 2 * LANES for i in range(PANEL)]
    return [_picked(builder, sums[0], sums[1], order[half:][:LANES]) for half in (0, LANES)]

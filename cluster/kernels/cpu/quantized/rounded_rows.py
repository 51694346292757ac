"""Input rows, rounded to 8 bits for the rounded product.

Each block of a row has a unit of its own, so no row affects another. A rounded row is a record for
each `SPAN` values: their bytes, then the numbers that `Rounding` places.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.routine import compile_routine, emitter
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64
from cluster.kernels.cpu.quantized import byte_products

SPAN = 256
EXACT_PASSES = 3  # Rounding what the last pass left, this many are as exact as float32.
_ROUNDER = 1.5 * 2**23  # Adding it to a float rounds to an integer, left in the low bits.


class Rounding(NamedTuple):
    block: int  # The values that share a unit: 32 or `SPAN`.
    zero: int  # The weights' byte that stands for 0. If there is one, each `run` has a first count.
    run: int
    summed: int  # If weights have mins, so many values have each sum. Else 0.

    # Where a record has its numbers. The sums are negated: in 16 bits if the block is the span,
    # and otherwise as floats, times the unit.

    @property
    def units(self) -> int:
        return SPAN + (4 * SPAN // self.run if self.zero else 0)

    @property
    def sums(self) -> int:
        return self.units + 4 * SPAN // self.block

    @property
    def record_bytes(self) -> int:
        end = self.sums + (self.summed and SPAN // self.summed * (2 if self.block == SPAN else 4))
        return end + -end % CACHE_LINE

    def row_bytes(self, depth: int) -> int:
        """Passes follow each other. An odd number of cache lines keeps rows in different sets."""
        return EXACT_PASSES * -(-depth // SPAN) * self.record_bytes | CACHE_LINE


def _picked(builder: IRBuilder, vector: Value, lanes: list[int] | range) -> Value:
    mask = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, vector, mask)


def _joined(builder: IRBuilder, vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        count = 2 * vectors[0].type.count
        mask = ir.Constant(ir.VectorType(INT32, count), list(range(count)))
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.shuffle_vector(*pair, mask) for pair in pairs]
    return vectors[0]


def _folded(
    builder: IRBuilder, vector: Value, count: int, combine: Callable[[Value, Value], Value]
) -> Value:
    """Combine neighbours until `count` are left."""
    while (size := vector.type.count) > count:
        vector = combine(*(_picked(builder, vector, range(odd, size, 2)) for odd in range(2)))
    return vector


def _store(builder: IRBuilder, vector: Value, record: Value, offset: int) -> None:
    builder.store(vector, tile.pointer(builder, record, vector.type, offset), align=4)


def _store_sums(builder: IRBuilder, own: Rounding, codes: Value, units: Value, at: Value) -> None:
    """`codes` has the span's bytes, as words."""
    words = [_picked(builder, codes, range(i, i + LANES)) for i in range(0, SPAN // 4, LANES)]
    ones, part = (WORDS(0x01010101), None), byte_products.COUNT.element
    counts = [byte_products.add_products(builder, WORDS(0), ones, word) for word in words]
    if own.zero:
        size, runs = 32 // part.width, SPAN // own.run

        def parts(vector: Value) -> Value:
            return builder.bitcast(vector, ir.VectorType(part, size * vector.type.count))

        def add(a: Value, b: Value) -> Value:
            return builder.bitcast(builder.add(parts(a), parts(b)), a.type)

        firsts = parts(_folded(builder, _joined(builder, counts), runs, add))
        _store(builder, builder.mul(firsts, firsts.type(-own.zero)), at, SPAN)
    if own.summed:
        wide, groups = [byte_products.widened(builder, c) for c in counts], SPAN // own.summed
        sums = builder.neg(_folded(builder, _joined(builder, wide), groups, builder.add))
        if own.block == SPAN:
            sums = builder.trunc(sums, ir.VectorType(ir.IntType(16), groups))
        else:
            units = _picked(builder, units, [i * own.summed // own.block for i in range(groups)])
            sums = builder.fmul(builder.sitofp(sums, units.type), units)
        _store(builder, sums, at, own.sums)


def _emit_span(
    name: str, builder: IRBuilder, x: Value, count: Value, record: Value, step: Value, passes: Value
) -> None:
    """Round `count` values, which make whole blocks. Each pass has its record `step` further on."""
    own, rest = (
        Rounding(*map(int, name.split("_"))),
        cgutils.alloca_once(builder, FLOATS, SPAN // LANES),
    )
    blocks, per_block = SPAN // own.block, own.block // LANES
    source = cgutils.alloca_once_value(builder, x)

    def greater(a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    with cgutils.for_range(builder, passes) as loop:
        values, peaks = [], []
        for block in range(blocks):
            first = INT64(block * own.block)  # One past the end repeats the first.
            first = builder.select(builder.icmp_signed("<", first, count), first, INT64(0))
            start = builder.add(builder.load(source), builder.mul(first, INT64(4)))
            # As integers, magnitudes keep their order, and NaN is the greatest. A peak that is not
            # finite spoils the unit, and so every product.
            peak = WORDS(int(np.float32(1e-30).view(np.int32)))
            for i in range(per_block):
                values.append(
                    builder.load(tile.pointer(builder, start, FLOATS, 4 * LANES * i), align=4)
                )
                peak = greater(
                    peak, builder.and_(builder.bitcast(values[-1], WORDS), WORDS(2**31 - 1))
                )
            peaks.append(peak)
        floats = ir.VectorType(ir.FloatType(), blocks)
        peak = builder.bitcast(_folded(builder, _joined(builder, peaks), blocks, greater), floats)
        units, factors = builder.fdiv(peak, floats(127.0)), builder.fdiv(floats(127.0), peak)
        shifted = []
        for i, value in enumerate(values):
            scaled = builder.fmul(value, _picked(builder, factors, [i // per_block] * LANES))
            shifted.append(builder.fadd(scaled, FLOATS(_ROUNDER)))
        wide = _joined(builder, [builder.bitcast(one, WORDS) for one in shifted])
        codes = builder.trunc(wide, ir.VectorType(ir.IntType(8), SPAN))
        codes = builder.bitcast(codes, ir.VectorType(INT32, SPAN // 4))
        at = builder.add(record, builder.mul(loop.index, step))
        _store(builder, codes, at, 0)
        _store(builder, units, at, own.units)
        _store_sums(builder, own, codes, units, at)
        with builder.if_then(builder.icmp_signed(">", passes, INT64(1)), likely=False):
            for i, value in enumerate(values):
                unit = _picked(builder, units, [i // per_block] * LANES)
                kept = builder.fmul(builder.fsub(shifted[i], FLOATS(_ROUNDER)), unit)
                builder.store(builder.fsub(value, kept), builder.gep(rest, [INT64(i)]), align=4)
            builder.store(builder.ptrtoint(rest, INT64), source)


_round_span = emitter(_emit_span)


@compiled_once
def routine(rounding: Rounding) -> CFunc:
    """A matrix's `prepare`."""
    name, size = "_".join(map(str, rounding)), rounding.record_bytes

    def prepare(
        matrix: np.record, rows: int, first: int, last: int, x: int, x_step: int, out: int,
        out_step: int,
    ) -> int:  # fmt: skip
        passes, step = simd.integers_at(matrix.passes)[0], -(-matrix.depth // SPAN) * size
        for row in range(rows):
            for begin in range(first, last, SPAN):
                values, record = x + row * x_step + 4 * begin, out + row * out_step
                _round_span(
                    name, (values, last - begin, record + begin // SPAN * size, step, passes)
                )
        return 1

    return compile_routine(prepare, f"round_{name}")

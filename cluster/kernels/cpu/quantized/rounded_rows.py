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
_PIECE = 16 * SPAN  # So many values are read twice, and stay in L1 meanwhile.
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


def _values(builder: IRBuilder, own: Rounding, x: Value, span: Value, count: Value) -> list[Value]:
    """The vectors of one span of `count` values. A block past their end repeats the first."""
    values = []
    for offset in range(0, SPAN, own.block):
        first = builder.add(builder.mul(span, INT64(SPAN)), INT64(offset))
        first = builder.select(builder.icmp_signed("<", first, count), first, INT64(0))
        start = builder.add(x, builder.mul(first, INT64(4)))
        places = (tile.pointer(builder, start, FLOATS, 4 * i) for i in range(0, own.block, LANES))
        values += [builder.load(place, align=4) for place in places]
    return values


def _peaks(builder: IRBuilder, values: list[Value], blocks: int) -> Value:
    """Magnitudes are compared as integers, where NaN is the greatest, and so spoils its unit."""

    def greater(a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    sizes = [builder.and_(builder.bitcast(value, WORDS), WORDS(2**31 - 1)) for value in values]
    while len(sizes) > blocks:
        sizes = list(map(greater, sizes[::2], sizes[1::2]))
    peaks = _folded(builder, _joined(builder, sizes), blocks, greater)
    peaks = greater(peaks, peaks.type(int(np.float32(1e-30).view(np.int32))))
    return builder.bitcast(peaks, ir.VectorType(ir.FloatType(), blocks))


def _round_span(
    builder: IRBuilder, own: Rounding, values: list[Value], peaks: Value, record: Value
) -> tuple[list[Value], Value]:
    """Fill the record. Returns the rounded values, plus `_ROUNDER`, and their units."""
    units, factors = builder.fdiv(peaks, peaks.type(127.0)), builder.fdiv(peaks.type(127.0), peaks)
    shifted = [
        builder.fadd(builder.fmul(value, _of_vector(builder, own, factors, i)), FLOATS(_ROUNDER))
        for i, value in enumerate(values)
    ]
    wide = _joined(builder, [builder.bitcast(one, WORDS) for one in shifted])
    codes = builder.trunc(wide, ir.VectorType(ir.IntType(8), SPAN))
    codes = builder.bitcast(codes, ir.VectorType(INT32, SPAN // 4))
    _store(builder, codes, record, 0)
    _store(builder, units, record, own.units)
    _store_sums(builder, own, codes, units, record)
    return shifted, units


def _of_vector(builder: IRBuilder, own: Rounding, by_block: Value, index: int) -> Value:
    return _picked(builder, by_block, [index * LANES // own.block] * LANES)


def _emit_piece(
    name: str,
    builder: IRBuilder,
    x: Value,
    count: Value,
    records: Value,
    step: Value,
    passes: Value,
) -> None:
    """Round up to `_PIECE` values. Each pass has its records `step` further on.

    All peaks are found first. Otherwise the processor would wait for each, with little else to do.
    """
    own, rest = (
        Rounding(*map(int, name.split("_"))),
        cgutils.alloca_once(builder, FLOATS, _PIECE // LANES),
    )
    blocks, spans = (
        SPAN // own.block,
        builder.udiv(builder.add(count, INT64(SPAN - 1)), INT64(SPAN)),
    )
    peaks = cgutils.alloca_once(builder, ir.VectorType(ir.FloatType(), blocks), _PIECE // SPAN)
    with cgutils.for_range(builder, passes) as outer:
        is_first = builder.icmp_signed("==", outer.index, INT64(0))
        source = builder.select(is_first, x, builder.ptrtoint(rest, INT64))
        with cgutils.for_range(builder, spans) as loop:
            values = _values(builder, own, source, loop.index, count)
            builder.store(_peaks(builder, values, blocks), builder.gep(peaks, [loop.index]))
        with cgutils.for_range(builder, spans) as loop:
            values = _values(builder, own, source, loop.index, count)
            record = builder.add(records, builder.mul(outer.index, step))
            record = builder.add(record, builder.mul(loop.index, INT64(own.record_bytes)))
            found = builder.load(builder.gep(peaks, [loop.index]))
            shifted, units = _round_span(builder, own, values, found, record)
            with builder.if_then(builder.icmp_signed(">", passes, INT64(1)), likely=False):
                for i, value in enumerate(values):
                    whole = builder.fsub(shifted[i], FLOATS(_ROUNDER))
                    kept = builder.fmul(whole, _of_vector(builder, own, units, i))
                    index = builder.add(builder.mul(loop.index, INT64(len(values))), INT64(i))
                    builder.store(builder.fsub(value, kept), builder.gep(rest, [index]))


_round_piece = emitter(_emit_piece)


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
            for begin in range(first, last, _PIECE):
                values, count = x + row * x_step + 4 * begin, min(last - begin, _PIECE)
                records = out + row * out_step + begin // SPAN * size
                _round_piece(name, (values, count, records, step, passes))
        return 1

    return compile_routine(prepare, f"round_{name}")

"""The rows of a cache, in floats or integers: how one is stored, and how they are widened.

A table is an array of rows' numbers. Reads may pass a row's end, and what they find is never used.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from cluster.kernels.cpu.attention import pairs
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS, floats_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT64, PANEL, pointer, prefetch
from cluster.kernels.pages import LEAST_SIZE

# Pages, as passed to a kernel. The first five are addresses, and only integers have `scales`.
# As a key, a row is transposed to `lines` words. As a value, it has only its first `used` columns.
_FIELDS = "transpose score mix rows scales width lines used row_bytes is_paired"
PAGES = np.dtype([(name, np.int64) for name in _FIELDS.split()])
_LEAST_PEAK = int(np.float32(LEAST_SIZE).view(np.uint32))


def pointer_to(element: types.Integer) -> Callable[[int], types.CPointer]:
    kind = ir.IntType(element.bitwidth).as_pointer()
    return simd.operation(types.CPointer(element)(types.int64), lambda b, at: b.inttoptr(at, kind))


_words_at, _halves_at, _bytes_at = map(pointer_to, (types.uint32, types.int16, types.int8))


@helper()
def store_row(pages: np.record, row: int, source: int) -> None:
    """Rounds as `Pages.store` does."""
    values, width, at = floats_at(source), pages.width, pages.rows + row * pages.row_bytes
    if pages.scales and pages.row_bytes == 2 * width:
        scale = floats_at(pages.scales)[row] = pairs.unit_of(values, width)
        for i in range(width):
            _halves_at(at)[i] = np.rint(values[i] / scale)
    elif pages.scales:
        peak, scales = np.uint32(_LEAST_PEAK), floats_at(pages.scales)
        for i in range(width):  # As integers, it is vectorized and NaN is the greatest.
            peak = max(peak, np.uint32(_words_at(source)[i] & 0x7FFFFFFF))
        _words_at(pages.scales)[row] = peak
        scale = scales[row] = scales[row] / np.float32(127)
        for i in range(width):
            _bytes_at(at)[i] = np.rint(values[i] / scale)
    elif pages.row_bytes == 2 * width:
        for i in range(width):
            bits = _words_at(source)[i]
            nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            _halves_at(at)[i] = 0x7FC0 if np.isnan(values[i]) else nearest
    else:
        for i in range(width):
            floats_at(at)[i] = values[i]


def emit_entry(builder: IRBuilder, table: Value, index: Value) -> Value:
    return builder.load(builder.gep(pointer(builder, table, INT64), [index]))


def _emit_scale(builder: IRBuilder, scales: Value, row: Value) -> Value:
    return builder.load(builder.gep(pointer(builder, scales, ir.FloatType()), [row]))


def emit_line(
    builder: IRBuilder, itemsize: int, at: Value, scales: Value, row: Value
) -> list[Value]:
    """`PANEL` of a row's values, as two float32 vectors."""
    stored = FLOATS if itemsize == 4 else ir.VectorType(ir.IntType(8 * itemsize), LANES)
    places = (pointer(builder, at, stored, itemsize * LANES * half) for half in range(2))
    line = [builder.load(place, align=itemsize) for place in places]
    if itemsize == 2:
        return [
            builder.bitcast(builder.shl(builder.zext(v, WORDS), WORDS(16)), FLOATS) for v in line
        ]
    if itemsize == 1:
        scale = simd.emit_splat(builder, _emit_scale(builder, scales, row))
        return [builder.fmul(builder.sitofp(codes, FLOATS), scale) for codes in line]
    return line


def _emit_transposed(builder: IRBuilder, rows: list[Value]) -> list[Value]:
    """Squares of four first, and then the squares themselves: those are the cheap shuffles."""

    def shuffled(a: Value, b: Value, lanes: list[int]) -> Value:
        return builder.shuffle_vector(a, b, ir.Constant(WORDS, lanes))

    zips = [[i // 4 * 4 + h + i % 4 // 2 + i % 2 * LANES for i in range(LANES)] for h in (0, 2)]
    unzips = [[i // 4 * 8 + h + i % 4 for i in range(LANES)] for h in (0, 4)]
    fours = [rows[first : first + 4] for first in range(0, LANES, 4)]
    for _ in range(2):
        fours = [[shuffled(v[i], v[i + 2], z) for i in range(2) for z in zips] for v in fours]
    across = [list(vectors) for vectors in zip(*fours, strict=True)]
    for _ in range(len(fours).bit_length() - 1):
        evens = range(0, len(fours), 2)
        across = [[shuffled(v[i], v[i + 1], z) for z in unzips for i in evens] for v in across]
    return [across[column % 4][column // 4] for column in range(LANES)]


def _emit_unpacked(builder: IRBuilder, itemsize: int, words: Value, scales: Value) -> list[Value]:
    """The first value of each word as a float, then the second, and so on."""
    if itemsize == 1:
        codes = (builder.ashr(builder.shl(words, WORDS(s)), WORDS(24)) for s in (24, 16, 8, 0))
        return [builder.fmul(builder.sitofp(one, FLOATS), scales) for one in codes]
    halves = builder.shl(words, WORDS(16)), builder.and_(words, WORDS(-(1 << 16)))
    return [builder.bitcast(one, FLOATS) for one in (halves if itemsize == 2 else [words])]


def _emit_transpose(
    kind: int, builder: IRBuilder, _: Value, pages: Value, table: Value, to: Value
) -> None:
    is_paired, itemsize = divmod(kind, pairs.PAIRED)
    word = 2 * itemsize if is_paired else 4  # The stored bytes that are moved as one.
    line = word if is_paired else itemsize  # And those that make one line.
    start, all_scales, row_bytes, ahead = cgutils.unpack_tuple(builder, pages)
    numbers = [emit_entry(builder, table, INT64(i)) for i in range(LANES)]
    rows, scales = [builder.add(start, builder.mul(n, row_bytes)) for n in numbers], FLOATS(0.0)
    for lane, number in enumerate(numbers if itemsize == 1 or is_paired else ()):
        scale = _emit_scale(builder, all_scales, number)
        scales = builder.insert_element(scales, scale, INT64(lane))
    with cgutils.for_range_slice(builder, INT64(0), row_bytes, INT64(word * LANES)) as (offset, _i):
        upcoming = builder.add(ahead, builder.mul(offset, INT64(LANES)))
        for lead in range(0, word * LANES * LANES, CACHE_LINE):
            prefetch(builder, upcoming, lead)
        words = [pairs.emit_load(builder, word // 2, builder.add(row, offset)) for row in rows]
        columns, size = _emit_transposed(builder, words), 4 if is_paired else itemsize
        lines = (v for column in columns for v in _emit_unpacked(builder, size, column, scales))
        target = builder.add(to, builder.mul(offset, INT64(4 * PANEL // line)))
        for index, vector in enumerate(lines):
            builder.store(vector, pointer(builder, target, FLOATS, 4 * PANEL * index), align=4)
    if is_paired:
        count = builder.udiv(builder.add(row_bytes, INT64(word - 1)), INT64(word))
        target = builder.add(to, builder.mul(count, INT64(4 * PANEL)))
        builder.store(scales, pointer(builder, target, FLOATS), align=4)


@intrinsic(prefer_literal=True)
def transpose(
    context: Context, kind: types.Literal, pages: types.Type, table: types.Type, to: types.Type
) -> simd.Typed:
    """Write `LANES` rows as half of each line of a panel. Paired rows' scales follow as one more.

    `pages` is the rows' address, their scales', a row's bytes and where to prefetch.
    """
    signature = types.void(kind, types.UniTuple(types.int64, 4), types.int64, types.int64)
    return simd.emitted(signature, partial(_emit_transpose, kind.literal_value))


@helper()
def panel_floats(width: int) -> int:
    """The size of a panel of transposed rows. A vector of int8 words fills `4 * LANES` lines."""
    return PANEL * (width + -width % (4 * LANES) + 1)

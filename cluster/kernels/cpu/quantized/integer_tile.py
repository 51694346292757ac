"""The inner loop over weights with integer codes, for processors with AVX-512 VNNI.

Each run of an input row is scaled to 23-bit integers, each split into three signed bytes (digits).
That is as accurate as float32 arithmetic, and no weight has to be converted to float.
"""

from itertools import product

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils
from numba.types import CPointer

from cluster.codecs.base import WORD
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import INT64, Tile
from cluster.kernels.cpu.quantized.byte_products import BYTES, INT8_OFFSET, add_products
from cluster.kernels.cpu.quantized.forms import FORMS
from cluster.kernels.cpu.quantized.runs import TOTAL, UNIT, Runs
from cluster.quantization import Scheme

MAX_PANELS = (1, 2, 2, 1, 1)  # Indexed by row count. Each row and panel pair takes six registers.

_DIGITS = 3
_LARGEST = 2**22 - 1
# Adding it to a float rounds to an integer, left in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def supports(scheme: Scheme, depth: int) -> bool:
    own, fits = scheme.codec.integers, not (scheme.group % LANES or depth % LANES)
    is_whole = own is not None and (own.unit == 1 or scheme.codec.step > WORD)
    return fits and is_whole and "+avx512vnni" in simd.FEATURES


def _emit_digits(builder: IRBuilder, shifted: Value) -> Value:
    """Regroup every four numbers into three words: their low, middle and high digits."""
    middle = 0x808080  # After adding this, each unsigned byte is its signed digit plus 128.
    words = builder.add(builder.bitcast(shifted, WORDS), WORDS(middle - _ROUNDER_BITS))
    digits = builder.bitcast(builder.xor(words, WORDS(middle)), BYTES)
    order = [i // 16 * 16 + i % 4 * 4 + i // 4 % 4 for i in range(BYTES.count)]
    mask = ir.Constant(ir.VectorType(tile.INT32, len(order)), order)
    return builder.bitcast(builder.shuffle_vector(digits, digits, mask), FLOATS)


_as_digits = simd.operation(simd.VectorType()(simd.VectorType()), _emit_digits)


@helper()
def split_run(values: CPointer, first: int, last: int, digits: CPointer, stats: CPointer) -> None:
    zero, rounder = simd.splat(0), simd.splat(_ROUNDER)
    peaks = simd.splat(1e-30)
    for i in range(first, last, LANES):
        peaks = simd.maximum(simd.maximum(peaks, simd.load(values, i)), zero - simd.load(values, i))
    peak, total = simd.lane_maximum(peaks), zero
    factor = simd.splat(np.float32(_LARGEST) / peak)
    for i in range(first, last, LANES):
        shifted = simd.load(values, i) * factor + rounder
        total = total + (shifted - rounder)
        simd.store(digits, i, _as_digits(shifted))
    units = simd.lane_sum(total)  # NaN if any value is not finite, which digits cannot encode.
    stats[UNIT] = units if np.isnan(units) else peak / np.float32(_LARGEST)
    stats[TOTAL] = units * stats[UNIT]


def _emit(name: str, at: Tile, *extra: Value) -> None:
    """The tile's `x` points at the digits from `split_run`, not at floats."""
    builder, runs = at.builder, Runs(FORMS[name], at, False, *extra)
    sums = {cell: [cgutils.alloca_once(builder, WORDS) for _ in range(_DIGITS)] for cell in at.sums}

    def add_lines(index: Value) -> None:
        for line in range(0, WORD, runs.in_a_cache_line):
            runs.prefetch_ahead(builder.add(index, INT64(line)))
        codes = [runs.integers(index, panel) for panel in range(at.panels)]
        for row, digit in product(range(at.rows), range(_DIGITS)):
            place = at.stepped(at.stepped(at.at.x, at.at.x_step, row), INT64(4), index)
            word = builder.load(tile.pointer(builder, place, tile.INT32, 4 * digit))
            digits = simd.emit_splat(builder, word)
            for panel, half in product(range(at.panels), range(2)):
                total = sums[row, panel, half][digit]
                dot = add_products(builder, builder.load(total), codes[panel][half], digits)
                builder.store(dot, total)

    with runs.runs() as (first, last):
        for total in (total for totals in sums.values() for total in totals):
            builder.store(WORDS(0), total)
        with cgutils.for_range_slice(builder, first, last, INT64(WORD)) as (index, _):
            add_lines(index)
        for cell, totals in sums.items():
            low, middle, high = map(builder.load, totals)
            # With the largest codes and digits over a full run, this just fits in 32 bits.
            low = builder.add(low, builder.shl(middle, WORDS(8)))
            high, low = (builder.sitofp(part, FLOATS) for part in (high, low))
            whole = simd.emit_multiply_add(builder, high, FLOATS(2.0**16), low)
            builder.store(builder.fmul(whole, runs.stat(cell[0], UNIT)), at.sums[cell])
        assert runs.form.codec.integers
        if zero := INT8_OFFSET if runs.form.is_signed else runs.form.codec.integers.zero:
            runs.subtract_zeros([[FLOATS(float(zero))] * 2] * at.panels)


integer_tile = tile.tiles(_emit, tile.shapes_within(MAX_PANELS))

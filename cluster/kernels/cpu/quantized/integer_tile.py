"""The inner loop over int8 and int4 weights, for processors with AVX-512 VNNI.

Each run of an input row is scaled to 23-bit integers, each split into three signed bytes (digits).
That is as accurate as float32 arithmetic, and no weight has to be converted to float. A panel
interleaves every four lines, so that a 32-bit word holds four codes of one column.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT64, PANEL, Tile
from cluster.kernels.cpu.quantized.factors import FORMS, TOTAL, UNIT, Factors
from cluster.kernels.cpu.quantized.quantized_tile import code_line_bytes
from cluster.quantization import Scheme

INTERLEAVED = 4
MAX_PANELS = (1, 2, 2, 1, 1)  # Indexed by row count. Each row and panel pair takes six registers.

_DIGITS = 3
_LARGEST = 2**22 - 1
# Adding it to a float rounds to an integer, left in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)


def supports(scheme: Scheme, depth: int) -> bool:
    is_whole = scheme.kind in ("int8", "int4") and not (scheme.group % LANES or depth % LANES)
    return is_whole and "+avx512vnni" in simd.FEATURES


@intrinsic
def _as_digits(context: Any, shifted: Any) -> Any:
    """Regroup every four numbers into three words: their low, middle and high digits."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        middle = 0x808080  # After adding this, each unsigned byte is its signed digit plus 128.
        words = builder.add(
            builder.bitcast(args[0], WORDS), simd.constant(WORDS, middle - _ROUNDER_BITS)
        )
        digits = builder.bitcast(builder.xor(words, simd.constant(WORDS, middle)), _BYTES)
        order = [i // 16 * 16 + i % 4 * 4 + i // 4 % 4 for i in range(_BYTES.count)]
        mask = ir.Constant(ir.VectorType(tile.INT32, len(order)), order)
        return builder.bitcast(builder.shuffle_vector(digits, digits, mask), FLOATS)

    return shifted(shifted), generate


@helper()
def split_run(values: Any, first: int, last: int, digits: Any, stats: Any) -> None:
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


def _load_codes(builder: Any, kind: str, address: Any) -> list[Any]:
    """Load both halves of four lines as unsigned bytes, which adds 128 to an int8 code."""
    words = builder.load(tile.pointer(builder, address, WORDS), align=4)
    if kind == "int8":
        second = builder.load(tile.pointer(builder, address, WORDS, 4 * LANES), align=4)
        return [builder.xor(half, simd.constant(WORDS, -0x7F7F7F80)) for half in (words, second)]
    high = builder.lshr(words, simd.constant(WORDS, 4))
    return [builder.and_(half, simd.constant(WORDS, 0x0F0F0F0F)) for half in (words, high)]


def _emit(number: int, at: Tile, *extra: Any) -> None:
    """The tile's `x` points at the digits from `split_run`, not at floats."""
    kind, builder, factors = FORMS[number].kind, at.builder, Factors(FORMS[number], at, *extra)
    line_bytes = code_line_bytes(kind)
    sums = {cell: [cgutils.alloca_once(builder, WORDS) for _ in range(_DIGITS)] for cell in at.sums}

    def add_lines(index: Any) -> None:
        for line in range(0, INTERLEAVED, CACHE_LINE // line_bytes):
            factors.prefetch_ahead(8 * line_bytes // PANEL, builder.add(index, INT64(line)))
        start = at.stepped(at.at.lines, at.at.line_step, index)
        codes = [
            _load_codes(builder, kind, at.stepped(start, at.panel_step, panel))
            for panel in range(at.panels)
        ]
        for row, digit in product(range(at.rows), range(_DIGITS)):
            place = at.stepped(at.stepped(at.at.x, at.at.x_step, row), INT64(4), index)
            word = builder.load(tile.pointer(builder, place, tile.INT32, 4 * digit))
            digits = simd.emit_splat(builder, word)
            for panel, half in product(range(at.panels), range(2)):
                total = sums[row, panel, half][digit]
                terms = builder.load(total), codes[panel][half], digits
                dot = simd.emit_call(
                    builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, *terms
                )
                builder.store(dot, total)

    with factors.runs() as (first, last):
        for total in (total for totals in sums.values() for total in totals):
            builder.store(simd.constant(WORDS, 0), total)
        with cgutils.for_range_slice(builder, first, last, INT64(INTERLEAVED)) as (index, _):
            add_lines(index)
        for cell, totals in sums.items():
            low, middle, high = map(builder.load, totals)
            # With the largest codes and digits over a full run, this just fits in 32 bits.
            low = builder.add(low, builder.shl(middle, simd.constant(WORDS, 8)))
            high, low = (builder.sitofp(part, FLOATS) for part in (high, low))
            whole = simd.emit_multiply_add(builder, high, simd.constant(FLOATS, 2.0**16), low)
            builder.store(builder.fmul(whole, factors.stat(cell[0], UNIT)), at.sums[cell])
        if kind == "int8":
            factors.subtract_zeros([[simd.constant(FLOATS, 128.0)] * 2] * at.panels)
        else:
            factors.subtract_stored_zeros()
        factors.add_scaled()


integer_tile = tile.tiles(_emit, tile.shapes_within(MAX_PANELS))

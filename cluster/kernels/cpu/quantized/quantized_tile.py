"""The inner loop over quantized weights, which are converted to float only in registers.

A line of a panel has a byte for each column or, in 4 bits, column `j` in the low nibble of byte `j`
and column `j + LANES` in the high nibble. Codes are multiplied unscaled, and each group's sum is
then scaled.
"""

from functools import partial
from typing import Any

import torch
from llvmlite import ir

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT64, PANEL, Tile
from cluster.kernels.cpu.quantized.factors import FORMS, Factors
from cluster.quantization import Kind, Scheme

# Indexed by row count.
MAX_PANELS = (1, 4, 2, 2, 1, 1, 1, 1, 1) if LANES == 16 else (1, 4, 2, 1, 1, 1, 1)

_BYTES, _SHORTS = (ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16))
_FLOAT_BITS = {"e4m3": (4, 3), "e5m2": (5, 2), "e2m1": (2, 1)}  # Exponent bits and mantissa bits.
# FP8 and FP4 codes are bit-shifted into this wider float format. The result is off by a power of
# two, because the exponent biases differ.
_WIDE_BITS, _WIDE_EXPONENT = (16, 5) if simd.WIDENS_FLOAT16 else (32, 8)


def max_rows(kind: Kind) -> int:
    """All kinds but int8 keep a mask in a register, which costs a row if there are only 16."""
    return len(MAX_PANELS) - 1 - (LANES == 8 and kind != "int8")


def code_line_bytes(kind: Kind) -> int:
    return PANEL * Scheme(kind, 1, torch.float32).bits // 8


def _load_codes(builder: Any, kind: Kind, low_bits: Any, address: Any) -> list[Any]:
    starts = range(0, code_line_bytes(kind), LANES)
    halves = [builder.load(tile.pointer(builder, address, _BYTES, at), align=1) for at in starts]
    if kind == "int8":
        return [builder.sitofp(builder.sext(half, WORDS), FLOATS) for half in halves]
    # The second vector is the whole byte. `_emit` subtracts the low nibble's sum later.
    if kind == "int4":
        both = builder.zext(halves[0], WORDS)
        return [builder.sitofp(v, FLOATS) for v in (builder.and_(both, low_bits), both)]
    exponent, fraction = _FLOAT_BITS[kind]
    whole = _SHORTS if _WIDE_BITS == 16 else WORDS
    kept = ((1 << exponent + fraction) - 1) << _WIDE_BITS - 1 - _WIDE_EXPONENT - fraction
    widened = []
    for half, top in (
        [(halves[0], 4), (halves[0], 8)] if kind == "e2m1" else [(h, 8) for h in halves]
    ):
        bits = builder.shl(builder.zext(half, whole), simd.constant(whole, _WIDE_BITS - top))
        bits = builder.ashr(bits, simd.constant(whole, _WIDE_EXPONENT - exponent))
        bits = builder.and_(bits, simd.constant(whole, kept - (1 << _WIDE_BITS - 1)))
        if whole is WORDS:
            widened.append(builder.fmul(builder.bitcast(bits, FLOATS), _bias_correction(kind)))
        else:
            as_half = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
            widened.append(builder.fpext(as_half, FLOATS))
    return widened


def _bias_correction(kind: Kind) -> Any:
    return simd.constant(
        FLOATS, 2.0 ** (2 ** (_WIDE_EXPONENT - 1) - 2 ** (_FLOAT_BITS[kind][0] - 1))
    )


def _emit(number: int, at: Tile, *extra: Any) -> None:
    kind, builder, factors = FORMS[number].kind, at.builder, Factors(FORMS[number], at, *extra)
    # Always 15, but opaque to LLVM, which would apply a constant mask to the bytes and then have to
    # widen them twice.
    low_bits = builder.add(builder.lshr(at.at.depth, INT64(40)), INT64(15))
    low_bits = simd.emit_splat(builder, builder.trunc(low_bits, tile.INT32))
    load, line = partial(_load_codes, builder, kind, low_bits), code_line_bytes(kind)
    prefetch_ahead = partial(factors.prefetch_ahead, 8 * line // PANEL)

    with factors.runs() as (first, last):
        at.sum_lines(first, last, load, prefetch_ahead, CACHE_LINE // line)
        for (row, panel, half), total in at.sums.items():
            if kind == "int4" and half:
                high = builder.fsub(builder.load(total), builder.load(at.sums[row, panel, 0]))
                builder.store(builder.fmul(high, simd.constant(FLOATS, 1 / 16)), total)
            elif kind in _FLOAT_BITS and simd.WIDENS_FLOAT16:
                builder.store(builder.fmul(builder.load(total), _bias_correction(kind)), total)
        if kind == "int4":
            factors.subtract_stored_zeros()
        factors.add_scaled()


quantized_tile = tile.tiles(_emit, tile.shapes_within(MAX_PANELS))

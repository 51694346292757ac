"""The inner loop over quantized weights, which are widened in registers and never in memory.

A line of a panel has a byte for each column or, in 4 bits, column `j` in the low half of byte
`j` and column `j + LANES` in the high half. Codes are multiplied as they are, and each group's
sum is then scaled.
"""

from functools import partial
from typing import Any, get_args

import torch
from llvmlite import ir
from numba.core import cgutils

from cluster.coding import Kind, Scheme
from cluster.kernels.cpu import simd, tile
from cluster.kernels.cpu.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.tile import INT64, PANEL, RUN, Tile

KINDS: tuple[Kind, ...] = get_args(Kind)
ZERO_KIND = tile.FLOAT16 if simd.WIDENS_FLOAT16 else tile.FLOAT32
MOST_PANELS = (1, 4, 2, 2, 1, 1, 1, 1, 1) if LANES == 16 else (1, 4, 2, 1, 1, 1, 1)  # By rows.

_BYTES, _SHORTS = (ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16))
_PREFETCH_BYTES, _CACHE_LINE = 512, 64
_FLOAT_BITS = {"e4m3": (4, 3), "e5m2": (5, 2), "e2m1": (2, 1)}  # Of the exponent and the fraction.
# A small float becomes one of these by moving its bits, and is then off by a power of two.
_WIDE_BITS, _WIDE_EXPONENT = (16, 5) if simd.WIDENS_FLOAT16 else (32, 8)


def code_line_bytes(kind: Kind) -> int:
    return PANEL * Scheme(kind, 1, torch.float32).bits // 8


def _load_codes(builder: Any, kind: Kind, low_bits: Any, address: Any) -> list[Any]:
    starts = range(0, code_line_bytes(kind), LANES)
    halves = [builder.load(tile.pointer(builder, address, _BYTES, at), align=1) for at in starts]
    if kind == "int8":
        return [builder.sitofp(builder.sext(half, WORDS), FLOATS) for half in halves]
    if kind == "int4":  # The second is the whole byte. Its low half is taken out of the sum.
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
            widened.append(builder.fmul(builder.bitcast(bits, FLOATS), _excess(kind)))
        else:
            as_half = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
            widened.append(builder.fpext(as_half, FLOATS))
    return widened


def _excess(kind: Kind) -> Any:
    return simd.constant(
        FLOATS, 2.0 ** (2 ** (_WIDE_EXPONENT - 1) - 2 ** (_FLOAT_BITS[kind][0] - 1))
    )


def _emit(number: int, at: Tile, *own: Any) -> None:
    """`totals` has each row's sum over each run of lines, if there are `zeros`."""
    kind = KINDS[number]
    group, scales, scale_kind, zeros, totals, totals_step = own
    builder, depth, line = at.builder, at.at.depth, code_line_bytes(kind)
    groups = builder.sdiv(builder.add(depth, builder.sub(group, INT64(1))), group)
    # Always 15. LLVM would apply a constant to the bytes, which then need widening twice.
    low_bits = builder.trunc(builder.add(builder.lshr(depth, INT64(40)), INT64(15)), tile.INT32)
    low_bits = simd.emit_splat(builder, low_bits)
    next_total = cgutils.alloca_once(builder, INT64)
    builder.store(totals, next_total)

    def look_ahead(index: Any) -> None:
        for panel in range(at.panels):
            start = at.stepped(at.stepped(at.at.lines, INT64(line), index), at.panel_step, panel)
            tile.prefetch(builder, start, _PREFETCH_BYTES, level=1)

    def factors(base: Any, float_kind: int, index: Any, panel: int) -> list[Any]:
        place = at.stepped(index, builder.mul(groups, at.at.spread), panel)
        address = at.stepped(base, INT64(tile.line_bytes(float_kind)), place)
        tile.prefetch(builder, address, 4 * _CACHE_LINE)
        return tile.load_line(builder, float_kind, address)

    def change(cell: tuple[int, int, int], how: Any, *terms: Any) -> None:
        builder.store(how(*terms, builder.load(at.sums[cell])), at.sums[cell])

    multiply_add = partial(simd.emit_multiply_add, builder)

    def settle(index: Any) -> None:
        for row, panel, half in at.sums:
            if kind == "int4" and half:
                low = builder.load(at.sums[row, panel, 0])
                change((row, panel, 1), lambda low, both: builder.fsub(both, low), low)
                change((row, panel, 1), builder.fmul, simd.constant(FLOATS, 1 / 16))
            elif kind in _FLOAT_BITS and simd.WIDENS_FLOAT16:
                change((row, panel, half), builder.fmul, _excess(kind))
        if kind == "int4":
            with builder.if_then(builder.icmp_signed("!=", zeros, INT64(0))):
                shifts = [factors(zeros, ZERO_KIND, index, p) for p in range(at.panels)]
                first = builder.load(next_total)
                builder.store(builder.add(first, INT64(4)), next_total)
                for row, panel, half in at.sums:
                    place = tile.pointer(
                        builder, at.stepped(first, totals_step, row), ir.FloatType()
                    )
                    total = builder.fneg(simd.emit_splat(builder, builder.load(place)))
                    change((row, panel, half), multiply_add, total, shifts[panel][half])
        held = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(at.panels)]
        for float_kind in (tile.BFLOAT16, tile.FLOAT16, tile.FLOAT32):
            with builder.if_then(builder.icmp_signed("==", scale_kind, INT64(float_kind))):
                for panel, cells in enumerate(held):
                    for value, cell in zip(
                        factors(scales, float_kind, index, panel), cells, strict=True
                    ):
                        builder.store(value, cell)
        for (row, panel, half), total in at.sums.items():
            target = at.target(row, panel, half)
            terms = (
                builder.load(total),
                builder.load(held[panel][half]),
                builder.load(target, align=4),
            )
            builder.store(multiply_add(*terms), target, align=4)

    for cell in at.sums:
        builder.store(simd.constant(FLOATS, 0.0), at.target(*cell), align=4)
    with cgutils.for_range(builder, groups) as loop:
        begin = builder.mul(loop.index, group)
        end = at.least(builder.add(begin, group), depth)
        with cgutils.for_range_slice(builder, begin, end, INT64(RUN)) as (first, _):
            last = at.least(builder.add(first, INT64(RUN)), end)
            at.sum_lines(
                first,
                last,
                partial(_load_codes, builder, kind, low_bits),
                look_ahead,
                _CACHE_LINE // line,
            )
            settle(loop.index)


coded_tile = tile.tiles(_emit, tile.shapes_within(MOST_PANELS))

"""Products of weights whose codec has integers with inputs that are rounded to 8 bits.

Each `BLOCK` values of a row have a scale of their own, so no row affects another.
"""

from functools import cache
from itertools import product

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64, PANEL, Tile
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.byte_products import INT8_OFFSET
from cluster.kernels.cpu.quantized.forms import FORMS, INTERLEAVED, ZERO_KIND, Codes, Form
from cluster.quantization import Scheme

BLOCK = 32
EXACT_PASSES = 3  # Rounding what the last pass left, this many are as exact as float32.
# A rounded block has its bytes, then its scale, minus its sum, and that times `INT8_OFFSET`.
_UNIT, _SUM, _OFFSET, _BLOCK_BYTES = BLOCK, BLOCK + 4, BLOCK + 8, BLOCK + 12
# Indexed by row count. A tall tile reads the codes less often, though its sums leave the registers.
_MAX_PANELS = (1, 4, 2, 2, *[1] * 9) if LANES == 16 else (1, 2, 1, 1, 1)
_TILE_ROWS = len(_MAX_PANELS) - 1
_PITCH = _TILE_ROWS * _BLOCK_BYTES  # A tile's rows are interleaved, so one register addresses all.
_ROW_BLOCK, _PREFETCH_BYTES = 96, 1024
_ROUNDER = 1.5 * 2**23  # Adding it to a float rounds to an integer, left in the low bits.


def supports(scheme: Scheme, depth: int) -> bool:
    fits = not depth % BLOCK and (scheme.group >= depth or not scheme.group % BLOCK)
    return fits and scheme.codec.integers is not None


def _emit_store_bytes(builder: IRBuilder, address: Value, shifted: Value) -> None:
    low = builder.trunc(builder.bitcast(shifted, WORDS), ir.VectorType(ir.IntType(8), LANES))
    builder.store(low, tile.pointer(builder, address, low.type), align=1)


def _emit_store_word(builder: IRBuilder, address: Value, value: Value) -> None:
    builder.store(builder.fptosi(value, INT32), tile.pointer(builder, address, INT32))


_store_bytes = simd.operation(types.void(types.int64, simd.VectorType()), _emit_store_bytes)
_store_word = simd.operation(types.void(types.int64, types.float32), _emit_store_word)


@helper()
def _round_row(x: int, depth: int, target: int, rest: int) -> None:
    """If `rest` is an address, what rounding leaves out goes there."""
    values, zero, rounder = simd.floats_at(x), simd.splat(0), simd.splat(_ROUNDER)
    for first in range(0, depth, BLOCK):
        peaks, total = simd.splat(1e-30), zero
        for i in range(first, first + BLOCK, LANES):
            value = simd.load(values, i)
            peaks = simd.maximum(simd.maximum(peaks, value), zero - value)
        peak = simd.lane_maximum(peaks)
        unit, factor = peak / np.float32(127), simd.splat(np.float32(127) / peak)
        for i in range(first, first + BLOCK, LANES):
            shifted = simd.load(values, i) * factor + rounder
            total = total + (shifted - rounder)
            _store_bytes(target + i - first, shifted)
            if rest:
                left = simd.load(values, i) - (shifted - rounder) * simd.splat(unit)
                simd.store(simd.floats_at(rest), i, left)
        units = simd.lane_sum(total)  # NaN if any value is not finite, which bytes cannot encode.
        is_nan = np.isnan(units)
        simd.floats_at(target + _UNIT)[0] = units if is_nan else unit
        simd.floats_at(target + _SUM)[0] = -units
        _store_word(target + _OFFSET, np.float32(0) if is_nan else -np.float32(INT8_OFFSET) * units)
        target += _PITCH


def _emit(name: str, at: Tile, resume: Value, ahead: Value, step: Value, *grouping: Value) -> None:
    """The tile's `x` points at rounded rows. Line `i` prefetches `ahead + i * step`."""
    form, builder = FORMS[name], at.builder
    assert form.codec.integers and form.scale_kind is not None
    (largest, zero, unit), scale_kind = form.codec.integers, form.scale_kind
    codes, (scales, zeros) = Codes(form, at, grouping[0]), grouping[1:]
    (size, lines), panels = form.line_bytes, range(at.panels)
    counts = {cell: cgutils.alloca_once(builder, WORDS) for cell in at.sums}
    shorts = {cell: cgutils.alloca_once(builder, byte_products.SHORTS) for cell in at.sums}
    short_lines = INTERLEAVED * byte_products.short_steps(largest) if largest else 0

    def splat(
        row: int, block: Value, offset: int, element: ir.Type, more: Value | int = 0
    ) -> Value:
        start = at.stepped(at.stepped(at.at.x, INT64(_PITCH), block), INT64(1), more)
        offset += _BLOCK_BYTES * row
        return simd.emit_splat(builder, builder.load(tile.pointer(builder, start, element, offset)))

    def codes_at(line: Value, panel: int) -> list[byte_products.Operand]:
        upcoming = at.stepped(at.stepped(ahead, step, codes.steps(line)), at.panel_step, panel)
        for offset in range(0, INTERLEAVED * size // lines, CACHE_LINE):
            tile.prefetch(builder, upcoming, offset, 1 if at.rows <= tile.IDLE_ROWS else 2)
        return codes.integers(line, panel)

    def add_lines(
        first: Value, block: Value, span: tuple[int, int], totals: dict, add: simd.Emit
    ) -> None:
        with cgutils.for_range_slice(builder, *map(INT64, (*span, INTERLEAVED))) as (offset, _):
            for panel in panels:
                halves = codes_at(builder.add(first, offset), panel)
                for row in range(at.rows):
                    inputs = splat(row, block, 0, INT32, offset)
                    for half, own in enumerate(halves):
                        total = totals[row, panel, half]
                        builder.store(add(builder, builder.load(total), own, inputs), total)

    def add_as_shorts(first: Value, block: Value) -> None:
        for begin in range(0, BLOCK, short_lines):
            for short in shorts.values():
                builder.store(ir.Constant(byte_products.SHORTS, None), short)
            span = begin, min(begin + short_lines, BLOCK)
            add_lines(first, block, span, shorts, byte_products.add_pairs)
            for cell, count in counts.items():
                more = byte_products.widened(builder, builder.load(shorts[cell]))
                builder.store(builder.add(builder.load(count), more), count)

    def add_block(first: Value) -> None:
        block = builder.udiv(first, INT64(BLOCK))
        for (row, *_), count in counts.items():
            has_offset = INT8_OFFSET and codes.is_signed
            start = splat(row, block, _OFFSET, INT32) if has_offset else WORDS(0)
            builder.store(start, count)
        if short_lines:
            add_as_shorts(first, block)
        else:
            add_lines(first, block, (0, BLOCK), counts, byte_products.add_products)
        for panel in panels:
            own_scales = codes.factors(scales, scale_kind, panel)
            own_mins = codes.factors(zeros, scale_kind, panel) if form.has_mins else []
            own_zeros = codes.factors(zeros, ZERO_KIND, panel) if form.has_zeros else []
            own_scales = [builder.fmul(scale, FLOATS(unit)) for scale in own_scales]
            for row, half in product(range(at.rows), range(2)):
                term = builder.sitofp(builder.load(counts[row, panel, half]), FLOATS)
                minus_sum = splat(row, block, _SUM, ir.FloatType())
                if zero:
                    term = simd.emit_multiply_add(builder, FLOATS(float(zero)), minus_sum, term)
                if own_zeros:
                    minus_units = builder.fmul(minus_sum, FLOATS(1 / unit))
                    term = simd.emit_multiply_add(builder, own_zeros[half], minus_units, term)
                scale = splat(row, block, _UNIT, ir.FloatType())
                if own_mins:
                    term = builder.fmul(term, own_scales[half])
                    term = simd.emit_multiply_add(builder, own_mins[half], minus_sum, term)
                else:
                    scale = builder.fmul(own_scales[half], scale)
                total = at.sums[row, panel, half]
                builder.store(
                    simd.emit_multiply_add(builder, term, scale, builder.load(total)), total
                )

    at.clear()
    with builder.if_then(builder.icmp_signed("!=", resume, INT64(0))):
        for cell, total in at.sums.items():
            builder.store(builder.load(at.target(*cell), align=4), total)
    with codes.spans(BLOCK) as (first, _):
        add_block(first)
    at.store()


_rounded_tile = tile.tiles(_emit, tile.shapes_within(_MAX_PANELS))


@cache
def routine(form: Form) -> CFunc:
    name, (line, per), (scale_line, zero_line) = form.register(), form.line_bytes, form.factor_bytes

    def fill(
        matrix: np.record, rows: int, first: int, last: int, x: int, x_step: int, out: int,
        out_step: int,
    ) -> int:  # fmt: skip
        depth, groups = matrix.depth, -(-matrix.depth // matrix.group)
        passes, blocks = simd.integers_at(matrix.passes)[0], -(-rows // _ROW_BLOCK)
        most, steps = -(-rows // blocks), depth // per
        rounded = np.empty((-(-most // _TILE_ROWS), depth // BLOCK * _PITCH), np.uint8)
        rest = np.empty((most, depth * (passes > 1)), np.float32)
        for turn in range(blocks * passes):
            block, resume = divmod(turn, passes)
            top = rows * block // blocks
            height = rows * (block + 1) // blocks - top
            tiles = -(-height // _TILE_ROWS)
            for index in range(tiles):
                begin = height * index // tiles
                for row in range(begin, height * (index + 1) // tiles):
                    left = simd.row_at(rest, row)[0] * (passes > 1)
                    target = simd.row_at(rounded, index)[0] + (row - begin) * _BLOCK_BYTES
                    _round_row(left if resume else x + (top + row) * x_step, depth, target, left)
            spread = -(-(last - first) // _MAX_PANELS[min(height, _TILE_ROWS)])
            step = -(-line // tiles)  # Each tile prefetches a share of the next panel.
            for panel in range(first, first + spread):
                lines, panels = matrix.weights + panel * line * steps, -(-(last - panel) // spread)
                scales = matrix.scales + panel * groups * scale_line
                zeros = matrix.zeros + panel * groups * zero_line
                for index in range(tiles):
                    begin, end = height * index // tiles, height * (index + 1) // tiles
                    operands = (
                        simd.row_at(rounded, index)[0], 0, lines, line, depth, spread,
                        out + (top + begin) * out_step + 4 * PANEL * panel, out_step,
                    )  # fmt: skip
                    lead = (line + index * step) * steps if tiles > 1 else _PREFETCH_BYTES
                    extra = resume, lines + lead, step, matrix.group, scales, zeros
                    _rounded_tile(name, end - begin, panels, operands, extra)
        return 1

    return compile_routine(fill, f"rounded_{name}")

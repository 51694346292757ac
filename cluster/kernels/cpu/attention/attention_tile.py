"""Attention's inner loops: a tile of queries by a panel of keys, and its weights by the values."""

from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention import pairs, rows
from cluster.kernels.cpu.attention.pairs import PAIRED
from cluster.kernels.cpu.attention.rows import PAGES
from cluster.kernels.cpu.attention.softmax import STATE
from cluster.kernels.cpu.base import simd, team, tile
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import FLOATS, LANES, floats_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, FLOAT32, INT64, PANEL, Tile
from cluster.kernels.pages import LEAST_SIZE, SHORT_PEAK

ROWS = 12 if LANES == 16 else 6  # Two accumulators for each, and the operands, fill the registers.
MOST_KEYS = 256  # In a segment.
# This far after the entry of a panel's first row, a table has the row from which to prefetch.
UPCOMING = MOST_KEYS + 1
SCALES = 2 * MOST_KEYS  # And this far after it, paired values' scales, as floats.
TABLE_BYTES = 8 * (SCALES + MOST_KEYS)
# Of the scores, in bytes. A power of two would map all rows to one cache set.
PITCH = 4 * MOST_KEYS + CACHE_LINE
_SHAPES = [(height, 1) for height in range(1, ROWS + 1)]


class _QueryTile(Tile):
    """Its queries are stored as `[head size, ROWS]`, so that one register addresses them all."""

    def value_at(self, row: int, half: int, first: Value, offset: Value) -> Value:
        line = self.stepped(self.at.x, INT64(4 * ROWS), self.builder.add(first, offset))
        return tile.pointer(self.builder, line, ir.FloatType(), 4 * row)


class _PairedQueryTile(_QueryTile, pairs.PairTile):
    pass


def _prefetch(at: Tile, line_bytes: int, ahead: Value, step: Value, line: Value) -> None:
    """Several tiles share the prefetching of a panel, and a tall one is seldom alone."""
    for offset in range(0, line_bytes // (1 + (at.rows == ROWS)), CACHE_LINE):
        tile.prefetch(at.builder, at.stepped(ahead, step, line), offset)


def _unit(builder: IRBuilder, address: Value, offset: int) -> Value:
    unit = builder.load(tile.pointer(builder, address, ir.FloatType(), offset))
    return simd.emit_splat(builder, unit)


def _emit_scores(kind: int, at: Tile, ahead: Value, step: Value) -> None:
    (is_paired, itemsize), builder = divmod(kind, PAIRED), at.builder
    at = (_PairedQueryTile if is_paired else _QueryTile)(builder, at.rows, 1, at.at)
    prefetch = partial(_prefetch, at, itemsize * PANEL << is_paired, ahead, step)
    at.clear()
    at.add_lines(INT64(0), at.at.depth, at.floats(FLOAT32), prefetch)
    if isinstance(at, pairs.PairTile):
        scales = at.floats(FLOAT32)(at.at.depth, 0)
        units = at.stepped(at.at.x, INT64(4 * ROWS), at.at.depth)
        for row in range(at.rows):
            unit = _unit(builder, units, 4 * row)
            for half, total in enumerate(at.floats_of(row)):
                score = builder.fmul(builder.fmul(total, scales[half]), unit)
                builder.store(score, at.target(row, 0, half), align=4)
    else:
        at.store()


def _emit_mix(
    kind: int, at: Tile, table: Value, scales: Value, states: Value, lead: Value, step: Value
) -> None:
    """A line is a key, or a pair of them. The partner of an odd last key has no weight."""
    (is_paired, itemsize), builder, keys = divmod(kind, PAIRED), at.builder, at.at.depth
    at, per = pairs.PairTile(builder, at.rows, 1, at.at) if is_paired else at, 1 + is_paired
    depth = builder.udiv(builder.add(keys, INT64(is_paired)), INT64(per))
    step = builder.mul(step, INT64(per))

    def load(line: Value, _: int) -> list[Value]:
        own = [rows.emit_entry(builder, table, at.stepped(INT64(i), line, per)) for i in range(per)]
        if not is_paired:
            return rows.emit_line(builder, itemsize, at.line_at(own[0], 0), scales, own[0])
        lines = [pairs.emit_load(builder, itemsize, at.line_at(row, 0)) for row in own]
        return pairs.emit_zipped(builder, lines)

    def sums_of(row: int) -> list[Value]:
        if not isinstance(at, pairs.PairTile):
            return [builder.load(at.sums[row, 0, half]) for half in range(2)]
        unit = _unit(builder, at.at.x, row * PITCH + 4 * MOST_KEYS)
        return [builder.fmul(one, unit) for one in pairs.emit_in_order(builder, at.floats_of(row))]

    at.clear()
    with cgutils.for_range_slice(builder, INT64(0), depth, INT64(PANEL // per)) as (first, _):
        upcoming = rows.emit_entry(builder, table, at.stepped(INT64(UPCOMING), first, per))
        ahead = at.stepped(at.stepped(lead, at.at.line_step, upcoming), step, builder.neg(first))
        last = at.minimum(builder.add(first, INT64(PANEL // per)), depth)
        at.add_lines(first, last, load, partial(_prefetch, at, itemsize * PANEL * per, ahead, step))
    for row in range(at.rows):
        state = at.stepped(states, at.at.out_step, row)
        factor = builder.load(tile.pointer(builder, state, FLOATS), align=4)
        for half, total in enumerate(sums_of(row)):
            terms = builder.load(target := at.target(row, 0, half), align=4), factor, total
            builder.store(simd.emit_multiply_add(builder, *terms), target, align=4)


def _emit_deal(builder: IRBuilder, address: Value, vector: Value) -> None:
    """Given a loop, LLVM would choose a scatter, which is several times slower."""
    for lane in range(LANES):
        target = tile.pointer(builder, address, ir.FloatType(), 4 * ROWS * lane)
        builder.store(builder.extract_element(vector, INT64(lane)), target)


_deal = simd.operation(types.void(types.int64, simd.VectorType()), _emit_deal)
_score_tile = tile.tiles(_emit_scores, _SHAPES)
_mix_tile = tile.tiles(_emit_mix, _SHAPES)


@helper()
def sums_pitch(width: int) -> int:
    return STATE + 4 * (width + -width % PANEL)


@helper()
def tile_bytes(keys: np.record) -> int:
    """Of one tile's queries. If they are paired, their units follow as one more line."""
    return 4 * ROWS * (keys.lines + LANES - keys.lines % LANES)


@helper()
def set_queries(
    queries: int, rows: int, first: int, group: int, source: int, stride: int,
    keys: np.record, scale: float,
) -> None:  # fmt: skip
    """Deal `rows` from the `first` evenly among tiles.

    `source` has `group` rows side by side for each token, and tokens `stride` bytes apart.
    """
    tiles, size = -(-rows // ROWS), keys.width
    for index in range(tiles):
        top, end = team.share(rows, index, tiles)
        for row in range(top, end):
            token, member = divmod(first + row, group)
            values = floats_at(source + token * stride + 4 * member * size)
            target = start = queries + index * tile_bytes(keys) + 4 * (row - top)
            unit = pairs.unit_of(values, size) if keys.is_paired else np.float32(1)
            factor = simd.splat(1 / unit if keys.is_paired else scale)
            for i in range(0, size, LANES << keys.is_paired):
                words = simd.load_first(values, i, size - i) * factor
                if keys.is_paired:
                    second = simd.load_first(values, i + LANES, size - i - LANES) * factor
                    words = pairs.packed(words, second)
                _deal(target, words)
                target += 4 * ROWS * LANES
            floats_at(start)[ROWS * keys.lines] = unit * scale


@helper()
def _pair_weights(weights: int, height: int, table: int, keys: int) -> None:
    """Round them in place, times their values' scales. Each row's unit follows its scores."""
    scales = floats_at(table + 8 * SCALES)
    for row in range(height):
        own, total = floats_at(weights + row * PITCH), simd.splat(0)
        for i in range(0, keys, PANEL):
            even = simd.load(own, i) * simd.load(scales, 2 * i)
            odd = simd.load(own, i + LANES) * simd.load(scales, 2 * i + LANES)
            simd.store(own, i, even)
            simd.store(own, i + LANES, odd)
            total = total + (even + odd)
        own[MOST_KEYS] = (simd.lane_sum(total) + np.float32(LEAST_SIZE)) / np.float32(SHORT_PEAK)
    for row in range(height):  # Apart, so that no row waits for its own sum.
        own = floats_at(weights + row * PITCH)
        factor = simd.splat(np.float32(1) / own[MOST_KEYS])
        for i in range(0, keys, PANEL):
            even, odd = simd.load(own, i) * factor, simd.load(own, i + LANES) * factor
            simd.store(own, i // 2, pairs.packed(even, odd))


@compiled_once
def scorer(kind: int) -> CFunc:
    def score(
        pages: np.record, queries: int, height: int, panel: int, out: int, ahead: int, step: int,
        _: int,
    ) -> int:  # fmt: skip
        """The rows of `out` are `PITCH` apart. Line `i` prefetches `ahead + i * step`."""
        operands = queries, 0, panel, 4 * PANEL, pages.lines, 1, out, PITCH
        _score_tile(kind, height, 1, operands, (ahead, step))
        return 1

    return compile_routine(score, f"score{kind}", PAGES)


@compiled_once
def transposer(kind: int) -> CFunc:
    def transpose(
        pages: np.record, table: int, panel: int, ahead: int, _a: int, _b: int, _c: int, _d: int
    ) -> int:
        """Widen a table's first `PANEL` rows as a panel's columns, and prefetch as many."""
        for half in range(0, PANEL, LANES):
            stored = pages.rows, pages.scales, pages.row_bytes, ahead + half * pages.row_bytes
            rows.transpose(kind, stored, table + 8 * half, panel + 4 * half)
        return 1

    return compile_routine(transpose, f"transpose{kind}", PAGES)


@compiled_once
def mixer(kind: int) -> CFunc:
    is_paired, itemsize = divmod(kind, PAIRED)

    def mix(
        pages: np.record, height: int, weights: int, table: int, keys: int, sums: int, ahead: int,
        step: int,
    ) -> int:  # fmt: skip
        """Scale a tile's sums by their factors, and add its weights times the table's rows.

        A row of `sums` is a state and then whole panels. Prefetching begins `ahead` bytes past
        the `UPCOMING` rows, and moves on by `step` for each key.
        """
        if is_paired:
            _pair_weights(weights, height, table, keys)
        pitch, lead = sums_pitch(pages.used), pages.rows + ahead
        for column in range(0, pages.used, PANEL):
            lines, out = pages.rows + itemsize * column, sums + STATE + 4 * column
            operands = weights, PITCH, lines, pages.row_bytes, keys, 1, out, pitch
            _mix_tile(kind, height, 1, operands, (table, pages.scales, sums, lead, step))
            lead += PANEL * step
        return 1

    return compile_routine(mix, f"mix{kind}", PAGES)

"""Attention's inner loops: a tile of queries by a panel of keys, and its weights by the values."""

from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import Value
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention import rows
from cluster.kernels.cpu.attention.rows import PAGES
from cluster.kernels.cpu.attention.softmax import STATE
from cluster.kernels.cpu.base import simd, team, tile
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import FLOATS, LANES, floats_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, FLOAT32, INT64, PANEL, Tile

ROWS = 12 if LANES == 16 else 6  # Two accumulators for each, and the operands, fill the registers.
MOST_KEYS = 256  # In a segment.
# This far after the entry of a panel's first row, a table has the row from which to prefetch.
UPCOMING = MOST_KEYS + 1
# Of the scores, in bytes. A power of two would map all rows to one cache set.
PITCH = 4 * MOST_KEYS + CACHE_LINE
_SHAPES = [(height, 1) for height in range(1, ROWS + 1)]


class _QueryTile(Tile):
    """Its queries are stored as `[head size, ROWS]`, so that one register addresses them all."""

    def value_at(self, row: int, half: int, first: Value, offset: Value) -> Value:
        line = self.stepped(self.at.x, INT64(4 * ROWS), self.builder.add(first, offset))
        return tile.pointer(self.builder, line, ir.FloatType(), 4 * row)


def _prefetch(at: Tile, itemsize: int, ahead: Value, step: Value, line: Value) -> None:
    """Several tiles share the prefetching of a panel, and a tall one is seldom alone."""
    for offset in range(0, itemsize * PANEL // (1 + (at.rows == ROWS)), CACHE_LINE):
        tile.prefetch(at.builder, at.stepped(ahead, step, line), offset)


def _emit_scores(_: int, at: Tile, ahead: Value, step: Value) -> None:
    at.clear()
    at.add_lines(INT64(0), at.at.depth, at.floats(FLOAT32), partial(_prefetch, at, 4, ahead, step))
    at.store()


def _emit_mix(
    itemsize: int, at: Tile, table: Value, scales: Value, states: Value, lead: Value, step: Value
) -> None:
    builder, depth = at.builder, at.at.depth

    def load(key: Value, _: int) -> list[Value]:
        row = rows.emit_entry(builder, table, key)
        return rows.emit_line(builder, itemsize, at.line_at(row, 0), scales, row)

    at.clear()
    with cgutils.for_range_slice(builder, INT64(0), depth, INT64(PANEL)) as (first, _):
        upcoming = rows.emit_entry(builder, table, builder.add(first, INT64(UPCOMING)))
        ahead = at.stepped(at.stepped(lead, at.at.line_step, upcoming), step, builder.neg(first))
        last = at.minimum(builder.add(first, INT64(PANEL)), depth)
        at.add_lines(first, last, load, partial(_prefetch, at, itemsize, ahead, step))
    for cell, total in at.sums.items():
        state = at.stepped(states, at.at.out_step, cell[0])
        factor = builder.load(tile.pointer(builder, state, FLOATS), align=4)
        terms = builder.load(at.target(*cell), align=4), factor, builder.load(total)
        builder.store(simd.emit_multiply_add(builder, *terms), at.target(*cell), align=4)


_score_tile = tile.tiles(_emit_scores, _SHAPES, _QueryTile)
_mix_tile = tile.tiles(_emit_mix, _SHAPES)


@helper()
def sums_pitch(width: int) -> int:
    return STATE + 4 * (width + -width % PANEL)


@helper()
def set_queries(
    queries: int, rows: int, first: int, group: int, source: int, stride: int, size: int,
    scale: float,
) -> None:  # fmt: skip
    """Deal `rows` from the `first` evenly among tiles, each of which has `size * ROWS` floats.

    `source` has `group` rows side by side for each token, and tokens `stride` bytes apart.
    """
    tiles = -(-rows // ROWS)
    for index in range(tiles):
        top, end = team.share(rows, index, tiles)
        for row in range(top, end):
            token, member = divmod(first + row, group)
            values = floats_at(source + token * stride + 4 * member * size)
            target = floats_at(queries + 4 * (index * size * ROWS + row - top))
            for i in range(size):
                target[i * ROWS] = values[i] * np.float32(scale)


@helper()
def score(
    queries: int, height: int, panel: int, size: int, out: int, ahead: int, step: int
) -> None:
    """The rows of `out` are `PITCH` apart. Line `i` prefetches `ahead + i * step`."""
    _score_tile(0, height, 1, (queries, 0, panel, 4 * PANEL, size, 1, out, PITCH), (ahead, step))


@compiled_once
def transposer(itemsize: int) -> CFunc:
    def transpose(
        pages: np.record, table: int, panel: int, ahead: int, _a: int, _b: int, _c: int, _d: int
    ) -> int:
        """Widen a table's first `PANEL` rows as a panel's columns, and prefetch as many."""
        for half in range(0, PANEL, LANES):
            stored = pages.rows, pages.scales, pages.row_bytes, ahead + half * pages.row_bytes
            rows.transpose(itemsize, stored, table + 8 * half, panel + 4 * half)
        return 1

    return compile_routine(transpose, f"transpose{itemsize}", PAGES)


@compiled_once
def mixer(itemsize: int) -> CFunc:
    def mix(
        pages: np.record, height: int, weights: int, table: int, keys: int, sums: int, ahead: int,
        step: int,
    ) -> int:  # fmt: skip
        """Scale a tile's sums by their factors, and add its weights times the table's rows.

        A row of `sums` is a state and then whole panels. Prefetching begins `ahead` bytes past
        the `UPCOMING` rows, and moves on by `step` for each key.
        """
        pitch, lead = sums_pitch(pages.used), pages.rows + ahead
        for column in range(0, pages.used, PANEL):
            lines, out = pages.rows + itemsize * column, sums + STATE + 4 * column
            operands = weights, PITCH, lines, pages.row_bytes, keys, 1, out, pitch
            _mix_tile(itemsize, height, 1, operands, (table, pages.scales, sums, lead, step))
            lead += PANEL * step
        return 1

    return compile_routine(mix, f"mix{itemsize}", PAGES)

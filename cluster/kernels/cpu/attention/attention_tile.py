"""Attention's inner loops: a tile of queries by a block's keys, and its weights by the values."""

from functools import partial

from llvmlite import ir
from llvmlite.ir import Value
from numba.core import cgutils

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES
from cluster.kernels.cpu.base.tile import CACHE_LINE, FLOAT32, INT64, PANEL, Tile
from cluster.messages import BLOCK_TOKENS

ROWS = 12 if LANES == 16 else 6  # Two accumulators for each, and the operands, fill the registers.
_SHAPES = [(rows, 1) for rows in range(1, ROWS + 1)]


class _QueryTile(Tile):
    """Its queries are stored as `[head size, ROWS]`, so that one register addresses them all."""

    def value_at(self, row: int, half: int, first: Value, offset: Value) -> Value:
        line = self.stepped(self.at.x, INT64(4 * ROWS), self.builder.add(first, offset))
        return tile.pointer(self.builder, line, ir.FloatType(), 4 * row)


def _prefetch(at: Tile, ahead: Value, step: Value, line: Value) -> None:
    """Several tiles share the prefetching of a block, and a tall one is seldom alone."""
    for offset in range(0, 4 * PANEL // (1 + (at.rows == ROWS)), CACHE_LINE):
        tile.prefetch(at.builder, at.stepped(ahead, step, line), offset)


def _emit_scores(_: int, at: Tile, ahead: Value, step: Value) -> None:
    """Line `i` prefetches `ahead + i * step`."""
    at.clear()
    at.add_lines(INT64(0), at.at.depth, at.floats(FLOAT32), partial(_prefetch, at, ahead, step))
    at.store()


def _emit_mix(_: int, at: Tile, factors: Value, column: Value, lead: Value, step: Value) -> None:
    """Sets `out` to the products, plus what it held times its row's vector in `factors`.

    `lines` points at two addresses for each block: of its values, and of those to prefetch.
    """
    builder, table, depth = at.builder, at.at.lines, at.at.depth
    at.clear()
    with cgutils.for_range_slice(builder, INT64(0), depth, INT64(BLOCK_TOKENS)) as (first, block):
        entry, back = at.stepped(table, INT64(16), block), builder.neg(first)
        values, ahead = (builder.load(tile.pointer(builder, entry, INT64, i)) for i in (0, 8))
        at.at = at.at._replace(lines=at.stepped(builder.add(values, column), at.at.line_step, back))
        at.add_lines(
            first,
            at.minimum(builder.add(first, INT64(BLOCK_TOKENS)), depth),
            at.floats(FLOAT32),
            partial(_prefetch, at, at.stepped(builder.add(ahead, lead), step, back), step),
        )
    for cell, total in at.sums.items():
        factor = builder.load(tile.pointer(builder, factors, FLOATS, 4 * LANES * cell[0]), align=4)
        terms = builder.load(at.target(*cell), align=4), factor, builder.load(total)
        builder.store(simd.emit_multiply_add(builder, *terms), at.target(*cell), align=4)


score_tile = tile.tiles(_emit_scores, _SHAPES, _QueryTile)
mix_tile = tile.tiles(_emit_mix, _SHAPES)

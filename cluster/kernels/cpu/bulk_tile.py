"""The inner loop for many rows, which waits on instructions and not on memory.

With AVX-512 a tile's rows are first gathered, a run of each in turn, a fixed `PITCH` apart. One
register then addresses them all, so the tile can be tall and widen a line once for many rows.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from cluster.kernels.cpu import simd, tile
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.simd import LANES
from cluster.kernels.cpu.tile import CACHE_LINE, INT64, RUN, Tile

GATHERS = LANES == 16  # Other tiles have so few rows that the copy costs more than it saves.
BULK_ROWS = 12 if GATHERS else 6  # Two sums each, and the operands, must fit the registers.
PITCH = 4 * RUN + CACHE_LINE  # In bytes. A power of two would crowd the rows into one cache set.
_STRIDE = 4


@kernel()
def room_to_gather(rows: int, depth: int) -> Any:
    """A tile of the rows from `i` on is gathered at row `i` of this."""
    return np.empty((rows, -(-depth // RUN) * PITCH // 4), np.float32)


@kernel()
def gather(x: int, x_step: int, rows: int, depth: int, target: int) -> None:
    for row in range(rows):
        for first in range(0, depth, RUN):
            source = simd.floats_at(x + row * x_step + 4 * first)
            own = simd.floats_at(target + PITCH * (first // RUN * rows + row))
            count = min(RUN, depth - first)
            for i in range(0, count - LANES + 1, LANES):
                simd.store(own, i, simd.load(source, i))
            for i in range(count - count % LANES, count):
                own[i] = source[i]


class GatheredTile(Tile):
    """AVX-512 folds a value that is used once into the product, which saves an instruction.

    So every other row is read twice, by two addresses. To read all twice would take more loads
    than the processor has time for.
    """

    def sum_lines(self, first: Any, *rest: Any, **options: Any) -> None:
        run = self.builder.udiv(first, INT64(RUN))
        x = self.stepped(self.at.x, INT64(PITCH * self.rows - 4 * RUN), run)
        # LLVM must not see that they are equal. It would merge the loads, or give both addresses
        # one index register, which undoes the folding on Intel's cores.
        hidden = partial(self.builder.asm, ir.FunctionType(INT64, [INT64]), "", "=r,0")
        self._reads = [(hidden([x], True), hidden([INT64(4)], True)) for _ in range(2)]
        super().sum_lines(first, *rest, **options)

    def value_at(self, row: int, half: int, first: Any, offset: Any) -> Any:
        start = self.stepped(*self._reads[row % 2 and half], first)
        values = tile.pointer(self.builder, start, ir.FloatType(), PITCH * row)
        return self.builder.gep(values, [offset])


def _emit(kind: int, at: Tile, resume: Any, ahead: Any, step: Any) -> None:
    """Line `i` prefetches `ahead + i * step`."""

    def look_ahead(index: Any) -> None:
        upcoming = at.stepped(ahead, step, index)
        for offset in range(0, _STRIDE * tile.line_bytes(kind), CACHE_LINE):
            tile.prefetch(at.builder, upcoming, offset, tile.BUSY_LEVEL)

    at.sum_runs(resume, partial(tile.load_line, at.builder, kind), look_ahead, _STRIDE)


# More rows than a streaming tile takes, dealt evenly, leave no tile less than half full.
_SHAPES = [(rows, 1) for rows in range(BULK_ROWS // 2, BULK_ROWS + 1)]
bulk_tile = tile.tiles(_emit, _SHAPES, GatheredTile) if GATHERS else tile.panel_tile

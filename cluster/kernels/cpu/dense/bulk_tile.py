"""The matmul inner loop for many rows, which is compute-bound rather than memory-bound.

With AVX-512 a tile's input rows are first gathered into a buffer, one run of each row in turn, a
fixed `PITCH` apart. One register then addresses all rows, so the tile can have more rows and
convert each line of weights to float32 once for all of them.
"""

from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import Value

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT64, RUN, Load, Prefetch, Tile

GATHERS = LANES == 16  # Without AVX-512, tiles have too few rows to repay the copy.
# Two accumulators per row, plus the operands, must fit in registers.
BULK_ROWS = 12 if GATHERS else 6
PITCH = 4 * RUN + CACHE_LINE  # In bytes. A power of two would map all rows to one cache set.
_STRIDE = 4


@helper()
def gather_buffer(rows: int, depth: int) -> np.ndarray:
    """Allocate the buffer for `gather`. The tile that starts at row `i` uses it from row `i`."""
    return np.empty((rows, -(-depth // RUN) * PITCH // 4), np.float32)


@helper()
def gather(x: int, x_step: int, rows: int, depth: int, target: int) -> None:
    for row in range(rows):
        for first in range(0, depth, RUN):
            source = simd.floats_at(x + row * x_step + 4 * first)
            destination = simd.floats_at(target + PITCH * (first // RUN * rows + row))
            count = min(RUN, depth - first)
            for i in range(0, count - LANES + 1, LANES):
                simd.store(destination, i, simd.load(source, i))
            for i in range(count - count % LANES, count):
                destination[i] = source[i]


class GatheredTile(Tile):
    """A tile that reads gathered rows.

    AVX-512 folds the broadcast of a value that is used once into the FMA, which saves an
    instruction. So every other row is loaded twice, through two addresses. Loading all rows twice
    would exceed the processor's load throughput.
    """

    def add_lines(
        self, first: Value, last: Value, load: Load, prefetch_ahead: Prefetch, stride: int = 1
    ) -> None:
        run = self.builder.udiv(first, INT64(RUN))
        x = self.stepped(self.at.x, INT64(PITCH * self.rows - 4 * RUN), run)
        # Hide from LLVM that the two addresses are equal. It would merge the loads, or give both
        # one index register, which undoes the folding on Intel cores.
        opaque = partial(self.builder.asm, ir.FunctionType(INT64, [INT64]), "", "=r,0")
        self._reads = [(opaque([x], True), opaque([INT64(4)], True)) for _ in range(2)]
        super().add_lines(first, last, load, prefetch_ahead, stride)

    def value_at(self, row: int, half: int, first: Value, offset: Value) -> Value:
        start = self.stepped(*self._reads[row % 2 and half], first)
        values = tile.pointer(self.builder, start, ir.FloatType(), PITCH * row)
        return self.builder.gep(values, [offset])


def _emit(kind: int, at: Tile, resume: Value, ahead: Value, step: Value) -> None:
    """Line `i` prefetches `ahead + i * step`."""

    def prefetch_ahead(index: Value) -> None:
        upcoming = at.stepped(ahead, step, index)
        for offset in range(0, _STRIDE * tile.line_bytes(kind), CACHE_LINE):
            tile.prefetch(at.builder, upcoming, offset, tile.BUSY_LEVEL)

    at.sum_runs(resume, at.floats(kind), prefetch_ahead, _STRIDE)


# Only more rows than a streaming tile holds come here. Split evenly, they leave every tile at least
# half full.
_SHAPES = [(rows, 1) for rows in range(BULK_ROWS // 2, BULK_ROWS + 1)]
bulk_tile = tile.tiles(_emit, _SHAPES, GatheredTile) if GATHERS else tile.panel_tile

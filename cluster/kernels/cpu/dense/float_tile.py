"""The inner loop over weights in 16 or 32 bits.

A tile's input rows are first gathered into a buffer, `STRIDE` words of each row in turn. They are
then one read stream, and one register addresses them all. So the tile can have more rows, and
convert each line of weights to float32 once for all of them.
"""

from functools import partial

from llvmlite import ir
from llvmlite.ir import Value

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64, RUN, Load, Prefetch, Tile

# Indexed by row count. Two accumulators for each row and panel, and the operands, must fit in the
# registers. Few rows are memory-bound, and several read streams are faster than one, except for a
# single row on AMD cores with AVX-512.
_ALONE = 1 if tile.BUSY_LEVEL == 2 else 4
MAX_PANELS = (1, _ALONE, *[2] * 5, *[1] * 6) if LANES == 16 else (1, 4, 2, 1, 1, 1, 1)
ROWS = len(MAX_PANELS) - 1
# With 16 registers, 7 or 8 rows make two tiles whose few sums would leave the multipliers waiting.
# So those take three panels in two halves, whose panel counts are given as `WIDE` and `WIDE + 1`.
WIDE, MOST_WIDE_ROWS = 5, 8 if LANES == 8 else 0
STRIDE = 4
HAS_PAIRS = "+avx512bf16" in simd.FEATURES  # Whether it multiplies pairs of bfloat16.
PAIRS = tile.FLOAT32 + 1  # The kind of weights for that: bfloat16, taken two lines at a time.
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


class _GatheredTile(Tile):
    """A tile that reads gathered rows.

    AVX-512 folds the broadcast of a value that is used once into the FMA, which saves an
    instruction. So every other row is loaded twice, through two addresses. Loading all rows twice
    would exceed the processor's load throughput.
    """

    def add_lines(
        self, first: Value, last: Value, load: Load, prefetch_ahead: Prefetch, stride: int = 1
    ) -> None:
        self._reads = [(self.at.x, INT64(4 * self.rows))] * 2
        if LANES == 16 and self.rows > 8:
            # Hide from LLVM that the two addresses are equal. It would merge the loads, or give
            # both one index register, which undoes the folding on Intel cores.
            opaque = partial(self.builder.asm, ir.FunctionType(INT64, [INT64]), "", "=r,0")
            self._reads = [(opaque([x], True), opaque([step], True)) for x, step in self._reads]
        super().add_lines(first, last, load, prefetch_ahead, stride)

    def value_at(self, row: int, half: int, first: Value, offset: Value) -> Value:
        start = self.stepped(*self._reads[row % 2 and half], first)
        values = tile.pointer(self.builder, start, ir.FloatType(), 4 * STRIDE * row)
        return self.builder.gep(values, [offset])


class _PairTile(_GatheredTile):
    """Its lines are two of bfloat16 weights each, and its input values two of bfloat16.

    The instruction adds the product of the upper halves and then that of the lower, rounding after
    each. So with the earlier in the upper half, the sums have the bits of plain arithmetic.
    """

    run = RUN // 2

    def floats(self, kind: int) -> Load:
        def load(index: Value, panel: int) -> list[Value]:
            address, builder = self.line_at(index, panel), self.builder
            pointers = (tile.pointer(builder, address, _HALVES, 4 * LANES * i) for i in (1, 0))
            later, earlier = (builder.load(pointer, align=4) for pointer in pointers)
            orders = (
                [i + half + line for i in range(0, 2 * LANES, 2) for line in (0, 2 * LANES)]
                for half in range(2)
            )
            masks = (ir.Constant(ir.VectorType(INT32, 2 * LANES), order) for order in orders)
            return [builder.shuffle_vector(later, earlier, mask) for mask in masks]

        return load

    def multiply_add(self, value: Value, weights: Value, total: Value) -> Value:
        builder, name = self.builder, "llvm.x86.avx512bf16.dpbf16ps.512"
        pairs = (builder.bitcast(one, WORDS) for one in (weights, value))
        return simd.emit_call(builder, name, FLOATS, total, *pairs)


def _emit(kind: int, at: Tile, resume: Value, ahead: Value, step: Value) -> None:
    """With `resume` the sums are added to `out`. Line `i` prefetches `ahead + i * step`."""
    lines, tile_class = (2, _PairTile) if kind == PAIRS else (1, _GatheredTile)
    left_out = {WIDE: (1, 1), WIDE + 1: (0, 0)}.get(at.panels)
    at = tile_class(at.builder, at.rows, 2 if left_out else at.panels, at.at)
    if left_out:  # The lone vector is converted last, when it can take the mask's register.
        cells = sorted(at.sums, key=lambda cell: cell[1] == left_out[0])
        at.sums = {cell: at.sums[cell] for cell in cells if cell[1:] != left_out}
    level = tile.BUSY_LEVEL if at.rows > tile.IDLE_ROWS else 2
    size, floats, taken = lines * tile.line_bytes(kind), at.floats(kind), [0] * at.panels

    def load(index: Value, panel: int) -> list[Value]:
        """Prefetches are spread among the lines, once for each cache line."""
        upcoming = at.stepped(at.stepped(ahead, step, index), at.panel_step, panel)
        for offset in range(-taken[panel] % CACHE_LINE, size, CACHE_LINE):
            tile.prefetch(at.builder, upcoming, offset, level)
        taken[panel] += size
        return floats(index, panel)

    for cell in at.sums:  # They would otherwise be missed at the end of the first run.
        tile.prefetch(at.builder, at.builder.ptrtoint(at.target(*cell), INT64))
    at.sum_runs(resume, load, lambda _: None, STRIDE)


_WIDE_SHAPES = [(rows, WIDE + odd) for rows in (3, 4) for odd in range(2) if MOST_WIDE_ROWS]
float_tile = tile.tiles(_emit, tile.shapes_within(MAX_PANELS) + _WIDE_SHAPES)

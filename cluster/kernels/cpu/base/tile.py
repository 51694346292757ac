"""The matmul inner loop: a tile of a few input rows by a few panels, accumulated in registers.

Weights are packed into panels. A panel is `depth` lines of `PANEL` output columns, where `depth` is
the number of input features. In bfloat16, word `j` of a line holds column `j` in its low half and
column `j + LANES` in its high half, so a shift and a mask convert it to float32.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS

BFLOAT16, FLOAT16, FLOAT32 = range(3)
PANEL = 2 * LANES
# Two accumulators per row and panel, plus the operands, must fit in the vector registers: 32 with
# AVX-512, else 16.
TILE_ROWS = 8 if LANES == 16 else 6
# Indexed by row count. Few rows are memory-bound, and several read streams are faster than one.
MAX_PANELS = (1, 4, 2, 2, 2, 2, 2, 1, 1) if LANES == 16 else (1, 4, 2, 1, 1, 1, 1)

# Up to this many rows leave the core waiting on memory. Prefetching for them into L1, or from far
# ahead, only takes up the slots that the hardware prefetcher needs.
IDLE_ROWS = 2
# The cache level to prefetch into for more rows. AMD cores with AVX-512 fill L2 a fifth faster.
BUSY_LEVEL = 2 if LANES == 16 and "+sse4a" in simd.FEATURES else 1

RUN = 256  # Lines per partial sum, or run. One long sum has three times the rounding error.
CACHE_LINE = 64
INT32, INT64 = ir.IntType(32), ir.IntType(64)
Load = Callable[[Any], list[Any]]  # Maps the address of a line to its two vectors.


class Operands(NamedTuple):
    """Addresses and byte strides. A tile's panels are `spread` panels apart, in `out` too."""

    x: Any
    x_step: Any
    lines: Any
    line_step: Any
    depth: Any
    spread: Any
    out: Any
    out_step: Any


class Tile:
    """Emits the LLVM IR that all weight formats share."""

    def __init__(self, builder: Any, rows: int, panels: int, operands: Operands) -> None:
        self.builder, self.rows, self.panels, self.at = builder, rows, panels, operands
        self.panel_step = builder.mul(
            operands.spread, builder.mul(operands.line_step, operands.depth)
        )
        # The accumulators, keyed by row, panel and half of the panel.
        self.sums = {
            (row, panel, half): cgutils.alloca_once(builder, FLOATS)
            for row in range(rows)
            for panel in range(panels)
            for half in range(2)
        }

    def stepped(self, base: Any, step: Any, count: Any) -> Any:
        count = INT64(count) if isinstance(count, int) else count
        return self.builder.add(base, self.builder.mul(step, count))

    def target(self, row: int, panel: int, half: int) -> Any:
        start = self.stepped(self.at.out, self.at.out_step, row)
        start = self.stepped(start, self.at.spread, 4 * PANEL * panel)
        return pointer(self.builder, start, FLOATS, 4 * LANES * half)

    def minimum(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def clear(self) -> None:
        for total in self.sums.values():
            self.builder.store(simd.constant(FLOATS, 0.0), total)

    def sum_lines(self, *args: Any, **options: Any) -> None:
        self.clear()
        self.add_lines(*args, **options)

    def add_lines(
        self,
        first: Any,
        last: Any,
        load: Load,
        prefetch_ahead: Callable[[Any], None],
        stride: int = 1,
    ) -> None:
        """Add to `sums` the products over lines `first` to `last`, unrolled by `stride`."""
        builder = self.builder
        whole = builder.sub(last, builder.urem(builder.sub(last, first), INT64(stride)))
        with cgutils.for_range_slice(builder, first, whole, INT64(stride)) as (index, _):
            prefetch_ahead(index)
            for offset in range(stride):
                self._add_line(index, INT64(offset), load)
        if stride > 1:
            with cgutils.for_range(builder, builder.sub(last, whole)) as loop:
                self._add_line(whole, loop.index, load)

    def sum_runs(
        self, resume: Any, load: Load, prefetch_ahead: Callable[[Any], None], stride: int
    ) -> None:
        """Put the products over all lines in `out`. With `resume` they are added to it."""
        builder, depth = self.builder, self.at.depth
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(RUN)) as (first, _):
            last = self.minimum(builder.add(first, INT64(RUN)), depth)
            self.sum_lines(first, last, load, prefetch_ahead, stride)
            with builder.if_then(builder.icmp_signed("!=", builder.or_(resume, first), INT64(0))):
                for cell, total in self.sums.items():
                    earlier = builder.load(self.target(*cell), align=4)
                    builder.store(builder.fadd(builder.load(total), earlier), total)
            for cell, total in self.sums.items():
                builder.store(builder.load(total), self.target(*cell), align=4)

    def value_at(self, row: int, half: int, first: Any, offset: Any) -> Any:
        """A pointer to the input value that multiplies this half of line `first + offset`."""
        start = pointer(self.builder, self.stepped(self.at.x, self.at.x_step, row), ir.FloatType())
        return self.builder.gep(start, [self.builder.add(first, offset)])

    def _add_line(self, first: Any, offset: Any, load: Load) -> None:
        builder, at = self.builder, self.at
        line = self.stepped(at.lines, at.line_step, builder.add(first, offset))
        weights: dict[int, list[Any]] = {}
        # Keep the fewer of inputs and weights in registers, and stream the others.
        by_panel = self.rows < 2 * self.panels
        for row, panel, half in sorted(self.sums, key=lambda cell: cell[by_panel]):
            if panel not in weights:
                weights[panel] = load(self.stepped(line, self.panel_step, panel))
            value = builder.load(self.value_at(row, half, first, offset))
            total = self.sums[row, panel, half]
            terms = simd.emit_splat(builder, value), weights[panel][half], builder.load(total)
            builder.store(simd.emit_multiply_add(builder, *terms), total)


def pointer(builder: Any, address: Any, element: Any, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, INT64(offset)), element.as_pointer())


def line_bytes(kind: int) -> int:
    return PANEL * (4 if kind == FLOAT32 else 2)


def load_line(builder: Any, kind: int, address: Any) -> list[Any]:
    """One line of a panel, as two float32 vectors."""
    if kind == BFLOAT16:
        words = builder.load(pointer(builder, address, WORDS), align=4)
        low = builder.shl(words, simd.constant(WORDS, 16))
        high = builder.and_(words, simd.constant(WORDS, -(1 << 16)))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    if kind == FLOAT16 and simd.WIDENS_FLOAT16:
        halves = ir.VectorType(ir.HalfType(), LANES)
        pointers = [pointer(builder, address, halves, 2 * LANES * i) for i in range(2)]
        return [builder.fpext(builder.load(p, align=2), FLOATS) for p in pointers]
    pointers = [pointer(builder, address, FLOATS, 4 * LANES * i) for i in range(2)]
    return [builder.load(p, align=4) for p in pointers]


def prefetch(builder: Any, address: Any, offset: int = 0, level: int = 2) -> None:
    hints = INT32(0), INT32(4 - level), INT32(1)  # A read, into this cache level, of data.
    wanted = pointer(builder, address, ir.IntType(8), offset)
    simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, *hints)


def _emit_floats(
    kind: int, tile: Tile, resume: Any, ahead: Any, step: Any, streams: bool = False
) -> None:
    """With `resume` the sums are added to `out`. Line `i` prefetches `ahead + i * step`."""
    builder = tile.builder
    # When compute-bound, save instructions by prefetching only once per cache line.
    stride = 1 if streams else max(1, CACHE_LINE // line_bytes(kind))
    level = BUSY_LEVEL if streams and tile.rows > IDLE_ROWS else 2

    def prefetch_ahead(index: Any) -> None:
        for panel in range(tile.panels if streams else 1):
            upcoming = tile.stepped(tile.stepped(ahead, step, index), tile.panel_step, panel)
            for offset in range(0, line_bytes(kind), CACHE_LINE):
                prefetch(builder, upcoming, offset, level)

    tile.sum_runs(resume, partial(load_line, builder, kind), prefetch_ahead, stride)


def tiles(
    emit: Callable[..., None], shapes: Iterable[tuple[int, int]], tile_class: type[Tile] = Tile
) -> Callable[..., None]:
    """Build a Numba intrinsic that jumps to the unrolled loop for its row and panel counts.

    The intrinsic takes a constant kind, rows, panels, a tuple of `Operands`, and a tuple of extra
    arguments for `emit`.
    """
    shapes = list(shapes)

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        kind, rows, panels = signature.args[0].literal_value, *args[1:3]
        operands, extra = (cgutils.unpack_tuple(builder, arg) for arg in args[3:])
        done = builder.append_basic_block()
        cases = builder.switch(builder.add(builder.mul(rows, INT64(8)), panels), done)
        for shape in shapes:
            cases.add_case(INT64(shape[0] * 8 + shape[1]), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit(kind, tile_class(builder, *shape, Operands(*operands)), *extra)
            builder.branch(done)
        builder.position_at_end(done)

    def typed(context: Any, kind: Any, rows: Any, panels: Any, operands: Any, extra: Any) -> Any:
        tuples = (types.UniTuple(types.int64, len(values)) for values in (operands, extra))
        return types.void(kind, types.int64, types.int64, *tuples), generate

    return intrinsic(prefer_literal=True)(typed)


def shapes_within(max_panels: Sequence[int]) -> list[tuple[int, int]]:
    return [(rows, p + 1) for rows in range(1, len(max_panels)) for p in range(max_panels[rows])]


stream_tile = tiles(partial(_emit_floats, streams=True), shapes_within(MAX_PANELS))
panel_tile = tiles(_emit_floats, product(range(1, TILE_ROWS + 1), [1]))

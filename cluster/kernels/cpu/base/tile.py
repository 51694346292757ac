"""The matmul inner loop: a tile of a few input rows by a few panels, accumulated in registers.

Weights are packed into panels. A panel is `depth` lines of `PANEL` output columns, where `depth` is
the number of input features. In bfloat16, word `j` of a line holds column `j` in its low half and
column `j + LANES` in its high half, so a shift and a mask convert it to float32.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS

BFLOAT16, FLOAT16, FLOAT32 = range(3)
PANEL = 2 * LANES
# Two accumulators per row and panel, plus the operands, must fit in the vector registers: 32 with
# AVX-512, else 16.
TILE_ROWS = 8 if LANES == 16 else 6

# Up to this many rows leave the core waiting on memory. Prefetching for them into L1, or from far
# ahead, only takes up the slots that the hardware prefetcher needs.
IDLE_ROWS = 2
# The cache level to prefetch into for more rows. AMD cores with AVX-512 fill L2 a fifth faster.
BUSY_LEVEL = 2 if LANES == 16 and "+sse4a" in simd.FEATURES else 1

RUN = 256  # Lines per partial sum, or run. One long sum has three times the rounding error.
CACHE_LINE = 64
INT32, INT64 = ir.IntType(32), ir.IntType(64)
Load = Callable[[Value, int], list[Value]]  # From a line's index and a panel to its two vectors.
Prefetch = Callable[[Value], None]  # Takes a line's index.


class Operands(NamedTuple):
    """Addresses and byte strides. A tile's panels are `spread` panels apart, in `out` too."""

    x: Value
    x_step: Value
    lines: Value
    line_step: Value
    depth: Value
    spread: Value
    out: Value
    out_step: Value


class Tile:
    """Emits the LLVM IR that all weight formats share."""

    run = RUN

    def __init__(self, builder: IRBuilder, rows: int, panels: int, operands: Operands) -> None:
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

    def stepped(self, base: Value, step: Value, count: Value | int) -> Value:
        count = INT64(count) if isinstance(count, int) else count
        return self.builder.add(base, self.builder.mul(step, count))

    def line_at(self, index: Value, panel: int) -> Value:
        line = self.stepped(self.at.lines, self.at.line_step, index)
        return self.stepped(line, self.panel_step, panel)

    def floats(self, kind: int) -> Load:
        return lambda index, panel: load_line(self.builder, kind, self.line_at(index, panel))

    def target(self, row: int, panel: int, half: int) -> Value:
        start = self.stepped(self.at.out, self.at.out_step, row)
        start = self.stepped(start, self.at.spread, 4 * PANEL * panel)
        return pointer(self.builder, start, FLOATS, 4 * LANES * half)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def clear(self) -> None:
        for total in self.sums.values():
            self.builder.store(FLOATS(0.0), total)

    def store(self) -> None:
        for cell, total in self.sums.items():
            self.builder.store(self.builder.load(total), self.target(*cell), align=4)

    def add_lines(
        self, first: Value, last: Value, load: Load, prefetch_ahead: Prefetch, stride: int = 1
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

    def sum_runs(self, resume: Value, load: Load, prefetch_ahead: Prefetch, stride: int) -> None:
        """Put the products over all lines in `out`. With `resume` they are added to it."""
        builder, depth = self.builder, self.at.depth
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(self.run)) as (first, _):
            last = self.minimum(builder.add(first, INT64(self.run)), depth)
            self.clear()
            self.add_lines(first, last, load, prefetch_ahead, stride)
            with builder.if_then(builder.icmp_signed("!=", builder.or_(resume, first), INT64(0))):
                for cell, total in self.sums.items():
                    earlier = builder.load(self.target(*cell), align=4)
                    builder.store(builder.fadd(builder.load(total), earlier), total)
            self.store()

    def value_at(self, row: int, half: int, first: Value, offset: Value) -> Value:
        """A pointer to the input value that multiplies this half of line `first + offset`."""
        start = pointer(self.builder, self.stepped(self.at.x, self.at.x_step, row), ir.FloatType())
        return self.builder.gep(start, [self.builder.add(first, offset)])

    def _add_line(self, first: Value, offset: Value, load: Load) -> None:
        builder, index = self.builder, self.builder.add(first, offset)
        weights: dict[int, list[Value]] = {}
        # Keep the fewer of inputs and weights in registers, and stream the others.
        by_panel = self.rows < 2 * self.panels
        for row, panel, half in sorted(self.sums, key=lambda cell: cell[by_panel]):
            if panel not in weights:
                weights[panel] = load(index, panel)
            value = builder.load(self.value_at(row, half, first, offset))
            total = self.sums[row, panel, half]
            terms = simd.emit_splat(builder, value), weights[panel][half], builder.load(total)
            builder.store(self.multiply_add(*terms), total)

    def multiply_add(self, value: Value, weights: Value, total: Value) -> Value:
        return simd.emit_multiply_add(self.builder, value, weights, total)


def pointer(builder: IRBuilder, address: Value, element: ir.Type, offset: int = 0) -> Value:
    return builder.inttoptr(builder.add(address, INT64(offset)), element.as_pointer())


def line_bytes(kind: int) -> int:
    return PANEL * (4 if kind == FLOAT32 else 2)


def load_line(builder: IRBuilder, kind: int, address: Value) -> list[Value]:
    """One line of a panel, as two float32 vectors."""
    if kind == BFLOAT16:
        words = builder.load(pointer(builder, address, WORDS), align=4)
        low = builder.shl(words, WORDS(16))
        high = builder.and_(words, WORDS(-(1 << 16)))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    if kind == FLOAT16 and simd.WIDENS_FLOAT16:
        halves = ir.VectorType(ir.HalfType(), LANES)
        pointers = [pointer(builder, address, halves, 2 * LANES * i) for i in range(2)]
        return [builder.fpext(builder.load(p, align=2), FLOATS) for p in pointers]
    pointers = [pointer(builder, address, FLOATS, 4 * LANES * i) for i in range(2)]
    return [builder.load(p, align=4) for p in pointers]


def prefetch(builder: IRBuilder, address: Value, offset: int = 0, level: int = 2) -> None:
    hints = INT32(0), INT32(4 - level), INT32(1)  # A read, into this cache level, of data.
    wanted = pointer(builder, address, ir.IntType(8), offset)
    simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, *hints)


def keep_order(builder: IRBuilder) -> None:
    """LLVM moves no load or prefetch across this. It is no instruction."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def tiles(
    emit: Callable[..., None], shapes: Iterable[tuple[int, int]], tile_class: type[Tile] = Tile
) -> Callable[..., None]:
    """Build a Numba intrinsic that jumps to the unrolled loop for its row and panel counts.

    The intrinsic takes a constant kind, rows, panels, a tuple of `Operands`, and a tuple of extra
    arguments for `emit`.
    """
    shapes = list(shapes)

    def emit_cases(kind: int | str, builder: IRBuilder, _: Value, *args: Value) -> None:
        rows, panels = args[:2]
        operands, extra = (cgutils.unpack_tuple(builder, arg) for arg in args[2:])
        done = builder.append_basic_block()
        cases = builder.switch(builder.add(builder.mul(rows, INT64(8)), panels), done)
        for shape in shapes:
            cases.add_case(INT64(shape[0] * 8 + shape[1]), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit(kind, tile_class(builder, *shape, Operands(*operands)), *extra)
            builder.branch(done)
        builder.position_at_end(done)

    def typed(
        context: Context, kind: types.Literal, rows: types.Integer, panels: types.Integer,
        operands: types.BaseTuple, extra: types.BaseTuple,
    ) -> simd.Typed:  # fmt: skip
        tuples = (types.UniTuple(types.int64, len(values)) for values in (operands, extra))
        signature = types.void(kind, types.int64, types.int64, *tuples)
        return simd.emitted(signature, partial(emit_cases, kind.literal_value))

    return intrinsic(prefer_literal=True)(typed)


def shapes_within(max_panels: Sequence[int]) -> list[tuple[int, int]]:
    return [(rows, p + 1) for rows in range(1, len(max_panels)) for p in range(max_panels[rows])]

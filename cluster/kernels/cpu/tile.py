"""The inner loop of every product: a few rows times a panel, with the sums held in registers.

A panel is `depth` lines of `PANEL` columns. In bfloat16, word `j` of a line holds column `j`
in its low half and column `j + LANES` in its high half, so a shift and a mask widen it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cluster.kernels.cpu import simd
from cluster.kernels.cpu.simd import FLOATS, LANES, WORDS

BFLOAT16, FLOAT16, FLOAT32 = range(3)
PANEL = 2 * LANES
# Two sums a row, and the operands, must fit the vector registers: 32 with AVX-512, else 16.
TILE_ROWS = 8 if LANES == 16 else 6
# Few rows wait on memory, which serves several streams of reads faster than one.
WIDE_ROWS, WIDE_PANELS = (3, 4) if LANES == 16 else (1, 4)
# Many rows wait on instructions, of which the squarest tile needs the fewest.
BULK_ROWS, BULK_PANELS = (6, 2) if LANES == 16 else (6, 1)

_RUN = 256  # Lines summed apart, then added: one long sum rounds three times worse.
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _pointer(builder: Any, address: Any, element: Any, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, _INT64(offset)), element.as_pointer())


def _load_line(builder: Any, kind: int, address: Any) -> list[Any]:
    """One line of a panel, as two float32 vectors."""
    if kind == BFLOAT16:
        words = builder.load(_pointer(builder, address, WORDS), align=4)
        low = builder.shl(words, simd.constant(WORDS, 16))
        high = builder.and_(words, simd.constant(WORDS, -(1 << 16)))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    if kind == FLOAT16 and simd.WIDENS_FLOAT16:
        halves = ir.VectorType(ir.HalfType(), LANES)
        pointers = [_pointer(builder, address, halves, 2 * LANES * i) for i in range(2)]
        return [builder.fpext(builder.load(p, align=2), FLOATS) for p in pointers]
    pointers = [_pointer(builder, address, FLOATS, 4 * LANES * i) for i in range(2)]
    return [builder.load(p, align=4) for p in pointers]


def _prefetch(builder: Any, address: Any) -> None:
    hints = _INT32(0), _INT32(2), _INT32(1)  # To read, into the second-level cache, data.
    wanted = _pointer(builder, address, ir.IntType(8))
    simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, *hints)


def _emit_tile(builder: Any, kind: int, rows: int, panels: int, args: Sequence[Any]) -> None:
    x, x_step, lines, line_step, depth, out, out_step, resume, ahead, ahead_step = args

    def stepped(base: Any, step: Any, count: Any) -> Any:
        return builder.add(base, builder.mul(step, count))

    targets = [
        [
            _pointer(builder, stepped(out, out_step, _INT64(row)), FLOATS, 4 * LANES * vector)
            for vector in range(2 * panels)
        ]
        for row in range(rows)
    ]
    sums = [[cgutils.alloca_once(builder, FLOATS) for _ in row] for row in targets]
    cells = [cell for row in zip(sums, targets, strict=True) for cell in zip(*row, strict=True)]
    panel_bytes = builder.mul(line_step, depth)

    def add_line(index: Any) -> None:
        line, upcoming = stepped(lines, line_step, index), stepped(ahead, ahead_step, index)
        weights = []
        for panel in map(_INT64, range(panels)):
            if panels == WIDE_PANELS or not panel.constant:
                _prefetch(builder, stepped(upcoming, panel_bytes, panel))
            weights += _load_line(builder, kind, stepped(line, panel_bytes, panel))
        for row in range(rows):
            start = _pointer(builder, stepped(x, x_step, _INT64(row)), ir.FloatType())
            value = simd.emit_splat(builder, builder.load(builder.gep(start, [index])))
            for total, weight in zip(sums[row], weights, strict=True):
                added = simd.emit_multiply_add(builder, value, weight, builder.load(total))
                builder.store(added, total)

    with cgutils.for_range_slice(builder, _INT64(0), depth, _INT64(_RUN)) as (first, _):
        for total, _ in cells:
            builder.store(simd.constant(FLOATS, 0.0), total)
        last = builder.add(first, _INT64(_RUN))
        last = builder.select(builder.icmp_signed("<", last, depth), last, depth)
        with cgutils.for_range(builder, last, start=first) as loop:
            add_line(loop.index)
        with builder.if_then(builder.icmp_signed("!=", builder.or_(resume, first), _INT64(0))):
            for total, target in cells:
                builder.store(
                    builder.fadd(builder.load(total), builder.load(target, align=4)), total
                )
        for total, target in cells:
            builder.store(builder.load(total), target, align=4)


def _tiles(kinds: Sequence[int], row_counts: range, panels: int) -> Callable[..., None]:
    """A Numba function that jumps to the unrolled loop for its `kind` and `rows`.

    `x`, `lines` and `out` are addresses, each followed by the bytes from one row to the next.
    With `resume` the sums are added to `out`. Step `i` prefetches `ahead + i * ahead_step`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        kind, rows, *rest = args
        done = builder.append_basic_block()
        cases = builder.switch(builder.add(builder.mul(kind, _INT64(64)), rows), done)
        for case_kind in kinds:
            for case_rows in row_counts:
                case = builder.append_basic_block()
                cases.add_case(_INT64(case_kind * 64 + case_rows), case)
                builder.position_at_end(case)
                _emit_tile(builder, case_kind, case_rows, panels, rest)
                builder.branch(done)
        builder.position_at_end(done)

    typed = types.void(*[types.int64] * 12), generate
    return intrinsic(
        lambda context, kind, rows, x, x_step, lines, line_step, depth, out, out_step, resume, ahead, ahead_step: (  # noqa: E501
            typed
        )
    )


_KINDS = BFLOAT16, FLOAT16, FLOAT32
weight_tile = _tiles(_KINDS, range(1, TILE_ROWS + 1), 1)
wide_weight_tile = _tiles(_KINDS, range(1, WIDE_ROWS + 1), WIDE_PANELS)
# More than `TILE_ROWS`, dealt evenly, leave no tile less than half full.
bulk_weight_tile = _tiles(_KINDS, range(BULK_ROWS // 2, BULK_ROWS + 1), BULK_PANELS)
float_tile = _tiles((FLOAT32,), range(1, TILE_ROWS + 1), 1)

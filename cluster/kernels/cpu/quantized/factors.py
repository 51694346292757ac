"""Code shared by all quantized tiles: the loop over groups, and their scales and zero points."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product, starmap
from typing import Any, NamedTuple, get_args

from llvmlite import ir
from numba.core import cgutils

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS
from cluster.kernels.cpu.base.tile import IDLE_ROWS, INT64, RUN, Tile
from cluster.kernels.cpu.quantized.nested_factors import NESTED, load_factors
from cluster.quantization import Kind

ZERO_KIND = tile.FLOAT16 if simd.WIDENS_FLOAT16 else tile.FLOAT32
# Statistics kept for each input row and run of lines: the row's sum over the run and, for the
# integer kernel, the float value of one integer unit.
TOTAL, UNIT, STATS = range(3)

_PREFETCH_BYTES = 1024
_FLOAT_KINDS = tile.BFLOAT16, tile.FLOAT16, tile.FLOAT32


class Form(NamedTuple):
    """What a routine is compiled for. A tile is given its index in `FORMS`."""

    kind: Kind
    scale_kind: int | None = None  # None is any float, as the matrix says.
    has_mins: bool = False  # They are where the zero points would be.


FORMS = list(starmap(Form, product(get_args(Kind), (None, *_FLOAT_KINDS, *NESTED), (False, True))))


class Factors:
    def __init__(self, form: Form, at: Tile, *extra: Any) -> None:
        self._form, self._at, self._builder = form, at, at.builder
        self._group, self._scales, self._scale_kind, self._zeros, stats, self._stats_step = extra
        last = self._builder.add(at.at.depth, self._builder.sub(self._group, INT64(1)))
        self._groups = self._builder.sdiv(last, self._group)
        self._stats = cgutils.alloca_once_value(self._builder, stats)

    @contextmanager
    def runs(self) -> Iterator[tuple[Any, Any]]:
        """Clear the tile's output, then emit a loop that yields each run's first and last line."""
        at, builder = self._at, self._builder
        for cell in at.sums:
            builder.store(simd.constant(FLOATS, 0.0), at.target(*cell), align=4)
        with cgutils.for_range(builder, self._groups) as loop:
            self._index, begin = loop.index, builder.mul(loop.index, self._group)
            end = at.minimum(builder.add(begin, self._group), at.at.depth)
            with cgutils.for_range_slice(builder, begin, end, INT64(RUN)) as (first, _):
                yield first, at.minimum(builder.add(first, INT64(RUN)), end)
                builder.store(builder.add(builder.load(self._stats), INT64(4 * STATS)), self._stats)

    def prefetch_ahead(self, bits: int, index: Any) -> None:
        at = self._at
        # 4-bit weights always keep the core busy.
        level = 2 if bits == 8 and at.rows <= IDLE_ROWS else 1
        for panel in range(at.panels):
            line = at.stepped(at.stepped(at.at.lines, at.at.line_step, index), at.panel_step, panel)
            tile.prefetch(self._builder, line, _PREFETCH_BYTES, level)

    def stat(self, row: int, which: int) -> Any:
        start = self._at.stepped(self._builder.load(self._stats), self._stats_step, row)
        place = tile.pointer(self._builder, start, ir.FloatType(), 4 * which)
        return simd.emit_splat(self._builder, self._builder.load(place))

    def subtract_zeros(self, zeros: list[list[Any]]) -> None:
        """Correct the accumulators as if `zeros` had been subtracted from every code."""
        builder = self._builder
        for (row, panel, half), total in self._at.sums.items():
            terms = builder.fneg(self.stat(row, TOTAL)), zeros[panel][half], builder.load(total)
            builder.store(simd.emit_multiply_add(builder, *terms), total)

    def subtract_stored_zeros(self) -> None:
        if self._form.has_mins:
            return
        with self._builder.if_then(self._builder.icmp_signed("!=", self._zeros, INT64(0))):
            self.subtract_zeros(
                [self._line(self._zeros, ZERO_KIND, p) for p in range(self._at.panels)]
            )

    def add_scaled(self) -> None:
        """Add the accumulators, times this group's scales, to the tile's output."""
        at, builder = self._at, self._builder
        known, panels = self._form.scale_kind, range(at.panels)
        held = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in panels]
        for kind in _FLOAT_KINDS if known is None else [known]:
            with builder.if_then(builder.icmp_signed("==", self._scale_kind, INT64(kind))):
                for panel, cells in enumerate(held):
                    for half, scale in enumerate(self._line(self._scales, kind, panel)):
                        builder.store(scale, cells[half])
        mins = [self._line(self._zeros, kind, panel) for panel in panels if self._form.has_mins]
        for (row, panel, half), total in at.sums.items():
            target = at.target(row, panel, half)
            scale, earlier = builder.load(held[panel][half]), builder.load(target, align=4)
            added = simd.emit_multiply_add(builder, builder.load(total), scale, earlier)
            if mins:
                minus_sum = builder.fneg(self.stat(row, TOTAL))
                added = simd.emit_multiply_add(builder, minus_sum, mins[panel][half], added)
            builder.store(added, target, align=4)

    def _line(self, base: Any, kind: int, panel: int) -> list[Any]:
        at = self._at
        place = at.stepped(self._index, self._builder.mul(self._groups, at.at.spread), panel)
        return load_factors(self._builder, kind, base, place)

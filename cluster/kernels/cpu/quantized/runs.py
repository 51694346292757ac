"""How the tiles of exact products reach codes and factors: a run of lines at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from cluster.codecs.base import WORD
from cluster.codecs.integers import INT8
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, IDLE_ROWS, INT32, INT64, PANEL, RUN, Tile
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.factors import FLOAT_KINDS, load_factors
from cluster.kernels.cpu.quantized.forms import ZERO_KIND, Form, cpu_of, loads_of, step_of

# Statistics kept for each input row and run of lines: the row's sum over the run and, for the
# integer kernel, the float value of one integer unit.
TOTAL, UNIT, STATS = range(3)

_PREFETCH_BYTES = 1024
_BYTES = ir.VectorType(ir.IntType(8), LANES)


def _decoder(module: ir.Module, form: Form, as_bytes: bool) -> ir.Function:
    """Writes a panel's lines `first` to `last` to a buffer of `RUN`, as `Int8` would have them.

    Words keep the codec's zero. Bytes are signed. It is a function, so all tiles share one copy.
    """
    if found := module.globals.get(name := f"decode_{form.codec.name}_{as_bytes}"):
        return found
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64] * 4), name)
    function.linkage, builder = "private", IRBuilder(function.append_basic_block())
    function.attributes.add("noinline")
    (lines, first, last, buffer), codec, (size, per) = function.args, form.codec, form.line_bytes
    cpu, octets = cpu_of(builder, last), byte_products.BYTES
    assert codec.integers
    by_line = np.arange(WORD * PANEL).reshape(PANEL, WORD).T.reshape(2, -1).tolist()
    with cgutils.for_range_slice(builder, first, last, INT64(codec.step)) as (k, _):
        codes = builder.add(lines, builder.udiv(builder.mul(k, INT64(size)), INT64(per)))
        for offset in range(0, codec.step * size // per, CACHE_LINE):
            tile.prefetch(builder, codes, 4 * _PREFETCH_BYTES + offset, 1)
        target = builder.add(buffer, builder.mul(builder.urem(k, INT64(RUN)), INT64(PANEL)))
        for index, halves in enumerate(step_of(cpu, codec, lines, k)):
            if as_bytes:
                zero, indices = octets(codec.integers.zero), ir.VectorType(INT32, octets.count)
                signed = [builder.sub(builder.bitcast(half, octets), zero) for half in halves]
                halves = [builder.shuffle_vector(*signed, indices(order)) for order in by_line]
            for half, own in enumerate(halves):
                place = tile.pointer(builder, target, own.type, (2 * index + half) * octets.count)
                builder.store(own, place, align=1)
    builder.ret_void()
    return function


class Runs:
    """The weights of a tile, as two vectors for each line and panel.

    Each run's sum is scaled and added to the output.
    """

    def __init__(self, form: Form, at: Tile, as_bytes: bool, group: Value, *extra: Value) -> None:
        self.form, self._codec, self._at, builder = form, form.codec, at, at.builder
        self._group, self._builder = group, builder
        self._groups = builder.sdiv(builder.add(at.at.depth, builder.sub(group, INT64(1))), group)
        size, self._lines = form.line_bytes
        # A step of the tile may be several lines, if one has no whole number of bytes.
        at.panel_step = builder.udiv(at.panel_step, INT64(self._lines))
        self.cpu, self._as_bytes = cpu_of(builder, at.at.depth), as_bytes
        self._panels = [at.stepped(at.at.lines, at.panel_step, i) for i in range(at.panels)]
        # `floats` and `integers` take any line, so longer steps are first decoded into a buffer.
        self._is_buffered, self._sources = form.codec.step > WORD, self._panels
        if self._is_buffered:
            self._codec, size = INT8, PANEL * self._lines
        self.in_a_cache_line = 1 << (CACHE_LINE * self._lines // size).bit_length() - 1  # Lines.
        self._scales, self._scale_kind, self._zeros, stats, self._stats_step = extra
        self._stats = cgutils.alloca_once_value(self._builder, stats)

    def floats(self, k: Value, panel: int) -> list[Value]:
        loads = loads_of(self._builder, self._codec, self._sources[panel], _BYTES)
        return [half for load in loads for half in self._codec.cpu_floats(self.cpu, load, k)]

    def integers(self, k: Value, panel: int) -> list[byte_products.Operand]:
        """Of four lines."""
        [halves] = step_of(self.cpu, self._codec, self._sources[panel], k)
        return [byte_products.operand(self._builder, half, self.form.is_signed) for half in halves]

    @contextmanager
    def runs(self) -> Iterator[tuple[Value, Value]]:
        """Clear the tile's output, then emit a loop that yields each run's first and last line."""
        at, builder = self._at, self._builder
        for cell in at.sums:
            builder.store(FLOATS(0.0), at.target(*cell), align=4)
        with self._spans() as span:
            yield span
            self._add_scaled()
            builder.store(builder.add(builder.load(self._stats), INT64(4 * STATS)), self._stats)

    def prefetch_ahead(self, index: Value) -> None:
        # Narrower codes always keep the core busy.
        level = 2 if self.form.codec.bits == 8 and self._at.rows <= IDLE_ROWS else 1
        for panel in () if self._is_buffered else range(self._at.panels):
            line = self._at.line_at(self._builder.udiv(index, INT64(self._lines)), panel)
            tile.prefetch(self._builder, line, _PREFETCH_BYTES, level)

    def stat(self, row: int, which: int) -> Value:
        start = self._at.stepped(self._builder.load(self._stats), self._stats_step, row)
        place = tile.pointer(self._builder, start, ir.FloatType(), 4 * which)
        return simd.emit_splat(self._builder, self._builder.load(place))

    def subtract_zeros(self, zeros: list[list[Value]]) -> None:
        """Correct the accumulators as if `zeros` had been subtracted from every code."""
        builder = self._builder
        for (row, panel, half), total in self._at.sums.items():
            terms = builder.fneg(self.stat(row, TOTAL)), zeros[panel][half], builder.load(total)
            builder.store(simd.emit_multiply_add(builder, *terms), total)

    @contextmanager
    def _spans(self) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over each group, a run at a time. Yields the first and the last."""
        at, builder = self._at, self._builder
        with cgutils.for_range(builder, self._groups) as loop:
            self._index, begin = loop.index, builder.mul(loop.index, self._group)
            end = at.minimum(builder.add(begin, self._group), at.at.depth)
            with cgutils.for_range_slice(builder, begin, end, INT64(RUN)) as (first, _):
                last = at.minimum(builder.add(first, INT64(RUN)), end)
                if self._is_buffered:
                    self._decode(first)
                yield first, last

    def _factors(self, base: Value, kind: int, panel: int) -> list[Value]:
        """Those of the group that `_spans` is in."""
        step = self._builder.mul(self._groups, self._at.at.spread)
        return load_factors(self._builder, kind, base, self._at.stepped(self._index, step, panel))

    def _decode(self, first: Value) -> None:
        """Buffer a `RUN` of lines, if one begins there. No group crosses a multiple of that."""
        builder, begin = self._builder, self._builder.and_(first, INT64(-RUN))
        last = self._at.minimum(builder.add(begin, INT64(RUN)), self._at.at.depth)
        before = builder.mul(begin, INT64(PANEL))
        decoder, self._sources = _decoder(builder.module, self.form, self._as_bytes), []
        for lines in self._panels:
            buffer = builder.ptrtoint(cgutils.alloca_once(builder, WORDS, 2 * RUN // WORD), INT64)
            with builder.if_then(builder.icmp_signed("==", begin, first)):
                builder.call(decoder, [lines, begin, last, buffer])
            self._sources.append(builder.sub(buffer, before))

    def _add_scaled(self) -> None:
        """Add the accumulators, times this group's scales, to the tile's output."""
        at, builder = self._at, self._builder
        known, panels = self.form.scale_kind, range(at.panels)
        if self.form.has_zeros:
            self.subtract_zeros([self._factors(self._zeros, ZERO_KIND, panel) for panel in panels])
        own = self.form.codec.integers
        unit = float(own.unit if own and self._is_buffered else 1)
        held = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in panels]
        for kind in FLOAT_KINDS.values() if known is None else [known]:
            with builder.if_then(builder.icmp_signed("==", self._scale_kind, INT64(kind))):
                for panel, cells in enumerate(held):
                    for half, scale in enumerate(self._factors(self._scales, kind, panel)):
                        builder.store(builder.fmul(scale, FLOATS(unit)), cells[half])
        mins = [self._factors(self._zeros, kind, panel) for panel in panels if self.form.has_mins]
        for (row, panel, half), total in at.sums.items():
            target = at.target(row, panel, half)
            scale, earlier = builder.load(held[panel][half]), builder.load(target, align=4)
            added = simd.emit_multiply_add(builder, builder.load(total), scale, earlier)
            if mins:
                minus_sum = builder.fneg(self.stat(row, TOTAL))
                added = simd.emit_multiply_add(builder, minus_sum, mins[panel][half], added)
            builder.store(added, target, align=4)

"""One span of a panel, as the tiles of the rounded product read it.

The first tile decodes it, and keeps what it decodes in a buffer that stays in L1 for the others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from cluster.codecs.base import WORD
from cluster.kernels.cpu.base import tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.byte_products import BYTES, INT8_OFFSET, Operand
from cluster.kernels.cpu.quantized.factors import NESTED, load_factors, load_inner, load_outer
from cluster.kernels.cpu.quantized.forms import ZERO_KIND, Form, words_of
from cluster.kernels.cpu.quantized.rounded_rows import SPAN, Rounding

LINES = 32  # That a tile takes in one turn of its loop.
Halves = Sequence[Value]  # A vector for each half of the panel.
# The buffer is an array of halves. This is where each of its parts begins, and its length.
_CODES, _SIGNS = 0, SPAN // WORD
_SCALES, _MINS, _OUTER, _LENGTH = (2 * SPAN // WORD + SPAN // 16 * i for i in range(4))
_FACTORS_AHEAD = 4 * SPAN  # Lines.


def _scaled_zero(form: Form) -> int | None:
    """The byte for 0, if bytes have room for codes times their inner scales.

    That saves each row a product. Without VNNI, larger bytes would cost as much in shorter runs.
    """
    assert form.codec.integers
    (largest, zero, _), kind = form.codec.integers, form.scale_kind
    if kind not in NESTED or not largest or byte_products.FORM != "VNNI":
        return None
    ends = [code * scale for code in (-zero, largest - zero) for scale in NESTED[kind].bounds]
    return -min(ends) if max(ends) - min(ends) < 256 else None


def rounding_of(form: Form) -> Rounding:
    assert form.codec.integers
    (largest, zero, _), group = form.codec.integers, min(form.group, LINES)
    run = byte_products.run_lines(max(zero, largest - zero) if largest else 128)
    if (scaled_zero := _scaled_zero(form)) is not None:
        zero = scaled_zero
    return Rounding(
        block=SPAN if form.scale_kind in NESTED else LINES,
        zero=zero if largest else INT8_OFFSET,
        run=min(run, group),
        summed=group if form.has_mins or form.has_zeros else 0,
    )


def plus(builder: IRBuilder, base: Value | int, step: Value | int, count: Value | int = 1) -> Value:
    base, step, count = (INT64(n) if isinstance(n, int) else n for n in (base, step, count))
    return builder.add(base, builder.mul(step, count))


def new_buffer(builder: IRBuilder) -> Value:
    return builder.ptrtoint(cgutils.alloca_once(builder, WORDS, 2 * _LENGTH), INT64)


class Span(NamedTuple):
    """The panel's addresses, the matrix's group, and the span's first line."""

    codes: Value
    scales: Value
    zeros: Value
    group_size: Value
    first: Value


class Weights:
    """Turns and groups count from the start of the span. A group is at most a turn long."""

    def __init__(
        self, builder: IRBuilder, form: Form, span: Span, buffer: Value, decodes: bool, keeps: bool
    ) -> None:
        assert form.codec.integers and form.scale_kind is not None
        self.form, self.group = form, min(form.group, LINES)
        self._builder, self._span, self._kind = builder, span, form.scale_kind
        self._buffer, self._decodes, self._keeps = buffer, decodes, keeps
        self._zero, self._scaled_zero = form.codec.integers.zero, _scaled_zero(form)
        self._unit = FLOATS(float(form.codec.integers.unit))

    def prefetch_factors(self, turn: Value) -> None:
        form, span, count = self.form, self._span, LINES // self.group
        group = self._group_at(plus(self._builder, _FACTORS_AHEAD // self.group, count, turn))
        bases = [span.scales, span.zeros] if form.has_mins or form.has_zeros else [span.scales]
        for base, size in zip(bases * self._decodes, form.factor_bytes, strict=False):
            for offset in range(0, count * size, CACHE_LINE):
                tile.prefetch(self._builder, plus(self._builder, base, size, group), offset, 1)

    def operands(self, turn: Value) -> Iterator[list[Operand]]:
        """Both halves' for each four lines."""
        builder, form, span = self._builder, self.form, self._span
        words = words_of(builder, form.codec, span.codes, plus(builder, span.first, LINES, turn))
        for word in range(LINES // WORD):
            halves = next(words) if self._decodes else [WORDS(0)] * 2
            if self._decodes and self._scaled_zero is not None:
                if not WORD * word % self.group:
                    group = plus(builder, WORD * word // self.group, LINES // self.group, turn)
                    scales = self._inner(span.scales, group)
                halves = list(map(self._scaled, halves, scales))
            own = [byte_products.operand(builder, half, form.is_signed) for half in halves]
            index, (unsigned, signs) = (
                plus(builder, word, LINES // WORD, turn),
                zip(*own, strict=True),
            )
            if signs[0] is not None:
                signs = tuple(self._held(_SIGNS, index, signs.__iter__, BYTES))
            yield list(zip(self._held(_CODES, index, unsigned.__iter__, WORDS), signs, strict=True))

    # Plain factors.

    def scales(self, group: Value) -> Halves:
        def decode() -> Halves:
            return [self._builder.fmul(half, self._unit) for half in self._scales(group)]

        return self._held(_SCALES, group, decode, FLOATS)

    def mins(self, group: Value) -> Halves:
        """A zero point makes one too."""
        builder, form = self._builder, self.form

        def decode() -> Halves:
            kind = self._kind if form.has_mins else ZERO_KIND
            own = load_factors(builder, kind, self._span.zeros, self._group_at(group))
            return own if form.has_mins else list(map(builder.fmul, own, self._scales(group)))

        return self._held(_MINS, group, decode, FLOATS)

    # Nested factors, whose block is the span.

    def inner_scales(self, group: Value) -> Sequence[Value | None]:
        """None for a half whose operands are scaled already."""
        if self._scaled_zero is not None:
            return None, None

        def decode() -> Halves:
            halves = self._inner(self._span.scales, group)
            return [byte_products.multiplier(self._builder, half) for half in halves]

        return self._held(_SCALES, group, decode, WORDS)

    def inner_mins(self, pair: Value) -> Halves:
        """Those of two groups, in the halves of each word."""

        def decode() -> Halves:
            both = (self._inner(self._span.zeros, plus(self._builder, i, 2, pair)) for i in (0, 1))
            return list(map(partial(byte_products.paired, self._builder), *both))

        return self._held(_MINS, pair, decode, WORDS)

    def outer_scales(self) -> Halves:
        def decode() -> Halves:
            return [self._builder.fmul(half, self._unit) for half in self._outer(self._span.scales)]

        return self._held(_OUTER, INT64(0), decode, FLOATS)

    def outer_mins(self) -> Halves:
        return self._held(_OUTER, INT64(1), partial(self._outer, self._span.zeros), FLOATS)

    def _held(
        self, part: int, index: Value, decode: Callable[[], Iterable[Value]], vector: ir.Type
    ) -> Halves:
        builder = self._builder
        start = plus(builder, self._buffer, 8 * LANES, plus(builder, part, index))
        places = [tile.pointer(builder, start, vector, 4 * LANES * half) for half in range(2)]
        if not self._decodes:
            return [builder.load(place) for place in places]
        halves = list(decode())
        for half, place in zip(halves * self._keeps, places, strict=False):
            builder.store(builder.bitcast(half, vector), place)
        return halves

    def _scaled(self, codes: Value, scale: Value) -> Value:
        """All four bytes at once. Each result fits in its own, so no carry is left over."""
        builder, ones = self._builder, WORDS(0x01010101)
        centred = builder.sub(codes, builder.mul(WORDS(self._zero), ones))
        return builder.add(builder.mul(centred, scale), builder.mul(WORDS(self._scaled_zero), ones))

    def _scales(self, group: Value) -> Halves:
        return load_factors(self._builder, self._kind, self._span.scales, self._group_at(group))

    def _inner(self, base: Value, group: Value) -> Halves:
        return load_inner(self._builder, self._kind, base, self._block(), group)

    def _outer(self, base: Value) -> Halves:
        return load_outer(self._builder, self._kind, base, self._block())

    def _block(self) -> Value:
        return self._builder.udiv(self._span.first, INT64(SPAN))

    def _group_at(self, group: Value) -> Value:
        """The panel's own group, which may be longer."""
        builder, span = self._builder, self._span
        is_known = self._kind in NESTED or self.form.group != LINES
        size = INT32(self.form.group) if is_known else builder.trunc(span.group_size, INT32)
        line = builder.trunc(plus(builder, span.first, self.group, group), INT32)
        return builder.zext(builder.udiv(line, size), INT64)

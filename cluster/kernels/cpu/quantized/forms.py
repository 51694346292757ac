"""What a quantized routine is compiled for, and how it reads a panel's codes.

A panel has its lanes side by side: one byte of each in turn or, to be read as integers, one word.
Of two columns in a lane, the second is `LANES` further on.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from cluster.codecs.base import Codec, Cpu
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, INT64, PANEL
from cluster.kernels.cpu.quantized import lookups
from cluster.kernels.cpu.quantized.factors import FLOAT16, group_bytes

ZERO_KIND = FLOAT16
_LINES = 32  # `words_of` decodes so many.
_VECTORS = {torch.int16: ir.VectorType(ir.IntType(16), LANES), torch.int32: WORDS}
_VECTORS[torch.float32] = FLOATS
if simd.WIDENS_FLOAT16:
    _VECTORS[torch.float16] = ir.VectorType(ir.HalfType(), LANES)


class Form(NamedTuple):
    codec: Codec
    scale_kind: int | None = None  # None is any float, as the matrix says.
    has_zeros: bool = False
    has_mins: bool = False  # They are where the zero points would be.
    group: int = 32  # For rounded products: 16, 256, or 32 for any multiple of that.

    def register(self) -> str:
        """Its name in `FORMS`. Numba caches a routine only if it closes over such plain values."""
        codec, *numbers = self
        name = "_".join(map(str, [codec.__module__, codec.name, *numbers]))
        FORMS[name] = self
        return name

    @property
    def is_signed(self) -> bool:
        return bool(self.codec.integers and not self.codec.integers.largest)

    @property
    def line_bytes(self) -> tuple[int, int]:
        """A panel's bytes for some lines of codes, and how many lines that is."""
        return (PANEL * self.codec.bits / 8).as_integer_ratio()

    @property
    def factor_bytes(self) -> tuple[int, int]:
        """A panel's scales for a group, or 0 if unknown. Then its zero points or mins."""
        scales = 0 if self.scale_kind is None else group_bytes(self.scale_kind)
        return scales, scales if self.has_mins else group_bytes(ZERO_KIND)


FORMS: dict[str, Form] = {}


def cpu_of(builder: IRBuilder, depth: Value) -> Cpu:
    """`depth` is any number of lines that is not a constant."""

    def splat(number: Value) -> Value:
        return simd.emit_splat(builder, builder.trunc(number, INT32))

    def opaque(value: int) -> Value:
        return splat(builder.add(builder.lshr(depth, INT64(40)), INT64(value)))

    own = lookups.looked_up, lookups.grid_words
    return Cpu(builder, _VECTORS, opaque, splat, *(partial(emit, builder) for emit in own))


def loads_of(
    builder: IRBuilder, codec: Codec, lines: Value, vector: ir.VectorType
) -> list[partial[Value]]:
    """One for each vector of lanes in the panel at `lines`."""
    lanes, size = PANEL // codec.columns, vector.element.width // 8

    def load(lane: int, offset: Value) -> Value:
        line = builder.add(lines, builder.mul(offset, INT64(lanes)))
        return builder.load(tile.pointer(builder, line, vector, lane * size), align=size)

    return [partial(load, lane) for lane in range(0, lanes, LANES)]


def step_of(cpu: Cpu, codec: Codec, lines: Value, k: Value) -> Iterator[list[Value]]:
    """The two halves' words, for one step of the codec."""
    own = [codec.cpu_integers(cpu, load, k) for load in loads_of(cpu.builder, codec, lines, WORDS)]
    for columns in zip(*own, strict=True):
        yield [words for column in columns for words in column]


def words_of(builder: IRBuilder, codec: Codec, lines: Value, first: Value) -> Iterator[list[Value]]:
    """Both halves' integers for each four of the 32 lines from `first`, a multiple of that."""
    for offset in range(0, _LINES, codec.step):
        yield from step_of(cpu_of(builder, first), codec, lines, builder.add(first, INT64(offset)))

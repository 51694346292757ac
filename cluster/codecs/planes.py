"""Codes of any width, split into planes of 8, 4, 2 and 1 bits, so that none straddles a byte."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from cluster.codecs.base import WORD, Codec, Cpu, Integers, fields_of
from cluster.codecs.integers import INT8

if TYPE_CHECKING:
    from cluster.codecs.base import IRBuilder, Load, Value
    from cluster.codecs.gpu import as_bytes, as_floats, move, plane_fields, tl

STEP = 32  # The weights that a CPU decodes at once.
_MOST_UNSIGNED = 128  # AVX2's products of larger bytes would saturate.


@dataclass(frozen=True)
class Plane:
    """Some bits of every `per`th code. They are ordered as `fields_of` reads them."""

    position: int  # Of its lowest bit, in a code.
    bits: int
    per: int
    start: int = 0  # In a pack.

    @property
    def run(self) -> int:
        return max(WORD, STEP // self.per * self.bits // 8)

    @property
    def weights(self) -> int:
        """In a run."""
        return self.run * 8 // self.bits * self.per


def planes_of(bits: int, per: int) -> list[Plane]:
    return [Plane(bits & -2 * width, width, per) for width in (8, 4, 2, 1) if bits & width]


def bytes_of(byte: int) -> int:
    """The word that has it four times, as a signed number."""
    return int.from_bytes([byte] * WORD, "little", signed=True)


def shifted(builder: IRBuilder, words: Value, up: int) -> Value:
    return (builder.shl if up > 0 else builder.lshr)(words, words.type(abs(up))) if up else words


def merged(builder: IRBuilder, mask: int, inside: Value, outside: Value) -> Value:
    kept = builder.and_(inside, inside.type(mask)), builder.and_(outside, outside.type(~mask))
    return builder.or_(*kept)


@dataclass(frozen=True, repr=False)
class Planes(Codec):
    """A code's value is `levels[code] * unit`. A lane is packs of `span` codes, plane by plane."""

    levels: Sequence[int]  # A power of two of them. More than 16 must be consecutive.
    unit: float = 1.0

    step = STEP

    def _planes(self) -> list[Plane]:
        return planes_of(len(self.levels).bit_length() - 1, 1)

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        sizes = [0, *(self.span // plane.per * plane.bits // 8 for plane in self._planes())]
        return tuple(replace(p, start=sum(sizes[: i + 1])) for i, p in enumerate(self._planes()))

    @cached_property
    def span(self) -> int:
        return max(plane.weights for plane in self._planes())

    @cached_property
    def bits(self) -> float:  # type: ignore[override]
        return sum(plane.bits / plane.per for plane in self._planes())

    @cached_property
    def pack_bytes(self) -> int:
        return self.lane_bytes(self.span)

    @cached_property
    def lowest(self) -> int:
        return min(self.levels)

    @cached_property
    def integers(self) -> Integers:  # type: ignore[override]
        largest = max(self.levels) - self.lowest
        if largest > _MOST_UNSIGNED:
            return Integers(None, 0, self.unit)
        return Integers(largest, -self.lowest, self.unit)

    @property
    def level_bytes(self) -> list[int]:
        """As `integers` describes them."""
        return [level + self.integers.zero for level in self.levels]

    @cached_property
    def table(self) -> np.ndarray:  # type: ignore[override]
        """Levels above the `lowest`, by code and by place among the weights that share one."""
        return (np.array(self.levels)[:, None] - self.lowest).astype(np.uint8)

    @cached_property
    def is_consecutive(self) -> bool:
        """Then a code is its own integer."""
        return bool((np.diff(self.levels) == 1).all())

    def fitting(self, depth: int) -> Codec:
        if not depth % self.span:
            return self
        return INT8 if depth % STEP else Planes(self.levels)

    def pack(self, *columns: torch.Tensor) -> torch.Tensor:
        packs, parts = columns[0].unflatten(-1, (-1, self.span)), []
        for plane in self.planes:
            own = (packs[..., :: plane.per] >> plane.position).byte() & (1 << plane.bits) - 1
            first, *rest = own.unflatten(-1, (-1, 8 // plane.bits, plane.run)).unbind(-2)
            parts.append(sum((f << plane.bits * i for i, f in enumerate(rest, 1)), first))
        return torch.cat([part.flatten(-2) for part in parts], -1).flatten(-2)

    def unpack(self, lanes: np.ndarray, column: np.ndarray) -> np.ndarray:
        packs = lanes.reshape(-1, self.pack_bytes)
        codes = np.zeros((len(packs), self.span), np.int16)
        parts = np.split(packs, [plane.start for plane in self.planes[1:]], 1)
        for plane, part in zip(self.planes, parts, strict=True):
            own = fields_of(part, plane.bits, plane.run).astype(np.int16) << plane.position
            codes |= own.repeat(plane.per, 1) if plane.per > 1 else own
        return codes.reshape(len(lanes), lanes.shape[1] // self.pack_bytes * self.span)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        places = np.arange(codes.shape[-1]) % self.table.shape[1]
        return (self.table[codes, places] + np.float32(self.lowest)) * np.float32(self.unit)

    def cpu_integers(self, cpu: Cpu, load: Load, k: Value) -> Iterator[list[Value]]:
        for codes in self._joined(cpu, load, k, self.planes):
            if self.is_consecutive:
                yield [cpu.builder.and_(codes, codes.type(bytes_of(len(self.levels) - 1)))]
            else:
                yield [cpu.looked_up(self.level_bytes, codes)]

    def _joined(
        self, cpu: Cpu, load: Load, k: Value, planes: Sequence[Plane], lower: int = 0
    ) -> Iterator[Value]:
        """Words of four codes' bits in those planes, from bit `lower` on. Others are arbitrary."""
        own = (self._fields(cpu, load, k, plane, plane.position - lower) for plane in planes)
        for codes, *rest in zip(*own, strict=True):
            for plane, more in zip(planes[1:], rest, strict=True):
                codes = merged(
                    cpu.builder, bytes_of((1 << plane.position - lower) - 1), codes, more
                )
            yield codes

    def _fields(self, cpu: Cpu, load: Load, k: Value, plane: Plane, to: int) -> Iterator[Value]:
        """Words of a step's fields in a plane, each moved to bit `to` of its byte."""
        builder, number = cpu.builder, k.type
        pack, inside = builder.udiv(k, number(self.span)), builder.urem(k, number(self.span))
        run = builder.mul(builder.udiv(inside, number(plane.weights)), number(plane.run))
        start, words = builder.add(builder.mul(pack, number(self.pack_bytes)), run), {}
        for item in range(0, STEP // plane.per, WORD):
            field, offset = divmod(item, plane.run)
            if offset not in words:
                words[offset] = load(builder.add(start, number(plane.start + offset)))
                if (steps := plane.weights // STEP) > 1:  # They share the run's bytes.
                    step = builder.urem(builder.udiv(k, number(STEP)), number(steps))
                    shift = cpu.splat(builder.mul(step, number(8 // steps)))
                    words[offset] = builder.lshr(words[offset], shift)
            yield shifted(builder, words[offset], to - field * plane.bits)

    def gpu_bytes(
        self, lanes: tl.tensor, first: tl.tensor, COUNT: int, depth: tl.tensor, present: tl.tensor,
        table: tl.tensor,
    ) -> tl.tensor:  # fmt: skip
        offsets, words = 4 * tl.arange(0, COUNT // 4)[None, :], 0
        present &= first < depth if self.step >= COUNT else first + offsets < depth
        for index in tl.static_range(len(self.planes)):
            fields = plane_fields(self, self.planes[index], lanes, first, offsets, present)
            words = words | fields << self.planes[index].position
        codes = as_bytes(words)
        return codes if self.is_consecutive else tl.load(table + codes.to(tl.int32))

    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        raised = as_floats(move(packed, 0, 0xFF, 1, 0x6400), True, DTYPE)  # By 1024.
        return (raised - (1024 - self.lowest)) * self.unit

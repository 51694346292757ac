"""FP8 and FP4 codes. Their bits are moved into a wider float, whose exponent has another bias."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch

from cluster.codecs.base import Codec, Cpu, Integers, Nibbles

if TYPE_CHECKING:
    from cluster.codecs.base import Load, Value
    from cluster.codecs.gpu import as_floats, move, tl


class _Float(Codec):
    exponent: ClassVar[int]  # Its bits.

    def cpu_floats(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        builder, floats, half = cpu.builder, cpu.vectors[torch.float32], cpu.vectors.get(torch.half)
        whole = cpu.vectors[torch.int16 if half else torch.int32]
        (width, exponent), own = (16, 5) if half else (32, 8), int(self.bits)
        kept = (1 << own - 1) - 1 << width - own - exponent + self.exponent
        packed, values = builder.zext(load(k), whole), []
        for top in range(own, 9, own):
            bits = builder.shl(packed, whole(width - top))
            bits = builder.ashr(bits, whole(exponent - self.exponent))
            bits = builder.and_(bits, whole(kept - (1 << width - 1)))
            wide = builder.bitcast(bits, half or floats)
            values.append(builder.fpext(wide, floats) if half else self._rebiased(cpu, wide, 127))
        return values

    def cpu_sums(self, cpu: Cpu, sums: list[Value]) -> list[Value]:
        return [self._rebiased(cpu, s, 15) for s in sums] if torch.half in cpu.vectors else sums

    def _rebiased(self, cpu: Cpu, values: Value, bias: int) -> Value:
        return cpu.builder.fmul(values, values.type(2.0 ** (bias + 1 - 2 ** (self.exponent - 1))))


class _E4M3(_Float):
    exponent, table = 4, torch.arange(256).byte().view(torch.float8_e4m3fn).float().numpy()

    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        HALF: tl.constexpr = tl.float16 == DTYPE
        sign = move(packed, 0, 0x80, 1 << 8, 0)
        bits = move(packed, 0, 0x7F, 1 << (7 if HALF else 4), sign)
        # Adding 1 carries only for the NaN code. That carry fills the rest of the exponent.
        bits = move(move(packed, 0, 0x7F, 2, 2), 0, 0x100, 0x40 if HALF else 0x78, bits)
        return as_floats(bits, HALF, DTYPE) * 2.0 ** ((15 if HALF else 127) - 7)


class _E5M2(_Float):
    exponent, table = 5, torch.arange(256).byte().view(torch.float8_e5m2).float().numpy()

    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        return as_floats(move(packed, 0, 0xFF, 1 << 8, 0), True, DTYPE)  # A float16's top byte.


class _E2M1(Nibbles, _Float):
    exponent, table = 2, np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
    integers = Integers(24, zero=12, unit=0.5)

    def _cpu_integers(self, cpu: Cpu, codes: Value) -> Value:
        table = [int(value / self.integers.unit) + self.integers.zero for value in self.table]
        return cpu.looked_up(table, codes)

    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        HALF: tl.constexpr = tl.float16 == DTYPE
        sign = move(packed, SHIFT, 0x8, 1 << 12, 0)
        bits = move(packed, SHIFT, 0x7, 1 << (9 if HALF else 6), sign)
        return as_floats(bits, HALF, DTYPE) * 2.0 ** ((15 if HALF else 127) - 1)


E4M3, E5M2, E2M1 = _E4M3(), _E5M2(), _E2M1()

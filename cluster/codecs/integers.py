"""Signed codes of 8 bits, and codes of 4 bits from 0 to 15 or from -8 to 7."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from cluster.codecs.base import Codec, Cpu, Integers, Nibbles

if TYPE_CHECKING:
    from cluster.codecs.base import Load, Value
    from cluster.codecs.gpu import as_floats, move, tl


class Int8(Codec):
    table = np.arange(256).astype(np.int8).astype(np.float32)
    integers, takes_a_register = Integers(None), False

    def cpu_floats(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        words = cpu.builder.sext(load(k), cpu.vectors[torch.int32])
        return [cpu.builder.sitofp(words, cpu.vectors[torch.float32])]

    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        # 0x6400 is 1024, whose lowest bit is worth 1. bfloat16 would have too few bits.
        return as_floats(move(packed, 0, 0xFF, 1, 0x6400 + 128), True, DTYPE) - (1024 + 128)


class Int4(Nibbles):
    table, integers = np.arange(16, dtype=np.float32), Integers(15)

    def cpu_floats(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        """The second is the whole byte. LLVM would widen twice for a mask that it knows."""
        both = cpu.builder.zext(load(k), cpu.vectors[torch.int32])
        low = cpu.builder.and_(both, cpu.opaque(15))
        zero = self.integers.zero
        centred = cpu.builder.sub(low, low.type(zero)), cpu.builder.sub(both, low.type(17 * zero))
        return [cpu.builder.sitofp(words, cpu.vectors[torch.float32]) for words in centred]

    def cpu_sums(self, cpu: Cpu, sums: list[Value]) -> list[Value]:
        low, both = sums
        return [low, cpu.builder.fmul(cpu.builder.fsub(both, low), low.type(1 / 16))]

    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        HALF: tl.constexpr = tl.float16 == DTYPE
        bits = move(packed, SHIFT, 0xF, 1, 0x6400 if HALF else 0x4300)
        return as_floats(bits, HALF, DTYPE) - ((1024 if HALF else 128) + self.integers.zero)


class CentredInt4(Int4):
    table, integers = Int4.table - 8, Integers(15, zero=8)


INT8, INT4, CENTRED_INT4 = Int8(), Int4(), CentredInt4()

"""What a codec tells the kernels. Importing one imports no compiler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    import triton.language as tl
    from llvmlite.ir import IRBuilder, Value, VectorType

    Load = Callable[[Value], Value]  # From an offset in a lane to a vector, with each lane's.


class Cpu(NamedTuple):
    """What a codec emits LLVM's IR with."""

    builder: IRBuilder
    vectors: Mapping[torch.dtype, VectorType]  # With float16 only if the processor converts it.
    opaque: Callable[[int], Value]  # A vector of words, whose value LLVM does not know.
    looked_up: Callable[[list[int], Value], Value]  # Takes 16 bytes, and words of indices.


class Integers(NamedTuple):
    """A code's value is `(byte - zero) * unit`."""

    largest: int | None  # None if the bytes are signed.
    zero: int = 0
    unit: float = 1.0


@dataclass(frozen=True)
class Codec(ABC):
    """A lane is the bytes that hold `columns` columns' codes, in any order that the codec likes.

    Values are before any zero point and scale. `k` is an index along the depth. The methods here
    suit a byte for each `k`.
    """

    bits: ClassVar[float] = 8  # For each weight, in quarters at the finest.
    columns: ClassVar[int] = 1  # Or 2.
    table: ClassVar[np.ndarray]  # What `decode` looks codes up in. A GPU gets a copy.
    integers: ClassVar[Integers | None] = None  # If it has them, inputs may be rounded.
    takes_a_register: ClassVar[bool] = True  # For a mask, in `cpu_floats`.

    def lane_bytes(self, depth: int) -> int:
        return int(depth * self.columns * self.bits) // 8

    def pack(self, *columns: torch.Tensor) -> torch.Tensor:
        """Lanes, from each of their columns' codes, which have a byte for each weight."""
        return columns[0]

    def unpack(self, lanes: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The codes of that column of each lane."""
        return lanes

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """To float32. This is the reference for every kernel."""
        return self.table.take(codes)

    @abstractmethod
    def cpu_floats(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        """A vector of float32 values for each column. `load` gives a byte of each lane."""

    def cpu_sums(self, cpu: Cpu, sums: list[Value]) -> list[Value]:
        """Correct the sums of two such vectors' products, where that is cheaper than each value."""
        return sums

    def cpu_integers(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        """For each column, words of four `integers` from `k` on. `load` gives aligned words."""
        return [load(k)]

    # These two are written in Triton, and compiled by `gpu.jitted`.

    @staticmethod
    def gpu_bytes(lanes: tl.tensor, k: tl.tensor, mask: tl.tensor, table: tl.tensor) -> tl.tensor:
        """A byte for each lane and `k`. With two columns, the first has its low half."""
        return tl.load(lanes + k, mask, 0)

    @staticmethod
    @abstractmethod
    def gpu_values(packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        """The exact values of what begins at bit `SHIFT` of those bytes."""


class Nibbles(Codec):
    """Two columns share each byte, so both of its halves multiply the same input."""

    bits, columns = 4, 2

    def pack(self, *columns: torch.Tensor) -> torch.Tensor:
        return columns[0] | columns[1] << 4

    def unpack(self, lanes: np.ndarray, column: np.ndarray) -> np.ndarray:
        return np.where(column, lanes >> 4, lanes & 15)

    def cpu_integers(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        halves = (words := load(k)), cpu.builder.lshr(words, words.type(4))
        return [cpu.builder.and_(half, words.type(0x0F0F0F0F)) for half in halves]

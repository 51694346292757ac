"""What a codec tells the kernels. Importing one imports no compiler."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    import triton.language as tl
    from llvmlite.ir import IRBuilder, Value, VectorType

    Load = Callable[[Value], Value]  # From an offset in a lane to a vector, with each lane's.

WORD = 4  # Its bytes.


class Cpu(NamedTuple):
    """What a codec emits LLVM's IR with."""

    builder: IRBuilder
    vectors: Mapping[torch.dtype, VectorType]  # With float16 only if the processor converts it.
    opaque: Callable[[int], Value]  # A vector of words, whose value LLVM does not know.
    splat: Callable[[Value], Value]  # From an offset or an index to a vector of words.
    # These two are described in `kernels/cpu/quantized/lookups.py`.
    looked_up: Callable[[list[int], Value], Value]
    grid_words: Callable[..., Iterator[Value]]


class Integers(NamedTuple):
    """A code's value is `(byte - zero) * unit`."""

    largest: int | None  # None if the bytes are signed.
    zero: int = 0
    unit: float = 1.0


def fields_of(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes of a row give the lowest field of every byte, then the next, and so on."""
    runs = data.reshape(len(data), data.shape[1] // run, run)
    planes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, 2).reshape(len(data), data.shape[1] * 8 // bits)


@dataclass(frozen=True, repr=False)
class Codec(ABC):
    """A lane is the bytes that hold `columns` columns' codes, in any order that the codec likes.

    Values are before any zero point and scale. `k` is an index along the depth. The methods here
    suit a byte for each `k`.
    """

    bits: ClassVar[float] = 8  # For each weight, in eighths at the finest.
    columns: ClassVar[int] = 1  # Or 2.
    step: ClassVar[int] = WORD  # The weights of a column that `cpu_integers` decodes at once.
    table: ClassVar[np.ndarray]  # What `decode` looks codes up in. A GPU gets a copy.
    integers: ClassVar[Integers | None] = None  # If it has them, inputs may be rounded.
    takes_a_register: ClassVar[bool] = True  # For a mask, in `cpu_floats`.

    @cached_property
    def name(self) -> str:
        """Compiled kernels are cached by it, so it covers tables that come from another package."""
        own = f"_{zlib.crc32(repr(astuple(self)).encode()):x}" if astuple(self) else ""
        return type(self).__name__ + own

    def __repr__(self) -> str:
        return f"{self.name}()"

    def fitting(self, depth: int) -> Codec:
        """This codec or, if `depth` would end within its packs, one with all its integers."""
        return self

    def lane_bytes(self, depth: int) -> int:
        return int(depth * self.columns * self.bits) // 8

    def pack(self, *columns: torch.Tensor) -> torch.Tensor:
        """Lanes, from each of their columns' codes, which have a number for each weight."""
        return columns[0]

    def unpack(self, lanes: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The codes of that column of each lane."""
        return lanes

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """To float32. This is the reference for every kernel."""
        return self.table.take(codes)

    def cpu_floats(self, cpu: Cpu, load: Load, k: Value) -> list[Value]:
        """A vector of float32 values for each column. `load` gives a byte of each lane.

        A codec whose `step` is longer than a word needs only `cpu_integers`.
        """
        raise NotImplementedError

    def cpu_sums(self, cpu: Cpu, sums: list[Value]) -> list[Value]:
        """Correct the sums of two such vectors' products, where that is cheaper than each value."""
        return sums

    def cpu_integers(self, cpu: Cpu, load: Load, k: Value) -> Iterator[list[Value]]:
        """Each column's words of four `integers`, for the `step` that begins at `k`.

        `load` gives aligned words. A word's instructions are emitted as it is asked for. A step
        that is longer than a word may leave work for the next, so a loop takes them in order.
        """
        yield [load(k)]

    # These two are written in Triton, and compiled by `gpu.jitted`.

    def gpu_bytes(
        self, lanes: tl.tensor, first: tl.tensor, COUNT: int, depth: tl.tensor, present: tl.tensor,
        table: tl.tensor,
    ) -> tl.tensor:  # fmt: skip
        """`COUNT` bytes of each `present` lane. With two columns, the first has the low halves."""
        k = first + tl.arange(0, COUNT)[None, :]
        return tl.load(lanes + k, present & (k < depth), 0)

    @abstractmethod
    def gpu_values(self, packed: tl.tensor, SHIFT: int, DTYPE: tl.dtype) -> tl.tensor:
        """The exact values of what begins at bit `SHIFT` of those bytes."""


class Nibbles(Codec):
    """Two columns share each byte, so both of its halves multiply the same input."""

    bits, columns = 4, 2

    def pack(self, *columns: torch.Tensor) -> torch.Tensor:
        return columns[0] | columns[1] << 4

    def unpack(self, lanes: np.ndarray, column: np.ndarray) -> np.ndarray:
        return np.where(column, lanes >> 4, lanes & 15)

    def cpu_integers(self, cpu: Cpu, load: Load, k: Value) -> Iterator[list[Value]]:
        halves = (words := load(k)), cpu.builder.lshr(words, words.type(4))
        yield [self._cpu_integers(cpu, half) for half in halves]

    def _cpu_integers(self, cpu: Cpu, codes: Value) -> Value:
        """From the low half of each byte."""
        return cpu.builder.and_(codes, codes.type(0x0F0F0F0F))

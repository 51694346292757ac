"""The form in which all kernels take quantized weights, whatever the checkpoint's layout."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from cluster.codecs.base import Codec, fields_of

BLOCK = 256  # The weights whose groups share the outer level of a nested scale.


_POWERS = np.ldexp(1.0, np.arange(255) - 127)
_E4M3 = torch.arange(127).byte().view(torch.float8_e4m3fn).float().tolist()


class Coding(enum.IntEnum):
    """How scales are held, where their dtype does not say it all."""

    PLAIN = 0
    NIBBLES = 1  # Nested, with two groups' multiples in a byte. The first is the low half.
    ODD_NIBBLES = 2  # The same, where `n` stands for `2 * n + 1`.
    E8M0 = 3  # A byte is a float32's exponent.
    UE4M3 = 4  # A byte is an FP8 whose sign is ignored, as ggml reads it.
    SIX_BITS = 5  # Nested, with a byte for each multiple, which is from -32 to 31.

    @property
    def has_nibbles(self) -> bool:
        return self in (Coding.NIBBLES, Coding.ODD_NIBBLES)


_BYTE_SCALES = {
    Coding.E8M0: np.array([*_POWERS, np.inf], np.float32),
    Coding.UE4M3: np.array([*_E4M3, 0, *_E4M3, 480], np.float32),
}


class Scheme(NamedTuple):
    """A weight is `(code value - zero) * scale - min`. Each `group` weights share those three.

    It has zero points, or mins, or neither. Mins are held as the scales are.

    Scales in int8 are nested, as in GGUF's K-quants. Each `BLOCK` weights then have the two bytes
    of a float16, followed by each group's multiple of it.
    """

    codec: Codec
    group: int  # Group size along the depth (input features). The last group may be shorter.
    scale_dtype: torch.dtype  # bfloat16, float16, float32, int8, or uint8 with a `coding`.
    has_zeros: bool = False
    has_gains: bool = False  # A second scale for each column, which lets the first stay in 16 bits.
    has_mins: bool = False
    coding: Coding = Coding.PLAIN

    @property
    def is_nested(self) -> bool:
        return self.scale_dtype == torch.int8

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)

    def scale_count(self, depth: int) -> int:
        """The values of `scale_dtype` that hold one column's scales."""
        inner = self.groups(depth) // (1 + self.coding.has_nibbles)
        return inner + self.is_nested * 2 * (depth // BLOCK)

    def column_bytes(self, depth: int) -> int:
        scales = self.scale_count(depth) * self.scale_dtype.itemsize * (1 + self.has_mins)
        rest = 2 * self.groups(depth) * self.has_zeros + 4 * self.has_gains
        return math.ceil(depth * self.codec.bits / 8) + scales + rest

    def by_group(self, factors: torch.Tensor) -> torch.Tensor:
        """Scales or mins, as a float32 for each column and group."""
        if self.coding in _BYTE_SCALES:
            return torch.from_numpy(_BYTE_SCALES[self.coding].take(factors.numpy()))
        if not self.is_nested:
            return factors.float()
        outer, inner = np.split(factors.numpy().reshape(-1, self.scale_count(BLOCK)), [2], 1)
        if self.coding.has_nibbles:
            inner = fields_of(inner, 4, 1)
        if self.coding == Coding.ODD_NIBBLES:
            inner = 2 * inner + 1
        values = np.ascontiguousarray(outer).view(np.float16).astype(np.float32) * inner
        groups = factors.shape[1] // self.scale_count(BLOCK) * inner.shape[1]
        return torch.from_numpy(values.reshape(len(factors), groups))


class QuantizedWeight(NamedTuple):
    """A piece of a matrix, with a code for each weight. They are packed when it is written."""

    codes: torch.Tensor  # [columns, depth], in uint8 or, for longer codes, int16
    scales: torch.Tensor  # [columns, scale count]
    zeros: torch.Tensor | None = None  # float16 [columns, groups]
    gains: torch.Tensor | None = None  # float32 [columns]
    mins: torch.Tensor | None = None  # As `scales`.

    def widened(self, scheme: Scheme) -> torch.Tensor:
        """Dequantize to float32. This is the reference for every kernel."""
        values = torch.from_numpy(scheme.codec.decode(self.codes.cpu().numpy()))
        values, groups = values.to(self.codes.device), torch.arange(values.shape[1]) // scheme.group
        if self.zeros is not None:
            values -= self.zeros[:, groups].float()
        scales = scheme.by_group(self.scales)
        values *= (scales if self.gains is None else scales * self.gains[:, None])[:, groups]
        return values if self.mins is None else values - scheme.by_group(self.mins)[:, groups]

    def narrowed(self, whole: Scheme, depth: slice, part: Scheme) -> "QuantizedWeight":
        """Some of the depth. The scheme of that `part` may have other groups, scales and codes."""
        owners = torch.arange(depth.start, depth.stop, part.group) // whole.group

        def own(factors: torch.Tensor) -> torch.Tensor:
            if part.is_nested:
                return factors[:, part.scale_count(depth.start) : part.scale_count(depth.stop)]
            is_widened = part.scale_dtype != whole.scale_dtype
            return (whole.by_group(factors) if is_widened else factors)[:, owners]

        zeros, mins = (None if f is None else own(f) for f in (self.zeros, self.mins))
        codes, scales = self.codes, own(self.scales)
        if part.codec != whole.codec:
            assert whole.codec.integers
            own_codes = np.arange(len(part.codec.table))
            unit, levels = whole.codec.integers.unit, part.codec.decode(own_codes)
            by_level = np.zeros(256, np.uint8)
            by_level[levels.astype(np.int8)] = own_codes
            integers = (whole.codec.decode(codes.numpy()) / unit).astype(np.int8)
            codes, scales = torch.from_numpy(by_level[integers]), scales * unit
        return QuantizedWeight(codes[:, depth].contiguous(), scales, zeros, self.gains, mins)

    def unpacked(self) -> "QuantizedWeight":
        return self


class BlockType(NamedTuple):
    """How a file holds a row: as blocks that have both codes and scales."""

    scheme: Scheme
    weights: int
    sizes: tuple[int, ...]  # Of a block's fields, in bytes.
    # From those fields to codes, scales and any mins. All have a row for each block, and a factor
    # is given as its bytes.
    decode: Callable[..., tuple[np.ndarray, ...]]

    def unpacked(self, rows: np.ndarray) -> QuantizedWeight:
        blocks = rows.reshape(-1, sum(self.sizes))
        decoded = self.decode(*np.split(blocks, np.cumsum(self.sizes[:-1]), 1))
        codes, *factors = (torch.from_numpy(np.array(f).reshape(len(rows), -1)) for f in decoded)
        scales, *mins = (f.view(self.scheme.scale_dtype) for f in factors)
        return QuantizedWeight(codes, scales, None, None, *mins)


class Blocks(NamedTuple):
    """A piece that is still the file's bytes, which a CPU's matrix repacks without unpacking."""

    kind: BlockType
    rows: np.ndarray
    gains: torch.Tensor | None = None

    def unpacked(self) -> QuantizedWeight:
        return self.kind.unpacked(self.rows)._replace(gains=self.gains)

    def widened(self, scheme: Scheme) -> torch.Tensor:
        return self.unpacked().widened(scheme)


Piece = QuantizedWeight | Blocks

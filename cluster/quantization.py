"""The form in which all kernels take quantized weights, whatever the checkpoint's layout."""

import math
from typing import NamedTuple

import torch

from cluster.codecs.base import Codec

BLOCK = 256  # The weights whose groups share the outer level of a nested scale.


class Scheme(NamedTuple):
    """A weight is `(code value - zero) * scale - min`. Each `group` weights share those three.

    It has zero points, or mins, or neither. Mins are held as the scales are.

    Scales in int8 are nested, as in GGUF's K-quants. Each `BLOCK` weights then have the two bytes
    of a float16, followed by each group's multiple of it.
    """

    codec: Codec
    group: int  # Group size along the depth (input features). The last group may be shorter.
    scale_dtype: torch.dtype  # bfloat16, float16, float32 or int8.
    has_zeros: bool = False
    has_gains: bool = False  # A second scale for each column, which lets the first stay in 16 bits.
    has_mins: bool = False

    @property
    def is_nested(self) -> bool:
        return self.scale_dtype == torch.int8

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)

    def scale_count(self, depth: int) -> int:
        """The values of `scale_dtype` that hold one column's scales."""
        return self.groups(depth) + self.is_nested * 2 * (depth // BLOCK)

    def column_bytes(self, depth: int) -> int:
        scales = self.scale_count(depth) * self.scale_dtype.itemsize * (1 + self.has_mins)
        rest = 2 * self.groups(depth) * self.has_zeros + 4 * self.has_gains
        return math.ceil(depth * self.codec.bits / 8) + scales + rest

    def by_group(self, factors: torch.Tensor) -> torch.Tensor:
        """Scales or mins, as a float32 for each column and group."""
        if not self.is_nested:
            return factors.float()
        blocks = factors.unflatten(1, (-1, 2 + BLOCK // self.group))
        outer = blocks[..., :2].contiguous().view(torch.float16).float()
        return (outer * blocks[..., 2:]).flatten(1)


class QuantizedWeight(NamedTuple):
    """A piece of a matrix, with one byte per code. Codes are packed when written to a matrix."""

    codes: torch.Tensor  # uint8 [columns, depth]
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
        values *= scheme.by_group(self.whole_scales())[:, groups]
        return values if self.mins is None else values - scheme.by_group(self.mins)[:, groups]

    def narrowed(self, whole: Scheme, depth: slice, part: Scheme) -> "QuantizedWeight":
        """Some of the depth. The scheme of that `part` may have shorter groups."""
        owners = torch.arange(depth.start, depth.stop, part.group) // whole.group

        def own(factors: torch.Tensor) -> torch.Tensor:
            if part.is_nested:
                return factors[:, part.scale_count(depth.start) : part.scale_count(depth.stop)]
            return (whole.by_group(factors) if whole.is_nested else factors)[:, owners]

        zeros, mins = (None if f is None else own(f) for f in (self.zeros, self.mins))
        codes = self.codes[:, depth].contiguous()
        return QuantizedWeight(codes, own(self.scales), zeros, self.gains, mins)

    def whole_scales(self) -> torch.Tensor:
        return self.scales if self.gains is None else self.scales.float() * self.gains[:, None]

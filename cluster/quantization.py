"""The form in which all kernels take quantized weights, whatever the checkpoint's layout."""

from typing import Literal, NamedTuple

import torch

Kind = Literal["int8", "int4", "e4m3", "e5m2", "e2m1"]
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_BYTE_TYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
BLOCK = 256  # The weights whose groups share the outer level of a nested scale.


class Scheme(NamedTuple):
    """A weight is `(code value - zero) * scale - min`. Each `group` weights share those three.

    An int8 code is signed, and an int4 code is 0 to 15. Only int4 may have zero points. Either may
    have mins in their place, which are held as the scales are.

    Scales in int8 are nested, as in GGUF's K-quants. Each `BLOCK` weights then have the two bytes
    of a float16, followed by each group's multiple of it.
    """

    kind: Kind
    group: int  # Group size along the depth (input features). The last group may be shorter.
    scale_dtype: torch.dtype  # bfloat16, float16, float32 or int8.
    has_zeros: bool = False
    has_gains: bool = False  # A second scale for each column, which lets the first stay in 16 bits.
    has_mins: bool = False

    @property
    def is_nested(self) -> bool:
        return self.scale_dtype == torch.int8

    @property
    def bits(self) -> int:
        return 8 if self.kind in _BYTE_TYPES else 4

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)

    def scale_count(self, depth: int) -> int:
        """The values of `scale_dtype` that hold one column's scales."""
        return self.groups(depth) + self.is_nested * 2 * (depth // BLOCK)

    def column_bytes(self, depth: int) -> int:
        scales = self.scale_count(depth) * self.scale_dtype.itemsize * (1 + self.has_mins)
        rest = 2 * self.groups(depth) * self.has_zeros + 4 * self.has_gains
        return -(-depth * self.bits // 8) + scales + rest

    def by_group(self, factors: torch.Tensor) -> torch.Tensor:
        """Scales or mins, as a float32 for each column and group."""
        if not self.is_nested:
            return factors.float()
        blocks = factors.unflatten(1, (-1, 2 + BLOCK // self.group))
        return (blocks[..., :2].contiguous().view(torch.float16).float() * blocks[..., 2:]).flatten(
            1
        )


class QuantizedWeight(NamedTuple):
    """A piece of a matrix, with one byte per code. Codes are packed when written to a matrix."""

    codes: torch.Tensor  # uint8 [columns, depth]
    scales: torch.Tensor  # [columns, scale count]
    zeros: torch.Tensor | None = None  # float16 [columns, groups]
    gains: torch.Tensor | None = None  # float32 [columns]
    mins: torch.Tensor | None = None  # As `scales`.

    def widened(self, scheme: Scheme) -> torch.Tensor:
        """Dequantize to float32. This is the reference for every kernel."""
        if scheme.kind == "e2m1":
            values = torch.tensor(E2M1, device=self.codes.device)[self.codes.int()]
        else:
            values = self.codes.view(_BYTE_TYPES.get(scheme.kind, torch.uint8)).float()
        groups = torch.arange(values.shape[1], device=values.device) // scheme.group
        if self.zeros is not None:
            values -= self.zeros[:, groups].float()
        values *= scheme.by_group(self.whole_scales())[:, groups]
        return values if self.mins is None else values - scheme.by_group(self.mins)[:, groups]

    def whole_scales(self) -> torch.Tensor:
        return self.scales if self.gains is None else self.scales.float() * self.gains[:, None]

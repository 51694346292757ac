"""The form in which all kernels take quantized weights, whatever the checkpoint's layout."""

from typing import Literal, NamedTuple

import torch

Kind = Literal["int8", "int4", "e4m3", "e5m2", "e2m1"]
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_BYTE_TYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Scheme(NamedTuple):
    """A weight is `(code value - zero) * scale`. Each `group` weights share a zero and a scale.

    An int8 code is signed, and an int4 code is 0 to 15. Only int4 may have zero points.
    """

    kind: Kind
    group: int  # Group size along the depth (input features). The last group may be shorter.
    scale_dtype: torch.dtype  # bfloat16, float16 or float32.
    has_zeros: bool = False
    has_gains: bool = False  # A second scale for each column, which lets the first stay in 16 bits.

    @property
    def bits(self) -> int:
        return 8 if self.kind in _BYTE_TYPES else 4

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)


class QuantizedWeight(NamedTuple):
    """A piece of a matrix, with one byte per code. Codes are packed when written to a matrix."""

    codes: torch.Tensor  # uint8 [columns, depth]
    scales: torch.Tensor  # [columns, groups]
    zeros: torch.Tensor | None = None  # float16 [columns, groups]
    gains: torch.Tensor | None = None  # float32 [columns]

    def widened(self, scheme: Scheme) -> torch.Tensor:
        """Dequantize to float32. This is the reference for every kernel."""
        if scheme.kind == "e2m1":
            values = torch.tensor(E2M1, device=self.codes.device)[self.codes.int()]
        else:
            values = self.codes.view(_BYTE_TYPES.get(scheme.kind, torch.uint8)).float()
        groups = torch.arange(values.shape[1], device=values.device) // scheme.group
        if self.zeros is not None:
            values -= self.zeros[:, groups].float()
        return values * self.whole_scales()[:, groups].float()

    def whole_scales(self) -> torch.Tensor:
        return self.scales if self.gains is None else self.scales.float() * self.gains[:, None]

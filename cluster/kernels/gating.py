"""The activation between an MLP's products, on any device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

HALVES, INTERLEAVED, UNGATED = range(3)  # How a row holds its gates and its ups, if it has any.
_GELU = 2 * math.sqrt(2 / math.pi)


class Gating(NamedTuple):
    """gain * curve(gate) * (up + offset), where curve(x) = x * sigmoid(slope * x + cubic * x^3)."""

    form: int = HALVES
    slope: float = 1.0
    cubic: float = 0.0
    is_squared_relu: bool = False  # That is the curve instead.
    gate_limit: float = math.inf  # An upper bound before the curve,
    curve_limit: float = math.inf  # and one after it.
    up_limit: float = math.inf  # On both sides.
    offset: float = 0.0
    gain: float = 1.0

    def __call__(self, rows: Tensor) -> Tensor:
        """The reference."""
        x, ups = rows, torch.ones(())
        if self.form != UNGATED:
            x, ups = rows.chunk(2, -1) if self.form == HALVES else (rows[..., ::2], rows[..., 1::2])
        x, ups = x.clamp(max=self.gate_limit), ups.clamp(-self.up_limit, self.up_limit)
        smooth = x * (x * (self.slope + self.cubic * x * x)).sigmoid()
        curve = x.relu().square() if self.is_squared_relu else smooth
        return self.gain * curve.clamp(max=self.curve_limit) * (ups + self.offset)

    @property
    def thresholds(self) -> list[str]:
        """The ops with a threshold that Transformers computes it with."""
        return ["clamp"] * (self.up_limit < math.inf)


SILU, GELU_TANH = Gating(), Gating(slope=_GELU, cubic=0.044715 * _GELU)
SQUARED_RELU = Gating(is_squared_relu=True)

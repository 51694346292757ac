"""Torch's functions, in terms of row work and of each other. They run under the tape."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.layers import row_work
from cluster.kernels.cpu.layers.row_work import ABOVE, COPY, MAXIMUM, MINIMUM, MULTIPLY_ADD, WHERE
from cluster.kernels.gating import GELU_TANH
from cluster.model.fusion.cpu.tape import FUNCTIONS, Number, Tape
from cluster.model.fusion.trial import Unfit

_CODES = {
    "clone": COPY, "exp": row_work.EXP, "sqrt": row_work.ROOT, "cos": row_work.COS,
    "sin": row_work.SIN, "add": row_work.ADD, "sub": row_work.SUBTRACT, "mul": row_work.MULTIPLY,
    "multiply": row_work.MULTIPLY, "div": row_work.DIVIDE, "where": WHERE,
}  # fmt: skip
# Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def _primitive(code: int, tape: Tape, *sources: Number) -> Tensor:
    return tape.apply(code, *sources)


FUNCTIONS |= {name: partial(_primitive, code) for name, code in _CODES.items()}
# A comparison gives ones and zeros.
FUNCTIONS |= {
    "gt": lambda tape, x, y: tape.apply(ABOVE, x, y, 1),
    "lt": lambda tape, x, y: tape.apply(ABOVE, y, x, 1),
    "masked_fill": lambda tape, x, mask, value: tape.apply(WHERE, mask, value, x),
    "setitem": lambda tape, x, index, y: tape.apply(COPY, y, target=x[index]),
    "rsub": lambda tape, x, y: tape.apply(row_work.SUBTRACT, y, x),
    "rdiv": lambda tape, x, y: tape.apply(row_work.DIVIDE, y, x),
    "min": lambda tape, x, y: tape.apply(MINIMUM, x, y.float()),
    "ones_like": lambda tape, x: _filled(tape, x.shape, 1),
    "zeros_like": lambda _, x, dtype: torch.zeros(x.shape, dtype=dtype),  # Only a placeholder.
    "neg": lambda _, x: x * -1,
    "abs": lambda tape, x: tape.apply(MAXIMUM, x, -x),
    "sign": lambda _, x: (x > 0).float() - (x < 0).float(),
    "clamp_min": lambda _, x, least: x.clamp(least),
    "square": lambda _, x: x * x,
    "rsqrt": lambda _, x: 1 / x.sqrt(),
    "expm1": lambda _, x: x.exp() - 1,
    "relu": lambda _, x: x.clamp(0),
    "sigmoid": lambda _, x: 1 / (1 + (-x).exp()),
    "silu": lambda _, x: x / (1 + (-x).exp()),
    "tanh": lambda _, x: 2 / (1 + (-2 * x).exp()) - 1,
    "concatenate": lambda _, parts, dim=0: torch.cat(parts, dim),
    "stack": lambda _, parts, dim=0: torch.cat([one.unsqueeze(dim) for one in parts], dim),
}


def _function(define: Callable[..., Tensor]) -> Callable[..., Tensor]:
    FUNCTIONS[define.__name__.strip("_")] = define
    return define


def _filled(tape: Tape, shape: Sequence[int], value: float) -> Tensor:
    return tape.apply(COPY, value, target=tape.new(*shape))


def _along(x: Tensor, dim: int, size: int) -> list[int]:
    """Its shape, with this size on that axis."""
    return [size if axis == dim % x.dim() else own for axis, own in enumerate(x.shape)]


@_function
def _clamp(tape: Tape, x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    x = x if min is None else tape.apply(MAXIMUM, x, min)
    return x if max is None else tape.apply(MINIMUM, x, max)


@_function
def _pow(_: Tape, x: Tensor, power: float) -> Tensor:
    if power not in (2, 3, -0.5):
        raise Unfit
    return x.rsqrt() if power < 0 else x * (x if power == 2 else x * x)


@_function
def _gelu(_: Tape, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (x * (GELU_TANH.slope + GELU_TANH.cubic * x * x)).sigmoid()
    size = x.abs()
    t, series = 1 / (1 + size * (_ERFC_SLOPE / math.sqrt(2))), x * 0
    for term in _ERFC_SERIES:
        series = (series + term / 2) * t
    return x.relu() - size * series * (x * x * -0.5).exp()


@_function
def _sum(tape: Tape, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    total = _filled(tape, _along(x, dim, 1), 0)
    tape.apply(MULTIPLY_ADD, x, 1, total, target=total)
    return total if keepdim else total.squeeze(dim)


@_function
def _mean(_: Tape, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return x.sum(dim, keepdim) / x.shape[dim]


@_function
def _std(_: Tape, x: Tensor, dim: int, keepdim: bool = False, unbiased: bool = True) -> Tensor:
    return ((x - x.mean(dim, True)).square().sum(dim, keepdim) / (x.shape[dim] - unbiased)).sqrt()


@_function
def _layer_norm(
    _: Tape, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    centred = (rows := x.flatten(-len(shape))) - rows.mean(-1, True)
    x = (centred * (centred.square().mean(-1, True) + eps).rsqrt()).view(x.shape)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@_function
def _softmax(
    tape: Tape, x: Tensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> Tensor:
    peak = _filled(tape, _along(x, dim, 1), -math.inf)
    weights = (x - tape.apply(MAXIMUM, x, peak, target=peak)).exp()
    return (weights / weights.sum(dim, True)).to(dtype or x.dtype)


@_function
def _matmul(tape: Tape, x: Tensor, y: Tensor) -> Tensor:
    """Of two small values. A product with weights is a part's work."""
    if len(tape.values_in(x, y)) < 2 or min(x.dim(), y.dim()) < 2:
        raise Unfit
    x, y = x.unsqueeze(-1), y.unsqueeze(-3)
    total = _filled(tape, [*np.broadcast_shapes(x.shape, y.shape)[:-2], 1, y.shape[-1]], 0)
    return tape.apply(MULTIPLY_ADD, x, y, total, target=total).squeeze(-2)


@_function
def _cat(tape: Tape, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    sizes = [one.shape[dim] for one in parts]
    whole = tape.new(*_along(parts[0], dim, sum(sizes)))
    for one, target in zip(parts, whole.split(sizes, dim), strict=True):
        tape.apply(COPY, one, target=target)
    return whole


@_function
def _pad(
    tape: Tape, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode != "constant" or len(pad) != 2 or pad[0] or pad[1] < 0:
        raise Unfit
    whole = _filled(tape, _along(x, -1, x.shape[-1] + pad[1]), value or 0)
    whole[..., : x.shape[-1]] = x
    return whole


@_function
def _repeat(_: Tape, x: Tensor, *counts: int) -> Tensor:
    shape = [1] * (len(counts) - x.dim()) + [*x.shape]
    spread = x.reshape([size for own in shape for size in (1, own)])
    copies = spread.expand([size for pair in zip(counts, shape, strict=True) for size in pair])
    return copies.clone().view([count * own for count, own in zip(counts, shape, strict=True)])


@_function
def _repeat_interleave(_: Tape, x: Tensor, count: int, dim: int) -> Tensor:
    axis = dim % x.dim() + 1
    spread = x.unsqueeze(axis)
    return spread.expand(_along(spread, axis, count)).clone().flatten(axis - 1, axis)

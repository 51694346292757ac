"""Round float weights to int8 or int4, group by group, with no calibration data.

Every step is one IEEE operation in a fixed order, so a group's codes depend on that group
alone: not on the piece that it came in, nor on the processor.
"""

import torch

from cluster.codecs.integers import INT4, INT8
from cluster.quantization import QuantizedWeight, Scheme

# Scales are bfloat16 for its range. Codes are chosen after the scale is rounded, so its low
# precision costs no accuracy.
SCHEMES = {
    "int8": Scheme(INT8, 64, torch.bfloat16),
    "int4": Scheme(INT4, 64, torch.bfloat16, has_zeros=True),
}
_CACHED_VALUES = 1 << 17  # This many values stay in the CPU cache through all the passes.
_GPU_VALUES = 1 << 22  # On a GPU, a small pass costs less than its kernel launch.
_SMALLEST_SCALE = 1e-30  # For a group whose weights are all 0.
# Initial numbers of steps across a group's range. Each fit is then refined, and the best kept.
_TRIED_STEPS = (14.5, 15.0, 15.5)


def rounded(weights: torch.Tensor, scheme: Scheme) -> QuantizedWeight:
    """`weights` is `[columns, depth]`. A non-finite weight makes its group's scale non-finite."""
    columns, depth = weights.shape
    if padding := -depth % scheme.group:
        weights = torch.nn.functional.pad(weights, (0, padding))
    fit = {INT8: _fit_int8, INT4: _fit_int4}[scheme.codec]
    at_once = _CACHED_VALUES if weights.is_cpu else _GPU_VALUES
    runs = weights.reshape(-1, scheme.group).split(at_once // scheme.group)
    codes, scales, *zeros = (
        torch.cat(parts).view(columns, -1) for parts in zip(*map(fit, runs), strict=True)
    )
    return QuantizedWeight(codes[:, :depth].contiguous(), scales, *zeros)


def _fit_int8(groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    groups = groups.float()
    # 126.9 leaves room for a scale that is rounded down. It is a tensor because a GPU divides by a
    # scalar by multiplying with its reciprocal.
    top = groups.new_full((1,), 126.9)
    scales = (groups.abs().amax(1, keepdim=True) / top).clamp(min=_SMALLEST_SCALE).bfloat16()
    return (groups / scales.float()).round_().to(torch.int8).view(torch.uint8), scales


def _fit_int4(groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Fit each group's scale and zero point by least squares of its weights against its codes."""
    weights, count = groups.T.contiguous().float(), groups.shape[1]  # [group, groups]
    # With 0 inside the range, the zero point stays small enough for float16.
    low, high = weights.amin(0).clamp(max=0), weights.amax(0).clamp(min=0)
    span = (high - low).clamp(min=_SMALLEST_SCALE)
    mean = _sum(weights) / count
    centred = (weights - mean).div_(span)  # In units of `span`, so that no square overflows.
    middle = ((high + low) / 2 - mean) / span

    best, slope, level = torch.zeros_like(span), torch.full_like(span, 1 / 15), 7.5 - 15 * middle
    for steps in _TRIED_STEPS:
        codes = (centred * steps).add_(7.5 - steps * middle).round_().clamp_(0, 15)
        total, covariance = _sum(codes), _sum(codes * centred)
        variance = _sum(codes * codes) - total * total / count
        explained = covariance * covariance / variance
        better = (variance > 0) & (explained > best)
        best = explained.where(better, best)
        slope, level = (
            (covariance / variance).where(better, slope),
            (total / count).where(better, level),
        )

    scales = (slope * span).bfloat16()
    zeros = (level - mean / scales.float()).half()
    codes = (weights / scales.float()).add_(zeros.float()).round_().clamp_(0, 15)
    return codes.to(torch.uint8).T, scales.where(high != low, 0), zeros


def _sum(rows: torch.Tensor) -> torch.Tensor:
    """Sum 2^n rows pairwise. Torch's own summation order depends on the processor and the shape."""
    while len(rows) > 1:
        rows = torch.add(*rows.chunk(2))
    return rows[0]

"""Round float weights to int8 or int4, group by group, with no calibration data.

Every step is one IEEE operation in a fixed order, so a group's codes depend on that group
alone: not on the piece that it came in, nor on the processor.
"""

import torch

from cluster.quantization import QuantizedWeight, Scheme

# Scales are bfloat16 for its range. Codes are chosen after a scale is rounded, so it costs nothing.
SCHEMES = {
    "int8": Scheme("int8", 64, torch.bfloat16),
    "int4": Scheme("int4", 64, torch.bfloat16, has_zeros=True),
}
_CACHED_VALUES = 1 << 17  # So many stay in the cache through all the passes over them.
_GPU_VALUES = 1 << 22  # There, launching a pass costs more than a small one does.
_SMALLEST_SCALE = 1e-30  # For a group of zeros.
# How many steps a group's range is cut into at first. Each is then refined, and the best kept.
_TRIED_STEPS = (14.5, 15.0, 15.5)


def rounded(weights: torch.Tensor, scheme: Scheme) -> QuantizedWeight:
    """`weights` is `[columns, depth]`. One that is not finite leaves a scale that is not."""
    columns, depth = weights.shape
    if short := -depth % scheme.group:
        weights = torch.nn.functional.pad(weights, (0, short))
    fit = _fit_int8 if scheme.kind == "int8" else _fit_int4
    at_once = _CACHED_VALUES if weights.is_cpu else _GPU_VALUES
    runs = weights.reshape(-1, scheme.group).split(at_once // scheme.group)
    codes, scales, *zeros = (
        torch.cat(parts).view(columns, -1) for parts in zip(*map(fit, runs), strict=True)
    )
    return QuantizedWeight(codes[:, :depth].contiguous(), scales, *zeros)


def _fit_int8(groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    groups = groups.float()
    # This leaves room for a scale that is rounded down. A GPU would invert a plain number first.
    top = groups.new_full((1,), 126.9)
    scales = (groups.abs().amax(1, keepdim=True) / top).clamp(min=_SMALLEST_SCALE).bfloat16()
    return (groups / scales.float()).round_().to(torch.int8).view(torch.uint8), scales


def _fit_int4(groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A line through each group's weights against their codes, by least squares."""
    weights, count = groups.T.contiguous().float(), groups.shape[1]  # [group, groups]
    # With 0 inside the range, a zero stays small enough for float16.
    low, high = weights.amin(0).clamp(max=0), weights.amax(0).clamp(min=0)
    span = (high - low).clamp(min=_SMALLEST_SCALE)
    mean = _sum(weights) / count
    centred = (weights - mean).div_(span)  # In spans, so that no square overflows.
    middle = ((high + low) / 2 - mean) / span

    best, slope, level = torch.zeros_like(span), torch.full_like(span, 1 / 15), 7.5 - 15 * middle
    for steps in _TRIED_STEPS:
        codes = (centred * steps).add_(7.5 - steps * middle).round_().clamp_(0, 15)
        total, shared = _sum(codes), _sum(codes * centred)
        spread = _sum(codes * codes) - total * total / count
        explained = shared * shared / spread
        better = (spread > 0) & (explained > best)
        best = explained.where(better, best)
        slope, level = (shared / spread).where(better, slope), (total / count).where(better, level)

    scales = (slope * span).bfloat16()
    zeros = (level - mean / scales.float()).half()
    codes = (weights / scales.float()).add_(zeros.float()).round_().clamp_(0, 15)
    return codes.to(torch.uint8).T, scales.where(high != low, 0), zeros


def _sum(rows: torch.Tensor) -> torch.Tensor:
    """Of a power of two of rows. Torch's own order depends on the processor and the shape."""
    while len(rows) > 1:
        rows = torch.add(*rows.chunk(2))
    return rows[0]

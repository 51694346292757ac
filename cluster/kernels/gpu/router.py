"""From a router's logits to each token's experts and their weights, in one launch."""

# Triton has no type stubs, and interprets a kernel's annotations itself.
# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"

import torch
import triton
import triton.language as tl

from cluster.kernels.routing import Routing


def choose_experts(
    logits: torch.Tensor, routing: Routing, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights in `dtype` and experts, both [tokens, chosen]. The first of tied experts wins."""
    (tokens, experts), groups = logits.shape, routing.groups
    weights = logits.new_empty(tokens, routing.chosen, dtype=dtype)
    choices = torch.empty_like(weights, dtype=torch.int64)
    sizes = groups, experts // groups, routing.chosen
    with torch.cuda.device_of(logits):  # Triton launches on the current device.
        _choose[(tokens,)](
            logits.contiguous(), routing.correction, weights, choices, float(routing.scale),
            routing.is_sigmoid, routing.normalises, routing.chosen_groups,
            *sizes, *map(triton.next_power_of_2, sizes), num_warps=1,
        )  # fmt: skip
    return weights, choices


@triton.jit
def _choose(
    logits,
    bias,
    weights,
    choices,
    scale,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS_WIDTH: tl.constexpr,
    SIZE_WIDTH: tl.constexpr,
    CHOSEN_WIDTH: tl.constexpr,
):
    EXPERTS: tl.constexpr = GROUPS * SIZE
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUPS_WIDTH)[:, None], tl.arange(0, SIZE_WIDTH)[None, :]
    exists = (group < GROUPS) & (member < SIZE)
    expert = tl.where(exists, group * SIZE + member, EXPERTS)
    x = tl.load(logits + token * EXPERTS + expert, exists, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranked = scores
    if bias is not None:
        ranked += tl.load(bias + expert, exists, 0.0).to(tl.float32)
    ranked = tl.where(exists, ranked, float("-inf"))

    if CHOSEN_GROUPS < GROUPS:
        best = tl.max(ranked, 1)[:, None]
        best_member = tl.min(tl.where(ranked == best, member, SIZE_WIDTH), 1)[:, None]
        merit = best + tl.max(tl.where(member == best_member, float("-inf"), ranked), 1)[:, None]
        other = tl.trans(merit)
        is_ahead = (other > merit) | ((other == merit) & (tl.trans(group) < group))
        is_kept = tl.sum(is_ahead.to(tl.int32), 1)[:, None] < CHOSEN_GROUPS
        ranked = tl.where(is_kept, ranked, float("-inf"))

    place = tl.arange(0, CHOSEN_WIDTH)
    picks, shares = tl.zeros_like(place), tl.full((CHOSEN_WIDTH,), 0.0, tl.float32)
    for index in tl.static_range(CHOSEN):
        # NaN equals nothing, and must still choose an expert that exists.
        pick = tl.min(tl.where(ranked == tl.max(ranked), expert, EXPERTS - 1))
        picks = tl.where(place == index, pick, picks)
        shares = tl.where(place == index, tl.sum(tl.where(expert == pick, scores, 0.0)), shares)
        ranked = tl.where(expert == pick, float("-inf"), ranked)
    if NORMALISE:
        shares /= tl.sum(shares, 0) + 1e-20
    tl.store(weights + token * CHOSEN + place, shares * scale, place < CHOSEN)
    tl.store(choices + token * CHOSEN + place, picks, place < CHOSEN)

"""What the kernels must compute, in plain torch."""

import torch


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """x: [rows, depth], weight: [columns, depth] in any precision."""
    return torch.nn.functional.linear(x, weight.float(), bias)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
) -> torch.Tensor:
    """Causal attention over one whole sequence. Tensors are [tokens, heads, head size]."""
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    if soft_cap:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    positions = torch.arange(len(query))
    distance = positions[:, None] - positions[None, :]
    hidden = (distance < 0) | (distance >= (window or len(query)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)

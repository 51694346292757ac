"""What the attention kernels must compute, in plain torch."""

import torch


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention over one whole sequence. Tensors are [tokens, heads, head size].

    `sinks` has a score for each head, which enters the softmax but has no value vector.
    """
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    if soft_cap:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    positions = torch.arange(len(query))
    distance = positions[:, None] - positions[None, :]
    masked = (distance < 0) | (distance >= (window or len(query)))
    scores = scores.masked_fill(masked, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)

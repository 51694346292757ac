"""Latent attention (MLA), computed in the latent itself.

Transformers expands each token's latent to a key and a value for every head. Here the key's
projection is applied to the query, and the value's to the result, so only the latent is cached.
"""

from dataclasses import replace
from typing import Any

import torch

from cluster.messages import AttentionShape
from cluster.model.layers.linear import GroupedWeight, PackedLinear


def is_latent(module: Any) -> bool:
    projection = getattr(module, "kv_b_proj", None)
    is_plain = isinstance(projection, PackedLinear) and projection.bias is None
    return is_plain and hasattr(module, "expand_kv")


class Latent:
    """Makes the module pass attention its latent as the key, and RoPE's part as the value."""

    def __init__(
        self, module: Any, expanded: AttentionShape, key_size: int, value_size: int
    ) -> None:
        projection, heads = module.kv_b_proj, expanded.heads
        self.plain_size = plain = projection.out_features // heads - value_size
        self.value_size, rank = value_size, projection.in_features
        self.shape = replace(expanded, kv_heads=1, head_size=rank + key_size - plain, latent=rank)

        def split(weight: torch.Tensor) -> list[torch.Tensor]:
            keys, values = weight.unflatten(0, (heads, -1)).split([plain, value_size], 1)
            return [keys.mT, values]

        self.weight = projection.grouped = GroupedWeight(split)
        module.expand_kv = lambda latent, rotated: (latent, rotated)

    def absorb(
        self, query: torch.Tensor, latent: torch.Tensor, rotated: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The query and the key. Tensors are [tokens, heads, size]."""
        absorbed = self.weight.products[0](query[..., : self.plain_size])
        query = torch.cat([absorbed, query[..., self.plain_size :]], -1)
        return query, torch.cat([latent, rotated], -1)

    def expand(self, attended: torch.Tensor) -> torch.Tensor:
        return self.weight.products[1](attended)

"""A layer's experts as separate matrices, of which a step reads only the chosen ones."""

from typing import Any

import torch
from torch import nn

from cluster.model.backends.base import Product


def is_experts(module: nn.Module) -> bool:
    """Whether Transformers' experts interface describes the module's weights."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


class PackedExperts:
    """Replaces the module's `forward`. The gated activation is still the module's own code."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        self.products: dict[str, list[Product]] = {}  # By name, then by expert.
        self.chosen = 0  # Experts per token.

    @property
    def parameters(self) -> int:
        return sum(getattr(self._module, name).numel() for name in self.names)

    @property
    def chosen_share(self) -> float:
        return self.chosen / len(self._module.down_proj)

    def __call__(self, *args: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        # [tokens, hidden], then the experts and their weights as [tokens, chosen]. Names vary.
        hidden, choices, weights = *args, *named.values()
        self.chosen = choices.shape[-1]
        if not self.products:  # In a trace.
            return hidden.sin() * weights.sum(-1, keepdim=True)
        module, (ups, downs) = self._module, (self.products[name] for name in self.names)
        experts, order = choices.flatten().sort(stable=True)
        used, counts = (t.tolist() for t in experts.unique_consecutive(return_counts=True))

        def multiply(products: list[Product], rows: torch.Tensor) -> torch.Tensor:
            runs = zip(used, rows.split(counts), strict=True)
            return torch.cat([products[expert](run) for expert, run in runs])

        rows = multiply(ups, hidden[order // self.chosen])
        rows = multiply(downs, module._apply_gate(rows) if module.has_gate else module.act_fn(rows))
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, experts)
        # Restore each token's own expert order, so that its sum does not depend on the batch.
        rows = rows[order.argsort()].unflatten(0, (-1, self.chosen))
        return (rows * weights[..., None]).sum(1).to(hidden.dtype)

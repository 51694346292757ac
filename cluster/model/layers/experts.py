"""A layer's experts, multiplied by the backend."""

from typing import Any

import torch
from torch import nn

from cluster.model.backends.base import Experts, Product


def is_experts(module: nn.Module) -> bool:
    """Whether Transformers' experts interface describes the module's weights."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


class PackedExperts:
    """Replaces the module's `forward`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        self.matrices: dict[str, Experts] = {}  # By name.
        self.activation: Product = module._apply_gate if module.has_gate else module.act_fn
        self.has_gate: bool = module.has_gate
        self.chosen = 0  # Experts per token.

    @property
    def parameters(self) -> int:
        return sum(getattr(self._module, name).numel() for name in self.names)

    @property
    def width(self) -> int:
        """Of a row that enters the activation."""
        return getattr(self._module, self.names[0]).shape[2 if self._module.is_transposed else 1]

    @property
    def chosen_share(self) -> float:
        return self.chosen / len(self._module.down_proj)

    def __call__(self, *args: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        # [tokens, hidden], then the experts and their weights as [tokens, chosen]. Names vary.
        hidden, choices, weights = *args, *named.values()
        self.chosen = choices.shape[-1]
        if not self.matrices:  # In a trace.
            return hidden.sin() * weights.sum(-1, keepdim=True)
        module, (up, down) = self._module, (self.matrices[name] for name in self.names)
        rows = up.multiply(hidden, routes := up.route(choices))
        rows = down.multiply(self.activation(rows), routes)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, choices.flatten())
        return down.combine(rows, weights).to(hidden.dtype)

"""A layer's experts, multiplied by the backend."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from cluster.model.backends.base import Experts, Product


def is_experts(module: nn.Module) -> bool:
    """Whether Transformers' experts interface describes the module's weights."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def adopt_weighted_inputs(block: Any) -> None:
    """Put experts that weigh their input, as Llama 4's do, behind the experts interface.

    Transformers gives every one of them every token.
    """
    if [name for name, _ in block.named_children()] != ["experts", "router", "shared_expert"]:
        return
    if not is_experts(experts := block.experts) and hasattr(experts, "expert_dim"):
        vars(experts).update(has_gate=True, is_transposed=True, has_bias=False, weighs_inputs=True)
        experts._apply_gate = partial(_gate_halves, experts.act_fn)
        block.forward = partial(_weigh_inputs, block)


def _gate_halves(activation: Product, rows: torch.Tensor) -> torch.Tensor:
    gate, up = rows.chunk(2, -1)
    return activation(gate) * up


def _weigh_inputs(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = hidden.flatten(0, -2)
    scores, logits = block.router(hidden)
    weights, choices = scores.topk(block.top_k)
    pairs = (hidden[:, None] * weights[..., None]).flatten(0, 1)
    return block.shared_expert(hidden) + block.experts(
        pairs, choices, torch.ones_like(weights)
    ), logits


class SideBySide(NamedTuple):
    """The experts' gates and ups as two stacks, for when they are quantized differently."""

    gates: Experts
    ups: Experts
    is_interleaved: bool  # The model takes a gate and an up in turn.

    @property
    def nbytes(self) -> int:
        return self.gates.nbytes + self.ups.nbytes

    def route(self, choices: torch.Tensor) -> object:
        return self.gates.route(choices)

    def multiply(self, x: torch.Tensor, routes: object) -> torch.Tensor:
        halves = [half.multiply(x, routes) for half in (self.gates, self.ups)]
        return torch.stack(halves, 1 + self.is_interleaved).flatten(1)

    def combine(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self.gates.combine(rows, weights)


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
        # A row for each token or pair, then experts and weights as [tokens, chosen]. Names vary.
        hidden, choices, weights = *args, *named.values()
        self.chosen = choices.shape[-1]
        if not self.matrices:  # In a trace.
            return hidden[:: len(hidden) // len(choices)].sin() * weights.sum(-1, keepdim=True)
        module, (up, down) = self._module, (self.matrices[name] for name in self.names)
        rows = up.multiply(hidden, routes := up.route(choices))
        rows = down.multiply(self.activation(rows), routes)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, choices.flatten())
        return down.combine(rows, weights).to(hidden.dtype)


def experts_in(layer: nn.Module) -> list[PackedExperts]:
    forwards = (module.forward for module in layer.modules())
    return [forward for forward in forwards if isinstance(forward, PackedExperts)]

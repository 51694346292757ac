"""Recognise DeepSeek V4's hyper-connections, which lie between its residual streams and blocks."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from cluster.model.fusion.recipe import KINDS, Part, Recipe, epsilon_of


@dataclass
class HyperConnection(Part):
    parameters: list[Tensor]  # The weights, the biases and the scales.
    shape: tuple[int, ...]  # The number of streams, and their size.
    rounds: int
    epsilons: tuple[float, float]  # That of the gates, and the norm's.

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        shape, own = recipe.model.trace.layers[recipe.index].shape, dict(module.named_parameters())
        rounds, epsilon = (getattr(module, name, 0) for name in ("hc_sinkhorn_iters", "hc_eps"))
        norm_epsilon = epsilon_of(getattr(module, "input_norm", module))
        if not rounds or len(shape) != 2 or norm_epsilon is None:
            return None
        logits = shape[0] * (2 + shape[0])
        wanted = {"fn": (logits, shape[0] * shape[1]), "base": (logits,), "scale": (3,)}
        if {name: one.shape for name, one in own.items()} != wanted:
            return None
        return cls(module, [own[name] for name in wanted], shape, rounds, (epsilon, norm_epsilon))


KINDS.append(HyperConnection)

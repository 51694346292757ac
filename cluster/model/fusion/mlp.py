"""Recognise a dense MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from cluster.model.fusion.recipe import KINDS, Part, Recipe, shape_of, weighted

Activation = Callable[[Tensor], Tensor]
SILU, GELU_TANH = silu, partial(gelu, approximate="tanh")
_MLP = "gate_proj", "up_proj", "down_proj"


@dataclass
class Mlp(Part):
    """down(activation(gate(x)) * up(x))"""

    projections: list[nn.Module]  # The gate's, up and down.
    activation: Activation
    size: int

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if not (function := getattr(module, "act_fn", None)) or weighted(module).keys() != {*_MLP}:
            return None
        gate, up, down = map(shape_of, projections := list(map(module.get_submodule, _MLP)))
        activation = activation_of(lambda gates, ups: function(gates) * ups)
        fits = len(gate) == 2 and gate == up == down[::-1]
        return cls(module, projections, activation, gate[1]) if activation and fits else None


def activation_of(gated: Callable[[Tensor, Tensor], Tensor]) -> Activation | None:
    """The values are large enough to show a clamp."""
    gates = torch.cat([torch.linspace(-6, 6, 49), torch.tensor([-1e4, 1e4, 1e4, 1e4])])[None]
    ups = torch.cat([torch.linspace(1, -2, 51), torch.tensor([-1e4, 1e4])])[None]
    theirs = gated(gates.clone(), ups.clone())
    known = (f for f in (SILU, GELU_TANH) if torch.allclose(theirs, f(gates) * ups, 1e-5, 2e-6))
    return next(known, None)


KINDS.append(Mlp)

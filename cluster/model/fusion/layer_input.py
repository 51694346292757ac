"""Recognise how Gemma 4's small models add an input of its own to each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from cluster.model.fusion.mlp import Mlp, gating_of
from cluster.model.fusion.recipe import KINDS, Part, Recipe, shape_of


@dataclass
class LayerInput(Part):
    """An MLP that the layer itself runs, with one of its arguments in place of the ups."""

    mlp: Mlp
    activation: nn.Module
    argument: int | str

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        names = "per_layer_input_gate", "act_fn", "per_layer_projection"
        gate, activation, down = (getattr(recipe.layer, name, None) for name in names)
        trace = recipe.model.trace.layers[recipe.index]
        if not (module is down and gate and activation and len(trace.carried) == 1):
            return None

        def gated(rows: Tensor) -> Tensor:
            gates, ups = rows.chunk(2, -1)
            return activation(gates) * ups

        (size, width), [argument] = shape_of(module), trace.carried
        if trace.shape != (size,) or not (gating := gating_of(gated, recipe.layer, True)):
            return None
        return cls(module, Mlp(module, [gate, module], gating, size, width), activation, argument)

    @property
    def absorbed(self) -> Sequence[nn.Module]:
        return self.mlp.projections[0], self.activation


KINDS.append(LayerInput)

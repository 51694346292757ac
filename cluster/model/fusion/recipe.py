"""The parts that a layer is made of, recognised from its modules for every device.

Matching modules do not prove matching arithmetic, so a kernel for a part must also pass a trial.
"""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from cluster.model.hf.traced_model import TracedModel


@dataclass
class Part:
    module: nn.Module

    @classmethod
    def of(cls, module: nn.Module, recipe: "Recipe") -> Self | None:
        """None unless `module` is of this kind. `recipe` already has the parts inside it."""
        raise NotImplementedError

    @property
    def absorbed(self) -> Sequence[nn.Module]:
        """Siblings that lead up to `module`, and whose work its kernel does too.

        That kernel is given their common input, so it runs only as part of a whole layer.
        """
        return ()


P = TypeVar("P", bound=Part)


class Recipe:
    """One layer's parts, by module. A module of no known kind may still hold some."""

    def __init__(self, model: TracedModel, index: int) -> None:
        self.model, self.index, self.layer = model, index, model.layers[index]
        self.parents = {child: one for one in self.layer.modules() for child in one.children()}
        self.parts: dict[nn.Module, Part] = {}
        for module in reversed(list(self.layer.modules())):
            with contextlib.suppress(RuntimeError):  # From the probe of an unusual module.
                if part := next(filter(None, (kind.of(module, self) for kind in KINDS)), None):
                    self.parts[module] = part

    def find(self, kind: type[P], module: nn.Module) -> list[P]:
        """The children of `module` that are parts of this kind."""
        return [part for part in map(self.parts.get, module.children()) if isinstance(part, kind)]


@dataclass
class Norm(Part):
    """RMSNorm or, if it `centres`, LayerNorm."""

    weight: Tensor
    epsilon: float
    centres: bool = False
    bias: Tensor | None = None

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe | None = None) -> Self | None:
        if (epsilon := epsilon_of(module)) is None or not takes_only_rows(module):
            return None
        own = dict(module.named_parameters())
        weight, bias = own.get("weight"), own.get("bias")
        if weight is None or weight.dim() != 1 or own.keys() - {"weight", "bias"}:
            return None
        ones = torch.ones(len(weight))
        zeros = dict.fromkeys(own, 0 * ones)
        # Some families store the weight less one.
        is_offset = functional_call(module, zeros, ones.cumsum(0)[None, None]).any()
        is_uncentred = functional_call(module, zeros | {"weight": ones}, ones[None, None]).any()
        gains = weight.float() + 1 if is_offset else weight
        return cls(module, gains, epsilon, not is_uncentred, bias)

    @property
    def is_rms(self) -> bool:
        return not self.centres and self.bias is None

    @classmethod
    def sized(cls, module: nn.Module, size: int) -> Self | None:
        """As `of`, but one with no weight counts too, as a norm of this size."""
        if any(module.named_parameters()) or (epsilon := epsilon_of(module)) is None:
            return cls.of(module)
        return cls(module, torch.ones(size), epsilon)


@dataclass
class Layer(Part):
    """The layer itself. Each device has its own rule for the layers that it can run whole."""

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        return cls(module) if module is recipe.layer else None


KINDS: list[type[Part]] = [Layer, Norm]  # The file of each further kind adds it.


def epsilon_of(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def weighted(module: nn.Module) -> dict[str, nn.Module]:
    """Its children that have weights. What the others do is left to the trial."""
    return {name: one for name, one in module.named_children() if any(one.named_parameters())}


def shape_of(linear: nn.Module) -> tuple[int, ...]:
    """Before any split among ranks."""
    return tuple(getattr(getattr(linear, "weight", None), "shape", ()))


def takes_only_rows(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1

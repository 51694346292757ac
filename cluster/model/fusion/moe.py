"""Recognise experts, their router, and the block that holds them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from cluster.kernels.routing import Routing
from cluster.model.fusion.mlp import Activation, Mlp, activation_of
from cluster.model.fusion.recipe import KINDS, Part, Recipe, takes_only_rows, weighted
from cluster.model.layers.experts import PackedExperts

_CORRECTION = "e_score_correction_bias"


@dataclass
class Experts(Part):
    """Routed experts, each of them an `Mlp`."""

    packed: PackedExperts
    activation: Activation

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if not (isinstance(packed := module.forward, PackedExperts) and packed.has_gate):
            return None
        activation = activation_of(lambda *halves: packed.activation(torch.cat(halves, 1)))
        return cls(module, packed, activation) if activation else None


@dataclass
class Router(Part):
    weight: Tensor
    bias: Tensor | None
    routings: list[Routing]  # Those that fit its settings, the likeliest first. A trial picks one.
    block: nn.Module

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        block, weight = recipe.parents.get(module, module), getattr(module, "weight", None)
        if weight is None or weight.dim() != 2 or any(module.children()):
            return None
        experts = getattr(block, "experts", block)
        packed = experts.forward
        if not isinstance(packed, PackedExperts) or len(weight) != len(experts.down_proj):
            return None

        def setting(*names: str) -> float | None:
            values = (getattr(one, name, None) for name in names for one in (module, block))
            return next((value for value in values if value is not None), None)

        correction = getattr(module, _CORRECTION, getattr(block, _CORRECTION, None))
        groups = int(setting("num_group", "n_group") or 1)
        chosen_groups = int(setting("topk_group") or groups)
        # Routers with no correction rank their groups in another way, which a trial could miss.
        if (correction is None and chosen_groups < groups) or len(weight) % groups:
            return None
        scales = dict.fromkeys(
            [setting("routed_scaling_factor") or 1.0, 1.0]
        )  # Its block may scale.
        own = None if correction is None else correction.float().clone()
        routings = [
            Routing(packed.chosen, is_sigmoid, normalises, scale, own, groups, chosen_groups)
            for scale in scales
            for is_sigmoid in (own is not None, own is None)
            for normalises in (True, False)
        ]
        return cls(module, weight, getattr(module, "bias", None), routings, block)

    @contextlib.contextmanager
    def below_zero(self) -> Iterator[None]:
        """For trials: some routers score the groups that they pass over as 0, which then shows."""
        with contextlib.ExitStack() as stack:
            if (correction := self.routings[0].correction) is not None:
                owner = vars(self.module if hasattr(self.module, _CORRECTION) else self.block)
                stack.callback(correction.copy_, correction.clone())
                stack.callback(owner.pop, _CORRECTION)
                owner[_CORRECTION] = correction.sub_(correction.max() + 2)
            yield


@dataclass
class Moe(Part):
    """A block of experts, from its router to its sum."""

    router: Router
    experts: Experts
    shared: Mlp | None
    shared_weight: nn.Module | None  # The sigmoid of its output scales the shared expert's.

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if not (hasattr(module, "experts") and takes_only_rows(module)):
            return None
        inside = weighted(module)
        weight = inside.pop("shared_expert_gate", None)
        routers, experts = recipe.find(Router, module), recipe.find(Experts, module)
        shared = recipe.find(Mlp, module)
        if not (len(routers) == len(experts) == 1 and len(inside) == 2 + len(shared) <= 3):
            return None
        return cls(module, routers[0], experts[0], shared[0] if shared else None, weight)


KINDS.extend([Experts, Router, Moe])

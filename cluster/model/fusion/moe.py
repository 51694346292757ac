"""Recognise experts, their router, and the block that holds them."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cluster.kernels.gating import Gating
from cluster.kernels.routing import Routing
from cluster.model.fusion.mlp import Mlp, gating_of
from cluster.model.fusion.recipe import KINDS, Norm, Part, Recipe, epsilon_of, shape_of, weighted
from cluster.model.layers.experts import PackedExperts

_CORRECTIONS = "e_score_correction_bias", "expert_bias"
_LATENT = "fc1_latent_proj", "fc2_latent_proj"


@dataclass
class Experts(Part):
    """Routed experts, each of them an `Mlp`."""

    packed: PackedExperts
    gating: Gating

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if not isinstance(packed := module.forward, PackedExperts):
            return None
        gating = gating_of(packed.activation, module, packed.has_gate)
        return cls(module, packed, gating) if gating else None


@dataclass
class Router(Part):
    linear: nn.Module  # Itself or its child: whichever has the weight.
    routings: list[Routing]  # Those that fit its settings, the likeliest first. A trial picks one.
    block: nn.Module

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        inside = [one for one in weighted(module).values() if not _correction_in(one)]
        block, (linear, *others) = recipe.parents.get(module), inside or [module]
        experts, shape = getattr(block, "experts", module), shape_of(linear)
        if not (block and isinstance(packed := experts.forward, PackedExperts)):
            return None
        buffers = dict(module.named_buffers())
        if (table := buffers.pop("tid2eid", None)) is not None:  # Each token id's experts.
            table, wanted = (
                table.long().contiguous(),
                (recipe.model.config.vocab_size, packed.chosen),
            )
            if table.shape != wanted or table.min() < 0 or table.max() >= shape[0]:
                return None
        is_unusual = others or buffers.keys() - {*_CORRECTIONS}
        if is_unusual or len(shape) != 2 or shape[0] != len(experts.get_parameter("down_proj")):
            return None

        def setting(*names: str) -> float | None:
            values = (getattr(one, name, None) for name in names for one in (module, block))
            return next((value for value in values if value is not None), None)

        held = _correction_in(*module.modules(), block)
        correction = held and getattr(*held).float().clone()
        groups = int(setting("num_group", "n_group") or 1)
        chosen_groups = int(setting("topk_group") or groups)
        if shape[0] % groups:
            return None
        # With a correction, a group ranks by its two best. Others vary, and a trial could miss it.
        ranking = "topk" if held or chosen_groups == groups else _Ranking(groups).of(module, linear)
        if ranking not in (None, "topk", "max"):
            return None
        chosen_groups = chosen_groups if ranking else groups
        scale = setting("routed_scaling_factor", "router_scaling_factor", "route_scale") or 1.0
        gains = dict(module.named_parameters()).get("per_expert_scale")
        plain = Routing(packed.chosen, False, True, 1, correction, groups, chosen_groups)
        plain = plain._replace(gains=gains, least_sum=setting("norm_min") or 0.0)
        plain = plain._replace(ranks_by_best=ranking == "max", table=table)
        scores = [plain._replace(is_sigmoid=bool(held)), plain._replace(is_sigmoid=not held)]
        scores += [plain._replace(is_root_softplus=True)] * hasattr(module, "score_fn")
        routings = [
            one._replace(normalises=normalises, scale=own_scale)
            for own_scale in dict.fromkeys([scale, 1.0])  # Its block may scale.
            for one in scores
            for normalises in (True, False)
        ]
        if jitter := getattr(module, "router_jitter_noise", None):
            routings.append(plain._replace(normalises=False, margin=2 * jitter))
        return cls(module, linear, routings, block)

    @contextlib.contextmanager
    def below_zero(self) -> Iterator[None]:
        """For trials, corrections that are negative and far apart.

        It then shows if a router scores groups that it passes over as 0, or corrects its logits.
        """
        with contextlib.ExitStack() as stack:
            held = _correction_in(*self.module.modules(), self.block)
            correction = self.routings[0].correction
            if held and correction is not None:
                stack.callback(correction.copy_, correction.clone())
                stack.callback(vars(held[0]).pop, held[1])
                drawn = torch.rand(correction.shape, generator=torch.Generator().manual_seed(0))
                vars(held[0])[held[1]] = correction.copy_(drawn / 2 - 3)
            yield


class _Ranking(TorchFunctionMode):
    """Sees the first thing that a router does with scores that it has put in groups."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self._groups, self._names = groups, list[str]()

    def of(self, router: nn.Module, linear: nn.Module) -> str | None:
        weight = linear.get_parameter("weight")
        with self:
            router(weight.new_zeros(1, weight.shape[1]))
        return next(iter(self._names), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].shape[:-1] == (1, self._groups):
            is_other = func.__name__ == "topk" and args[1:2] != (2,)
            self._names.append("" if is_other else func.__name__)
        return func(*args, **kwargs or {})


def _correction_in(*owners: nn.Module) -> tuple[nn.Module, str] | None:
    places = ((owner, name) for owner in owners for name in _CORRECTIONS)
    return next((place for place in places if getattr(*place, None) is not None), None)


@dataclass
class Moe(Part):
    """A block of experts, from its router to its sum."""

    router: Router
    experts: Experts
    shared: Mlp | None = None
    shared_weight: nn.Module | None = None  # The sigmoid of its output scales the shared expert's.
    latent: Sequence[nn.Module] = ()  # The linear layers before and after narrower experts.

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        # Token ids matter only to a router with a table.
        taken = inspect.signature(module.forward).parameters.keys() - {"input_ids"}
        if not hasattr(module, "experts") or len(taken) != 1:
            return None
        inside = weighted(module)
        weight = inside.pop("shared_expert_gate", None)
        latent = [inside.pop(name) for name in _LATENT if name in inside]
        routers, experts = recipe.find(Router, module), recipe.find(Experts, module)
        shared = recipe.find(Mlp, module)
        if not (len(routers) == len(experts) == 1 and len(inside) == 2 + len(shared) <= 3):
            return None
        if (weight and not shared) or (latent and (weight or not shared or len(latent) != 2)):
            return None
        return cls(module, routers[0], experts[0], shared[0] if shared else None, weight, latent)


@dataclass
class LooseExperts(Experts):
    """Experts that the layer itself routes, as Gemma 4's does. Each of the two has its own norm."""

    router: Router
    router_norm: Norm
    experts_norm: Norm

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        layer = recipe.layer
        router, norm = (getattr(layer, n, None) for n in ("router", "pre_feedforward_layernorm_2"))
        if not (router and norm and module is getattr(layer, "experts", None)):
            return None
        experts, routing, own = Experts.of(module, recipe), Router.of(router, recipe), Norm.of(norm)
        epsilon, scale = epsilon_of(getattr(router, "norm", router)), getattr(router, "scale", None)
        if not (experts and routing and own) or epsilon is None or scale is None:
            return None
        scaled = Norm(router, scale.float() / len(scale) ** 0.5, epsilon)
        return cls(module, experts.packed, experts.gating, routing, scaled, own)

    @property
    def absorbed(self) -> Sequence[nn.Module]:
        return self.router.module, self.experts_norm.module

    def run(self, hidden: Tensor) -> Tensor:
        """As the layer does."""
        _, weights, choices = self.router.module(hidden)
        return self.packed(self.experts_norm.module(hidden), choices, weights)


KINDS.extend([LooseExperts, Experts, Router, Moe])

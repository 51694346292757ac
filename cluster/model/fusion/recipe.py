"""The parts that a layer is made of, recognised from its modules for every device.

Matching modules do not prove matching arithmetic, so a kernel for a part must also pass a trial.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import gelu, silu

from cluster.kernels.routing import Routing
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.experts import PackedExperts

Activation = Callable[[Tensor], Tensor]
SILU, GELU_TANH = silu, partial(gelu, approximate="tanh")
_CORRECTION = "e_score_correction_bias"
_QKVO, _HEAD_NORMS = ("q_proj", "k_proj", "v_proj", "o_proj"), ("q_norm", "k_norm")
_MLP = "gate_proj", "up_proj", "down_proj"
_NORMS = "input_layernorm", "post_attention_layernorm"
_SANDWICH = "input_layernorm", "pre_feedforward_layernorm", _NORMS[1], "post_feedforward_layernorm"


@dataclass
class Part:
    module: nn.Module

    @classmethod
    def of(cls, module: nn.Module, recipe: "Recipe") -> Self | None:
        """None unless `module` is of this kind. `recipe` already has the parts inside it."""
        raise NotImplementedError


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
    """RMSNorm."""

    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe | None = None) -> Self | None:
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if epsilon is None or not _takes_only_rows(module):
            return None
        match list(module.named_parameters()):
            case [("weight", weight)] if weight.dim() == 1:
                zeros = torch.zeros(len(weight))  # Some families store the weight less one.
                is_offset = functional_call(module, {"weight": zeros}, zeros[None, None] + 1).any()
                return cls(module, weight.float() + 1 if is_offset else weight, epsilon)
        return None


@dataclass
class Attention(Part):
    """Plain attention with RoPE: not latent, sparse or gated, and with KV that is its own."""

    projections: list[nn.Module]  # Of queries, keys, values and the output.
    norms: list[Norm]  # None, or those of queries and keys: for each head, or over all heads.
    size: int

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        spec, trace, index = recipe.model.attention[recipe.index], recipe.model.trace, recipe.index
        if not (spec and spec.module is module and spec.is_plain) or trace.layers[index].carried:
            return None
        if trace.illegal_cuts & {index, index + 1} - {0}:  # Layers share more than `hidden` here.
            return None
        inside, shape, size = _weighted(module), spec.shape, trace.layers[index].shape[-1]
        if inside.keys() not in ({*_QKVO}, {*_QKVO, *_HEAD_NORMS}):
            return None
        projections = [inside.pop(name) for name in _QKVO]
        found = (recipe.parts.get(inside[name]) for name in _HEAD_NORMS if inside)
        norms = [norm for norm in found if isinstance(norm, Norm)]
        # The kernels assume these sizes, which a q_proj that also outputs a gate would not have.
        q, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        sizes = [len(norm.weight) for norm in norms]
        fits = list(map(_shape, projections)) == [(q, size), (kv, size), (kv, size), (size, q)]
        fits &= not inside or sizes in ([shape.head_size] * 2, [q, kv])
        return cls(module, projections, norms, size) if fits else None


@dataclass
class Mlp(Part):
    """down(activation(gate(x)) * up(x))"""

    projections: list[nn.Module]  # The gate's, up and down.
    activation: Activation
    size: int

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if not (function := getattr(module, "act_fn", None)) or _weighted(module).keys() != {*_MLP}:
            return None
        gate, up, down = map(_shape, projections := list(map(module.get_submodule, _MLP)))
        activation = _activation_of(lambda gates, ups: function(gates) * ups)
        fits = len(gate) == 2 and gate == up == down[::-1]
        return cls(module, projections, activation, gate[1]) if activation and fits else None


@dataclass
class Experts(Part):
    """Routed experts, each of them an `Mlp`."""

    packed: PackedExperts
    activation: Activation

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if not (isinstance(packed := module.forward, PackedExperts) and packed.has_gate):
            return None
        activation = _activation_of(lambda *halves: packed.activation(torch.cat(halves, 1)))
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
        if not (hasattr(module, "experts") and _takes_only_rows(module)):
            return None
        inside = _weighted(module)
        weight = inside.pop("shared_expert_gate", None)
        routers, experts = recipe.find(Router, module), recipe.find(Experts, module)
        shared = recipe.find(Mlp, module)
        if not (len(routers) == len(experts) == 1 and len(inside) == 2 + len(shared) <= 3):
            return None
        return cls(module, routers[0], experts[0], shared[0] if shared else None, weight)


@dataclass
class Layer(Part):
    """Attention and then an MLP, each with a norm before it, and added to the hidden state."""

    attention: Attention
    mlp: nn.Module  # Of any kind.
    norms: list[Norm]  # Before the attention and before the MLP. In a sandwich, then after each.
    residual_scale: float

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        if module is not recipe.layer or not (attention := recipe.find(Attention, module)):
            return None
        inside = _weighted(module)
        names = _SANDWICH if _SANDWICH[1] in inside else _NORMS
        found = (recipe.parts.get(inside.pop(name, module)) for name in names)
        norms = [n for n in found if isinstance(n, Norm) and len(n.weight) == attention[0].size]
        mlps = [one for one in inside.values() if one is not attention[0].module]
        if len(norms) != len(names) or len(mlps) != 1:
            return None
        return cls(module, attention[0], mlps[0], norms, getattr(module, "residual_multiplier", 1))


KINDS: list[type[Part]] = [Norm, Attention, Mlp, Experts, Router, Moe, Layer]


def _weighted(module: nn.Module) -> dict[str, nn.Module]:
    """Its children that have weights. What the others do is left to the trial."""
    return {name: one for name, one in module.named_children() if any(one.named_parameters())}


def _shape(linear: nn.Module) -> tuple[int, ...]:
    """Before any split among ranks."""
    return tuple(getattr(getattr(linear, "weight", None), "shape", ()))


def _takes_only_rows(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _activation_of(gated: Callable[[Tensor, Tensor], Tensor]) -> Activation | None:
    """The values are large enough to show a clamp."""
    gates = torch.cat([torch.linspace(-6, 6, 49), torch.tensor([-1e4, 1e4, 1e4, 1e4])])[None]
    ups = torch.cat([torch.linspace(1, -2, 51), torch.tensor([-1e4, 1e4])])[None]
    theirs = gated(gates.clone(), ups.clone())
    known = (f for f in (SILU, GELU_TANH) if torch.allclose(theirs, f(gates) * ups, 1e-5, 2e-6))
    return next(known, None)

"""How a model's layers are split over the ranks of one stage, by the model's own `tp_plan`.

Everything here reads the `TracedModel`'s shapes, so call it before its modules are resized or
wrapped. Whatever the plan does not name, the embedding and LM head included, is replicated on every
rank.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cluster.checkpoint.weights import Slice
from cluster.errors import ConfigError
from cluster.messages import AttentionShape
from cluster.model.hf.traced_model import TracedModel
from cluster.plan.description import LayerDescription

Kind = Literal["column", "row"]

# A tp_plan says nothing of the code between its layers, so these types are tested on several ranks.
SPLIT_TYPES = (
    "cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "gpt_neox", "granite", "llama",
    "mistral", "olmo", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2",
)  # fmt: skip

# Transformers' styles, as a kind and whether the activation on the split side is whole.
_STYLES: dict[str, tuple[Kind, bool]] = {
    "colwise": ("column", False),
    "colwise_gather_output": ("column", True),
    "colwise_rep": ("column", True),
    "rowwise": ("row", False),
    "rowwise_split_input": ("row", True),
    "rowwise_rep": ("row", True),
}


class LinearSplit(NamedTuple):
    """With `gather`, a column layer gathers its output and a row layer takes a whole input."""

    kind: Kind
    gather: bool
    part: Slice  # Of the weight.


@dataclass(frozen=True)
class TensorPlan:
    """One rank's share. Names are those of `TracedModel.modules_of`."""

    linears: dict[str, LinearSplit]  # By module.
    slices: dict[str, Slice]  # By parameter.
    shapes: tuple[AttentionShape | None, ...]  # By layer.


class _Linear(NamedTuple):
    """A layer to split: `features` along `axis`, in `units` that must each stay in one piece."""

    name: str
    layer: int
    kind: Kind
    gather: bool
    axis: int
    features: int
    units: int
    unit: Literal["features", "attention heads", "KV heads"]

    def divides(self, degree: int) -> bool:
        return self.units % degree == 0 or (self.unit == "KV heads" and degree % self.units == 0)

    def part(self, degree: int, rank: int) -> Slice:
        first, count = rank * self.units // degree, max(1, self.units // degree)
        width = self.features // self.units
        return Slice(self.axis, first * width, (first + count) * width)


def tensor_plan(traced_model: TracedModel, degree: int, rank: int) -> TensorPlan:
    if not 0 <= rank < degree:
        raise ConfigError(f"there is no rank {rank} in a tensor-parallel degree of {degree}")
    plan_linears = _checked_linears(traced_model, degree) if degree > 1 else []
    linears, slices, shapes = {}, {}, list(traced_model.shapes)
    for linear in plan_linears:
        part = slices[f"{linear.name}.weight"] = linear.part(degree, rank)
        linears[linear.name] = LinearSplit(linear.kind, linear.gather, part)
        if (
            linear.kind == "column"
            and traced_model.model.get_submodule(linear.name).bias is not None
        ):
            slices[f"{linear.name}.bias"] = part._replace(axis=0)
        if linear.unit != "features" and (whole := traced_model.shapes[linear.layer]):
            heads, kv_heads = whole.heads // degree, max(1, whole.kv_heads // degree)
            shapes[linear.layer] = replace(whole, heads=heads, kv_heads=kv_heads)
    return TensorPlan(linears, slices, tuple(shapes))


def legal_degrees(traced_model: TracedModel) -> list[int]:
    """In ascending order, from 1. No degree exceeds the number of attention heads."""
    try:
        linears = _linears(traced_model)
    except ConfigError:
        return [1]
    max_degree = min(shape.heads for shape in traced_model.shapes if shape)
    return [n for n in range(1, max_degree + 1) if all(linear.divides(n) for linear in linears)]


def rank_layers(traced_model: TracedModel, degree: int) -> tuple[LayerDescription, ...]:
    """Each layer's parameters and attention shape on one rank. All ranks hold the same amount."""
    plan = tensor_plan(traced_model, degree, 0)
    return tuple(
        replace(traced_model.describe_layer(index, plan.slices), attention=shape)
        for index, shape in enumerate(plan.shapes)
    )


def _checked_linears(traced_model: TracedModel, degree: int) -> list[_Linear]:
    linears, legal = _linears(traced_model), legal_degrees(traced_model)
    if degree in legal:
        return linears
    reason = next(
        (f"the {x.units} {x.unit} of {x.name}" for x in linears if not x.divides(degree)),
        f"the model's {min(shape.heads for shape in traced_model.shapes if shape)} attention heads",
    )
    listed = ", ".join(map(str, legal))
    raise ConfigError(f"tp {degree} does not divide {reason}. These degrees would: {listed}")


def _unsplit_feature(traced_model: TracedModel) -> str | None:
    layers, specs = range(len(traced_model.layers)), list(filter(None, traced_model.attention))
    features = {
        "experts": any(map(traced_model.experts, layers)),
        "recurrent state": any(trace.mixers for trace in traced_model.trace.layers),
        "attention sinks": any(spec.sinks for spec in specs),
        "latent or sparse attention": not all(spec.is_plain for spec in specs),
        "shared KV": len({spec.kv_owner for spec in specs}) < len(specs),
        "per-layer inputs": bool(traced_model.trace.carried_shapes),
    }
    return next((name for name, present in features.items() if present), None)


def _linears(traced_model: TracedModel) -> list[_Linear]:
    model_type, only_one = traced_model.config.model_type, "so the only tensor-parallel degree is 1"
    if feature := _unsplit_feature(traced_model):
        raise ConfigError(f"a model with {feature} cannot be split over ranks, {only_one}")
    if not traced_model.config.base_model_tp_plan:
        raise ConfigError(f"model type {model_type!r} has no tp_plan in Transformers, {only_one}")
    if model_type not in SPLIT_TYPES:
        raise ConfigError(f"model type {model_type!r} is untested on several ranks, {only_one}")
    names = {module: name for name, module in traced_model.model.named_modules()}
    linears = [
        linear
        for index, layer in enumerate(traced_model.layers)
        for linear in _layer_linears(traced_model, index, names[layer])
    ]
    if not linears:
        raise ConfigError(f"the model's tp_plan names none of its layers, {only_one}")
    return linears


def _layer_linears(traced_model: TracedModel, index: int, path: str) -> Iterator[_Linear]:
    if not (spec := traced_model.attention[index]):
        return
    attention, shape = spec.module, spec.shape
    styles = {
        module: (name, *style)
        for name, module in traced_model.layers[index].named_modules(prefix=path)
        if (style := _style(traced_model, name))
    }
    inside = set(attention.modules())
    # A parameter that spans the heads, such as a norm across them, needs them all on each rank.
    whole_heads = any(
        parameter.shape != (shape.head_size,)
        for module in inside - styles.keys()
        for parameter in module.parameters(recurse=False)
    )
    for module, (name, kind, gather) in styles.items():
        gather |= whole_heads and module in inside
        axis = int((kind == "row") != getattr(module, "transposed", False))
        features = module.weight.shape[axis]
        linear = _Linear(name, index, kind, gather, axis, features, features, "features")
        if gather or module not in inside:
            yield linear
        elif features % (shape.heads * shape.head_size) == 0:  # GPT-NeoX fuses qkv head by head.
            yield linear._replace(units=shape.heads, unit="attention heads")
        else:
            yield linear._replace(units=shape.kv_heads, unit="KV heads")


def _style(traced_model: TracedModel, name: str) -> tuple[Kind, bool] | None:
    pattern = re.sub(
        r"\.\d+\.", ".*.", name.removeprefix(f"{traced_model.model.base_model_prefix}.")
    )
    style = (traced_model.config.base_model_tp_plan or {}).get(pattern)
    if style is None or style.startswith("replicated"):
        return None
    if style not in _STYLES:
        raise ConfigError(
            f"the model's tp_plan splits {name} as {style!r}, which is not supported, "
            "so the only tensor-parallel degree is 1"
        )
    return _STYLES[style]

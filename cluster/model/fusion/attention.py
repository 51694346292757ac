"""Recognise attention that is not latent or sparse."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import nn

from cluster.messages import AttentionShape
from cluster.model.fusion.recipe import KINDS, Norm, Part, Recipe, shape_of, weighted

_INPUTS = "qkv_proj", "q_gate_proj", "q_proj", "k_proj", "v_proj", "gate_proj", "g_proj"
_OUTPUTS = "o_proj", "out_proj"
_NORMS = {
    "query": ("q_norm", "q_layernorm", "query_layernorm", "qk_norm"),
    "key": ("k_norm", "k_layernorm", "key_layernorm", "qk_norm"),
    "value": ("v_norm",),
}


class Heads(NamedTuple):
    """Head `h` has `size` values, from `column + h * stride` in the output of one of the inputs."""

    matrix: int
    column: int
    stride: int
    size: int


@dataclass
class Attention(Part):
    inputs: list[nn.Module]
    output: nn.Module
    heads: dict[str, Heads]  # The query's, key's and value's, and those of any gate of the output.
    norms: dict[str, Norm]  # By the same names. Each is for one head, or over all.
    rotates_first: bool  # Its norms follow RoPE.
    kv_owner: int
    is_basic: bool  # Its KV is its own, and it has no more than Qwen3's.

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        model, index = recipe.model, recipe.index
        spec, trace = model.attention[index], model.trace.layers[index]
        if not (spec and spec.module is module) or spec.shape.latent or spec.shape.selected:
            return None
        # At an illegal cut, layers share more than `hidden`. KV is all that a kernel can share.
        cuts = model.trace.illegal_cuts & {index, index + 1} - {0}
        readers = [(one.kv_owner, i) for i, one in enumerate(model.attention) if one]
        if not all(any(owner < cut <= reader for owner, reader in readers) for cut in cuts):
            return None
        assert trace.attention
        inside, shape, size = weighted(module), spec.shape, trace.shape[-1]
        head, value = trace.attention.key_size, trace.attention.value_size
        inputs = [inside.pop(name) for name in _INPUTS if name in inside]
        outputs = [shape_of(inside[name]) for name in _OUTPUTS if name in inside]
        if head < value or outputs != [(size, shape.heads * value)]:
            return None
        [output] = (inside.pop(name) for name in _OUTPUTS if name in inside)
        children, norms = dict(module.named_children()), dict[str, Norm]()
        for kind, names in _NORMS.items():
            for name in filter(children.__contains__, names):
                norm = Norm.sized(children[name], head)
                count = shape.heads if kind == "query" else shape.kv_heads
                if norm and len(norm.weight) in (head, count * head):
                    norms[kind] = norm
                    inside.pop(name, None)
        widths = tuple(one[0] if one[1:] == (size,) else 0 for one in map(shape_of, inputs))
        layouts = _layouts(shape, value)
        if inside or not (heads := layouts.get(widths)):
            return None
        if ("key" in heads) != (spec.kv_owner == index) or (value < head and "value" in norms):
            return None
        rotates_first = "query_layernorm" in children
        is_basic = heads == next(iter(layouts.values())) and list(norms) in ([], ["query", "key"])
        is_basic &= spec.is_plain and head == value and not (cuts or trace.carried or rotates_first)
        is_basic &= all(norm.is_rms for norm in norms.values())
        return cls(module, inputs, output, heads, norms, rotates_first, spec.kv_owner, is_basic)


def _layouts(shape: AttentionShape, value: int) -> dict[tuple[int, ...], dict[str, Heads]]:
    """By the widths of the input matrices. The first is the usual one."""
    head = shape.head_size
    q, k, v = shape.heads * head, shape.kv_heads * head, shape.kv_heads * value
    query, key = Heads(0, 0, head, head), Heads(1, 0, head, head)
    usual = {"query": query, "key": key, "value": Heads(2, 0, value, value)}
    gated = {"query": Heads(0, 0, 2 * head, head), "gate": Heads(0, head, 2 * head, head)}
    joined = {"key": Heads(0, q, head, head), "value": Heads(0, q + k, value, value)}
    return {
        (q, k, v): usual,
        (q, k, v, shape.heads * value): usual | {"gate": Heads(3, 0, value, value)},
        (q, k, v, shape.heads): usual | {"gate": Heads(3, 0, 1, 1)},
        (2 * q, k, v): usual | gated,
        (q + k + v,): usual | joined,
        (q, k): usual | {"value": key},
        (q,): {"query": query, "value": query},  # Of shared values, only the size matters.
    }


KINDS.append(Attention)

"""Recognise attention that is not latent or sparse, and whose KV is its own."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import nn

from cluster.model.fusion.recipe import KINDS, Norm, Part, Recipe, shape_of, weighted

_INPUTS = "qkv_proj", "q_proj", "k_proj", "v_proj", "gate_proj"
_OUTPUTS = "o_proj", "out_proj"
_NORMS = {
    "query": ("q_norm", "q_layernorm", "qk_norm"),
    "key": ("k_norm", "k_layernorm", "qk_norm"),
    "value": ("v_norm",),
}


class Heads(NamedTuple):
    """Head `h` begins at `column + h * stride` in the output of one of the `inputs`."""

    matrix: int
    column: int
    stride: int


@dataclass
class Attention(Part):
    inputs: list[nn.Module]
    output: nn.Module
    heads: dict[str, Heads]  # The query's, key's and value's, and those of any gate of the output.
    norms: dict[str, Norm]  # By the same names. Each is for one head, or over all.
    is_basic: bool  # It has a matrix each for queries, keys and values, and at most Qwen3's norms.

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        spec, trace, index = recipe.model.attention[recipe.index], recipe.model.trace, recipe.index
        if not (spec and spec.module is module) or spec.shape.latent or spec.shape.selected:
            return None
        # At an illegal cut, layers share more than `hidden`.
        if trace.layers[index].carried or trace.illegal_cuts & {index, index + 1} - {0}:
            return None
        inside, shape, size = weighted(module), spec.shape, trace.layers[index].shape[-1]
        head, children = shape.head_size, dict(module.named_children())
        q, kv = shape.heads * head, shape.kv_heads * head
        inputs = [inside.pop(name) for name in _INPUTS if name in inside]
        outputs = [inside.pop(name) for name in _OUTPUTS if name in inside]
        norms = dict[str, Norm]()
        for kind, names in _NORMS.items():
            for name in filter(children.__contains__, names):
                norm = Norm.sized(children[name], head)
                if norm and len(norm.weight) in (head, q if kind == "query" else kv):
                    norms[kind] = norm
                    inside.pop(name, None)
        first, second, third, fourth = (Heads(matrix, 0, head) for matrix in range(4))
        plain = {"query": first, "key": second, "value": third}
        by_widths = {
            (q, kv, kv): plain,
            (q, kv, kv, q): plain | {"gate": fourth},
            (q, kv): plain | {"value": second},
            (2 * q, kv, kv): plain
            | {"query": Heads(0, 0, 2 * head), "gate": Heads(0, head, 2 * head)},
            (q + 2 * kv,): plain | {"key": Heads(0, q, head), "value": Heads(0, q + kv, head)},
        }
        shapes = list(map(shape_of, inputs))
        if inside or list(map(shape_of, outputs)) != [(size, q)]:
            return None
        if not (heads := by_widths.get(tuple(one[0] for one in shapes if one[1:] == (size,)))):
            return None
        is_basic = spec.is_plain and heads == plain and list(norms) in ([], ["query", "key"])
        return cls(module, inputs, outputs[0], heads, norms, is_basic)


KINDS.append(Attention)

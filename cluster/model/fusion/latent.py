"""Recognise latent attention, with DeepSeek's index if it is sparse."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from cluster.model.fusion.recipe import KINDS, Norm, Part, Recipe, shape_of, weighted
from cluster.model.hf.attention_spec import AttentionSpec
from cluster.model.layers.sparse import TokenIndexer


@dataclass
class LatentAttention(Part):
    spec: AttentionSpec
    linears: dict[str, nn.Module]  # By their names in the kernel.
    norms: dict[str, Norm]
    index_heads: int

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        specs, index, trace = recipe.model.attention, recipe.index, recipe.model.trace
        if not ((spec := specs[index]) and spec.module is module and (latent := spec.latent)):
            return None
        if spec.kv_owner != index or trace.layers[index].carried:
            return None
        # Only the latest selection is kept.
        indexers = [one.indexer for one in specs[: index + 1] if one and one.indexer]
        if spec.selector and not (
            isinstance(spec.selector, TokenIndexer) and spec.selector is indexers[-1]
        ):
            return None
        inside, shape, size = weighted(module), spec.shape, trace.layers[index].shape[-1]
        queries = shape.heads * (latent.plain_size + shape.head_size - shape.latent)
        rank = getattr(inside.get("q_a_proj"), "out_features", 0)
        wanted = {
            "kv": ("kv_a_proj_with_mqa", shape.head_size, size),
            "output": ("o_proj", size, shape.heads * latent.value_size),
            "query_down": ("q_a_proj", rank, size) if rank else ("q_proj", queries, size),
        }
        norm_sizes = {"kv_norm": ("kv_a_layernorm", shape.latent)}
        if rank:
            wanted["query_up"] = "q_b_proj", queries, rank
            norm_sizes["query_norm"] = "q_a_layernorm", rank
        for name in inside.keys() & {"g_proj", "gate_proj"}:  # For each head, or for each value.
            is_by_head = shape_of(inside[name])[:1] == (shape.heads,)
            wanted["gate"] = name, shape.heads * (1 if is_by_head else latent.value_size), size
        heads = 0
        if indexer := spec.indexer:
            inside |= weighted(inside.pop("indexer"))
            heads = indexer.module.weights_proj.out_features
            norm_sizes["index_norm"] = "k_norm", indexer.width
            wanted["index_key"] = "wk", indexer.width, size
            wanted["index_weights"] = "weights_proj", heads, size
            wanted["index_query"] = "wq_b", heads * indexer.width, rank
        if inside.keys() != {"kv_b_proj", *(one[0] for one in (wanted | norm_sizes).values())}:
            return None
        if any(list(shape_of(inside[name])) != sizes for name, *sizes in wanted.values()):
            return None
        norms = {
            kind: norm
            for kind, (name, width) in norm_sizes.items()
            if isinstance(norm := recipe.parts.get(inside[name]), Norm)
            and len(norm.weight) == width
        }
        linears = {kind: inside[name] for kind, (name, *_) in wanted.items()}
        return cls(module, spec, linears, norms, heads) if len(norms) == len(norm_sizes) else None


KINDS.append(LatentAttention)

"""Recognise the common block shape, and hand a run of such layers to the fused kernel."""

from typing import Any

import numpy as np
import torch

from cluster.kernels.cpu import fused
from cluster.kernels.cpu.attention import PagedCache
from cluster.messages import BatchLayout
from cluster.model.modules import PackedLinear

_MATRICES = {
    "self_attn.q_proj": "query", "self_attn.k_proj": "key", "self_attn.v_proj": "value",
    "self_attn.o_proj": "output", "mlp.gate_proj": "gate", "mlp.up_proj": "up",
    "mlp.down_proj": "down",
}  # fmt: skip
_NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
_HEAD_NORMS = {"self_attn.q_norm": "query_norm", "self_attn.k_norm": "key_norm"}


def layer_records(layers: list[Any], caches: list[PagedCache]) -> np.ndarray | None:
    """The kernel's view of `layers`, or None if their parts are not the common ones.

    Matching parts do not prove matching arithmetic: the caller compares the two on a trial.
    """
    records = np.zeros(len(layers), fused.LAYER)
    for record, layer, cache in zip(records, layers, caches, strict=True):
        parts = {name: m for name, m in layer.named_modules() if list(m.parameters(recurse=False))}
        if parts.keys() - _HEAD_NORMS.keys() != _MATRICES.keys() | _NORMS.keys():
            return None
        for name, part in parts.items():
            if name in _MATRICES and isinstance(part, PackedLinear):
                record[_MATRICES[name]] = part.record
                continue
            size = (
                cache.shape.head_size if name in _HEAD_NORMS else parts["mlp.up_proj"].in_features
            )
            if not hasattr(part, "variance_epsilon") or part.weight.shape != (size,):
                return None
            record[(_NORMS | _HEAD_NORMS)[name]] = part.weight.data_ptr(), part.variance_epsilon
        record["cache"] = cache.record
    sizes = [records[name][field] for name in fused.MATRICES for field in ("panels", "depth")]
    return records if all((size == size[0]).all() for size in sizes) else None


def run_fused(
    records: np.ndarray, hidden: torch.Tensor, rotation: Any, layout: BatchLayout, threads: int
) -> torch.Tensor:
    """`rotation` is the model's own (cos, sin), so every kind of RoPE scaling carries over."""
    cos, sin = (part[0].contiguous().numpy() for part in rotation)
    if cos.shape[1] != records["cache"]["size"][0]:
        return hidden  # Part of each head is left unturned. The trial sees this and declines.
    hidden = hidden.clone(memory_format=torch.contiguous_format)
    fused.run_layers(hidden[0].numpy(), records, cos, sin, layout, threads)
    return hidden

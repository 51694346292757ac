"""Recognise Llama-style layers, and pass consecutive ones to the fused CPU kernel."""

from itertools import groupby
from typing import Any

import numpy as np
import torch

from cluster.kernels.cpu import fused, matmul
from cluster.kernels.cpu.attention import PagedCache
from cluster.kernels.cpu.matmul import Panels
from cluster.messages import BatchLayout

Layouts = tuple[BatchLayout, BatchLayout]  # In the main pool, and in the window pool.

_MATRICES = {
    "self_attn.q_proj": "query", "self_attn.k_proj": "key", "self_attn.v_proj": "value",
    "self_attn.o_proj": "output", "mlp.gate_proj": "gate", "mlp.up_proj": "up",
    "mlp.down_proj": "down",
}  # fmt: skip
_NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
_HEAD_NORMS = {"self_attn.q_norm": "query_norm", "self_attn.k_norm": "key_norm"}


class PackedProduct:
    """A linear layer's product. The fused kernel reads the same `record`."""

    def __init__(self, matrix: Panels, bias: torch.Tensor | None, threads: int) -> None:
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (0, matmul.padded(len(bias)) - len(bias)))
        self._matrix, self._bias, self._threads = matrix, bias, threads
        self.record = matrix.record(bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return matmul.linear(x, self.record, self._matrix.columns, self._threads)

    def of_rows(self, x: np.ndarray) -> np.ndarray:
        return matmul.product(x, self.record, self._matrix.columns, self._threads)


def layer_records(layers: list[Any], caches: list[PagedCache]) -> np.ndarray | None:
    """The fused kernel's records for `layers`, or None if their modules are not Llama-style.

    Matching modules do not prove matching arithmetic: the caller compares both on a trial batch.
    """
    records = np.zeros(len(layers), fused.LAYER)
    for record, layer, cache in zip(records, layers, caches, strict=True):
        parts = {name: m for name, m in layer.named_modules() if list(m.parameters(recurse=False))}
        if parts.keys() - _HEAD_NORMS.keys() != _MATRICES.keys() | _NORMS.keys():
            return None
        if len(parts.keys() & _HEAD_NORMS.keys()) == 1:
            return None
        for name, part in parts.items():
            if name in _MATRICES and isinstance(getattr(part, "product", None), PackedProduct):
                record[_MATRICES[name]] = part.product.record
                continue
            size = (
                cache.shape.head_size if name in _HEAD_NORMS else parts["mlp.up_proj"].in_features
            )
            if not hasattr(part, "variance_epsilon") or part.weight.shape != (size,):
                return None
            record[(_NORMS | _HEAD_NORMS)[name]] = part.weight.data_ptr(), part.variance_epsilon
        # The kernel assumes these sizes, which a q_proj that also outputs a gate would not have.
        shape, widths = cache.shape, [parts[f"self_attn.{x}_proj"].out_features for x in "qkv"]
        if widths != [n * shape.head_size for n in (shape.heads, shape.kv_heads, shape.kv_heads)]:
            return None
        record["cache"] = cache.record
    sizes = [records[name][field] for name in fused.MATRICES for field in ("panels", "depth")]
    return records if all((size == size[0]).all() for size in sizes) else None


class FusedLayers:
    """Replaces consecutive layers of the model with one kernel call."""

    def __init__(self, records: np.ndarray, threads: int) -> None:
        self._records, self._threads = records, threads
        # Consecutive layers whose caches are in one pool, and whether that is the window pool.
        self._runs: list[tuple[np.ndarray, bool]] = []
        for is_windowed, run in groupby(range(len(records)), (records["cache"]["window"] > 0).item):
            indices = list(run)
            self._runs.append((records[indices[0] : indices[-1] + 1], is_windowed))

    def use(self, caches: list[PagedCache]) -> None:
        self._records["cache"] = [cache.record for cache in caches]

    def run(self, layouts: Layouts, hidden_states: torch.Tensor, *_: Any, **options: Any) -> Any:
        """Uses the model's own RoPE (cos, sin), so every kind of RoPE scaling works."""
        cos_sin, size = options.get("position_embeddings"), self._records["cache"]["size"][0]
        if not isinstance(cos_sin, tuple) or cos_sin[0].shape[2:] != (size,):
            # RoPE does not cover the whole head. The trial then fails, and the layers stay unfused.
            return hidden_states
        cos, sin = (part[0].contiguous().numpy() for part in cos_sin)
        hidden = hidden_states.clone(memory_format=torch.contiguous_format)
        self.update(hidden[0].numpy(), cos, sin, layouts)
        return hidden

    def update(self, hidden: Any, cos: np.ndarray, sin: np.ndarray, layouts: Layouts) -> None:
        for records, is_windowed in self._runs:
            fused.run_layers(hidden, records, cos, sin, layouts[is_windowed], self._threads)


class FusedHead:
    """Replaces the final RMSNorm and the LM head."""

    def __init__(self, norm: Any, product: PackedProduct) -> None:
        self._norm = np.array([(norm.weight.data_ptr(), norm.variance_epsilon)], fused.NORM)[0]
        self._product = product

    @classmethod
    def of(cls, modules: list[Any]) -> "FusedHead | None":
        """None unless `modules` are those two. The caller checks the result on a trial batch."""
        match modules:
            case [norm, head] if isinstance(getattr(head, "product", None), PackedProduct):
                fits = hasattr(norm, "variance_epsilon") and norm.weight.shape == (
                    head.in_features,
                )
                return cls(norm, head.product) if fits else None
        return None

    def run(self, hidden: np.ndarray) -> np.ndarray:
        """`hidden` is overwritten."""
        fused.normalise(hidden, self._norm, hidden.shape[1], 1, hidden)
        return self._product.of_rows(hidden)

"""Recognise the usual shapes of a layer, and pass consecutive ones to the fused CPU kernel."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from cluster.kernels.cpu.attention.paged import PagedCache
from cluster.kernels.cpu.layers import fused
from cluster.messages import BatchLayout
from cluster.model.backends.cpu_experts import PackedProduct
from cluster.model.backends.cpu_moe import FusedMoe, activation_of, record_of

Layouts = tuple[BatchLayout, BatchLayout]  # In the main pool, and in the window pool.

_ATTENTION = {
    "self_attn.q_proj": "query", "self_attn.k_proj": "key", "self_attn.v_proj": "value",
    "self_attn.o_proj": "output",
}  # fmt: skip
_MLP = {"mlp.gate_proj": "gate", "mlp.up_proj": "up", "mlp.down_proj": "down"}
_HEAD_NORMS = {"self_attn.q_norm": "query_norm", "self_attn.k_norm": "key_norm"}
_NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
_SANDWICH = _NORMS | {
    "post_attention_layernorm": "attended_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


def _norm_record(module: Any, held: list[torch.Tensor]) -> tuple[int, int, float] | None:
    """Its weight is added to `held`. Some families store that less one."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if epsilon is None or len(list(module.parameters())) != 1 or module.weight.dim() != 1:
        return None
    weight = module.weight.detach()
    gains = module(torch.full_like(weight, 1e4)[None])[0]
    is_offset = (gains - weight - 1).abs().sum() < (gains - weight).abs().sum()
    held.append(weight + 1 if is_offset else weight)
    return held[-1].data_ptr(), len(weight), epsilon


def _fill(record: Any, layer: Any, cache: PagedCache, held: list[torch.Tensor]) -> bool:
    """False if its modules are not of a shape that the kernel has."""
    parts = {name: m for name, m in layer.named_modules() if list(m.parameters(recurse=False))}
    blocks = {n: m.forward for n, m in layer.named_children() if isinstance(m.forward, FusedMoe)}
    parts = {name: m for name, m in parts.items() if name.partition(".")[0] not in blocks}
    matrices = _ATTENTION | ({} if blocks else _MLP)
    norms = _SANDWICH if "pre_feedforward_layernorm" in parts else _NORMS
    norms = norms | (_HEAD_NORMS if "self_attn.q_norm" in parts else {})
    if parts.keys() != matrices.keys() | norms.keys() or len(blocks) > 1:
        return False
    fields = {field: record_of(parts[name]) for name, field in matrices.items()}
    fields |= {field: _norm_record(parts[name], held) for name, field in norms.items()}
    if blocks:
        fields["moe"] = blocks.popitem()[1].record
    else:
        fields["activation"] = activation_of(getattr(layer.mlp, "act_fn", torch.neg))
    if any(value is None for value in fields.values()):
        return False
    for field, value in fields.items():
        record[field] = value
    record["cache"], record["rotates"] = cache.record[0], getattr(layer.self_attn, "use_rope", True)
    record["residual_scale"] = getattr(layer, "residual_multiplier", 1.0)
    # The kernel assumes these sizes, which a q_proj that also outputs a gate would not have.
    shape, size = cache.shape, parts["self_attn.o_proj"].out_features
    widths = [n * shape.head_size for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
    sizes = {"query_norm": (shape.head_size, widths[0]), "key_norm": (shape.head_size, widths[1])}
    return widths == [parts[f"self_attn.{x}_proj"].out_features for x in "qkv"] and all(
        record[field]["size"] in sizes.get(field, (size,)) for field in norms.values()
    )


class Run(NamedTuple):
    """Consecutive layers whose caches are in one pool. They have one kind of RoPE too."""

    first: int  # Among the range's layers.
    layers: fused.Layers
    is_windowed: bool


class FusedLayers:
    """Replaces consecutive layers of the model with one kernel call for each of its `runs`."""

    def __init__(self, records: np.ndarray, held: list[torch.Tensor], threads: int) -> None:
        self._records, self._held, self._threads, self.runs = records, held, threads, list[Run]()
        for is_windowed, run in groupby(range(len(records)), (records["cache"]["window"] > 0).item):
            indices = list(run)
            own = records[indices[0] : indices[-1] + 1]
            layers = fused.Layers(own, int(own["attention_norm"]["size"][0]))
            self.runs.append(Run(indices[0], layers, is_windowed))

    @classmethod
    def of(cls, layers: list[Any], caches: list[PagedCache], threads: int) -> "FusedLayers | None":
        """Matching modules do not prove matching arithmetic: the caller must compare on a trial."""
        records, held = np.zeros(len(layers), fused.LAYER), list[torch.Tensor]()
        each = zip(records, layers, caches, strict=True)
        return cls(records, held, threads) if all(_fill(*one, held) for one in each) else None

    def use(self, caches: list[PagedCache]) -> None:
        self._records["cache"] = np.concatenate([cache.record for cache in caches])

    def run(
        self, run: Run, layouts: Layouts, hidden_states: torch.Tensor, *args: Any, **options: Any
    ) -> Any:
        """Uses the model's own RoPE (cos, sin), so every kind of RoPE scaling works."""
        cos_sin = options.get("position_embeddings")
        size = run.layers.records["cache"]["size"].min()
        if not isinstance(cos_sin, tuple) or cos_sin[0].dim() != 3 or cos_sin[0].shape[2] > size:
            return hidden_states  # The trial then fails, and the layers stay unfused.
        hidden = hidden_states.clone(memory_format=torch.contiguous_format)
        self.update(hidden[0].numpy(), torch.cat(cos_sin).float().numpy(), layouts, [run])
        return hidden

    def update(
        self,
        hidden: np.ndarray,
        rope: np.ndarray,
        layouts: Layouts,
        runs: list[Run] | None = None,
        only_kv: bool = False,
    ) -> None:
        """`rope` is [cos and sin, rows, rotated columns]. See `fused.Layers.run`."""
        for run in runs or self.runs:
            is_cut_short = only_kv and run is self.runs[-1]
            run.layers.run(hidden, rope, layouts[run.is_windowed], self._threads, is_cut_short)


class FusedHead:
    """Replaces the final RMSNorm and the LM head."""

    def __init__(self, norm: Any, held: list[Any], product: PackedProduct, divisor: float) -> None:
        self._norm, self._held = np.array([norm], fused.NORM)[0], held
        self._product, self._divisor = product, np.float32(divisor)

    @classmethod
    def of(cls, modules: list[Any], divisor: float = 1.0) -> "FusedHead | None":
        """None unless `modules` are those two. The caller checks the result on a trial batch."""
        match modules:
            case [norm, head] if record_of(head) is not None:
                record = _norm_record(norm, held := list[torch.Tensor]())
                fits = record and record[1] == head.in_features
                return cls(record, held, head.product, divisor) if fits else None
        return None

    def run(self, hidden: np.ndarray) -> np.ndarray:
        """`hidden` is overwritten."""
        fused.normalise(hidden, self._norm, hidden.shape[1], hidden)
        logits = self._product.of_rows(hidden)
        return logits if self._divisor == 1 else np.divide(logits, self._divisor, out=logits)

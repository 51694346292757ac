"""A Llama-style layer on a GPU: its norms, RoPE and gate fused, and its projections joined.

An MLP of any other kind, such as a mixture of experts, stays Transformers' own.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from cluster.kernels.gpu import block
from cluster.kernels.gpu.attention import DeviceCache
from cluster.kernels.gpu.block import RmsNorm, Rotation
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.messages import AttentionShape
from cluster.model.backends.cuda import DeviceProduct
from cluster.model.layers.linear import first_of
from cluster.model.layers.parallel import ColumnParallelLinear

# Called with the name of a part that is not fused, what runs it, and its input.
Call = Callable[[str, Callable[[torch.Tensor], Any], torch.Tensor], Any]

_LAYER = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_QKV, _HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
_GATE_UP = "gate_proj", "up_proj"


def _directly(_: str, work: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Any:
    return work(x)


class FusedBlock:
    """Matching modules do not prove matching arithmetic: `fused_trial.py` compares the two."""

    def __init__(self, layer: Any) -> None:
        self.layer, attention, mlp = layer, layer.self_attn, layer.mlp
        self.rotary_columns = 0  # The trial finds this.
        self._norms = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms: Any = None
        if hasattr(attention, "q_norm"):
            self._head_norms = _norm(attention.q_norm), _norm(attention.k_norm)
        self._qkv = _Joined(getattr(attention, name) for name in _QKV)
        self.is_gated = (
            _children(mlp) == {*_GATE_UP, "down_proj", "act_fn"}
            and "silu" in type(mlp.act_fn).__name__.lower()
            and all(_product(getattr(mlp, name)) for name in _GATE_UP)
        )
        if self.is_gated:
            self._gate_up = _Joined(getattr(mlp, name) for name in _GATE_UP)

    @classmethod
    def of(cls, layer: Any, shape: AttentionShape) -> "FusedBlock | None":
        """None unless the layer has the modules, and the sizes, that the kernels assume."""
        if _children(layer) != _LAYER:
            return None
        attention, projections = layer.self_attn, {*_QKV, "o_proj"}
        if _children(attention) not in (projections, projections | set(_HEAD_NORMS)):
            return None
        products = [_product(getattr(attention, name)) for name in _QKV]
        widths = [n * shape.head_size for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
        if [product and product.matrix.columns for product in products] != widths:
            return None
        hidden_size = attention.q_proj.weight.shape[1]
        sizes = dict.fromkeys((layer.input_layernorm, layer.post_attention_layernorm), hidden_size)
        sizes |= {m: shape.head_size for n, m in attention.named_children() if n in _HEAD_NORMS}
        fits = all(
            hasattr(norm, "variance_epsilon")
            and {name: p.shape for name, p in norm.named_parameters()} == {"weight": (size,)}
            for norm, size in sizes.items()
        )
        return cls(layer) if fits else None

    def run(
        self,
        cache: DeviceCache,
        layout: DeviceLayout,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        call: Call = _directly,
    ) -> torch.Tensor:
        """Uses the model's own RoPE (cos, sin), so every kind of RoPE scaling works."""
        cos, sin = position_embeddings
        hidden, x = block.add_and_normalise(hidden_states[0], None, self._norms[0])
        rotation = Rotation(cos[0], sin[0], self.rotary_columns)
        projected = call("qkv", self._qkv, x)
        x = block.rotate_and_store(projected, self._head_norms, rotation, cache, layout.slots)
        x = call("attention", lambda query: cache.attend_stored(layout, query), x)
        x = call("o_proj", self.layer.self_attn.o_proj, x.flatten(1))
        hidden, x = block.add_and_normalise(x, hidden, self._norms[1])
        if not self.is_gated:
            return hidden + call("mlp", lambda rows: first_of(self.layer.mlp(rows[None])), x)
        x = block.silu_and_multiply(*call("gate_up", self._gate_up, x))
        return (hidden + call("down_proj", self.layer.mlp.down_proj, x))[None]


class _Joined:
    """Linear layers with one input. Neighbours whose weights have one form share a product."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._runs: list[tuple[DeviceProduct, list[int]]] = []
        products: Iterable[Any] = map(_product, modules)
        for _, run in itertools.groupby(products, lambda p: (p.matrix.form, p.bias is None)):
            matrices, biases = zip(*((p.matrix, p.bias) for p in run), strict=True)
            matrix = type(matrices[0]).join(matrices) if matrices[1:] else matrices[0]
            bias = None if biases[0] is None else torch.cat(biases)
            self._runs.append((DeviceProduct(matrix, bias), [m.columns for m in matrices]))

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [part for product, sizes in self._runs for part in product(x).split(sizes, 1)]


def _product(module: Any) -> DeviceProduct | None:
    if isinstance(module, ColumnParallelLinear) and not module.gather_output:
        module = module.local
    product = getattr(module, "product", None)
    return product if isinstance(product, DeviceProduct) else None


def _children(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}


def _norm(module: Any) -> RmsNorm:
    return RmsNorm(module.weight, module.variance_epsilon)

"""The modules by which sparse attention indexes a context, or compresses it.

Transformers' own `forward` scores every key of one request at once. These classes take from such a
module only its work on each token and on each group of tokens. `attention_layer.py` does the rest.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from cluster.cache_spec import CacheSpec
from cluster.errors import ModelError
from cluster.kernels.pages import Selection
from cluster.model.layers.linear import Layer, LayerOutput


class Pooling:
    """Turns each `stride` tokens into one row, by reading the pending rows of the last `span`."""

    stride: int
    span: int
    width: int
    pending_width: int

    def pool(self, rows: torch.Tensor, firsts: torch.Tensor) -> torch.Tensor:
        """`rows` is [groups, span, width]. `firsts` has the position at which each group begins."""
        raise NotImplementedError

    @property
    def pending_spec(self) -> CacheSpec:
        return CacheSpec("pending", 1, self.pending_width, self.span)


class Indexer:
    """Picks `budget` keys for each token: those with the most sum of weight * relu(query . key)."""

    pooling: Pooling | None = None  # Without one, each token has a key.
    budget: int
    width: int

    def __init__(self, module: Any) -> None:
        self.module, self._own_forward = module, module.forward
        self.arguments: dict[str, Any] = {}  # Of the module, in this step.
        self.selection: Selection | None = None  # Its last. Later layers may use it too.
        module.forward = self._record

    @property
    def stride(self) -> int:
        return self.pooling.stride if self.pooling else 1

    @property
    def specs(self) -> list[CacheSpec]:
        index = CacheSpec("index", 1, self.width, stride=self.stride)
        return [index, self.pooling.pending_spec] if self.pooling else [index]

    def project(self, **arguments: Any) -> "Projected":
        raise NotImplementedError

    def _record(self, hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
        """The model gets placeholders, by which a trace sees which layers use this indexer."""
        self.arguments = arguments | {"hidden_states": hidden_states}
        indices = _placeholder(hidden_states)
        vars(indices)["indexer"] = self
        return indices


class Projected(NamedTuple):
    queries: torch.Tensor  # [tokens, heads, width]
    weights: torch.Tensor  # [tokens, heads]. A positive factor common to all changes no choice.
    rows: torch.Tensor  # Each token's key, or its pending row.


class _Captured(Exception):
    pass


class _Capture:
    """Stands for the cache and then for the keys, and stops `forward` as it multiplies by them."""

    def update_compressed_states(self, keys: torch.Tensor, *_: object) -> "_Capture":
        self.keys = keys
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in ("transpose", "float", "unsqueeze"):
            raise AttributeError(name)
        return lambda *_: self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Captured(args[0])


class TokenIndexer(Indexer):
    """DeepSeek's sparse attention. Families rotate its queries and keys in their own ways."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.budget, self.width = module.index_topk, module.wk.out_features

    def project(self, **arguments: Any) -> Projected:
        hidden, capture = arguments["hidden_states"], _Capture()
        counts = torch.arange(hidden.shape[1] + 1, device=hidden.device)[None]  # No padding.
        try:
            self._own_forward(**arguments | {"attention_mask": counts, "cache": capture})
        except _Captured as captured:
            queries = captured.args[0][0].to(hidden.dtype)
            return Projected(queries, self.module.weights_proj(hidden)[0], capture.keys[0])
        raise ModelError(f"{type(self.module).__name__} scores its keys in its own way")


class MeanIndexer(Indexer):
    """Qwen's: a key is the mean of a group's, and picks the whole group."""

    pooling: "_MeanPooling"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.pooling = _MeanPooling(module)
        self.budget, self.width = module.token_budget // self.stride, module.index_head_dim

    def project(self, **arguments: Any) -> Projected:
        module, (cos, sin) = self.module, arguments["position_embeddings"]
        both = module.index_qk_proj(arguments["hidden_states"]).unflatten(2, (-1, self.width))
        queries = _rotate(module, module.q_layernorm(both[:, :, :-1]), cos, sin)[0]
        # The key is rotated after pooling, to the group's first position.
        angles = torch.nn.functional.pad(torch.stack([cos, sin], 2), (0, self.width - cos.shape[2]))
        self.pooling.rotated = cos.shape[2]
        rows = torch.cat([both[:, :, -1:], angles], 2)[0].flatten(1)
        return Projected(queries, torch.ones_like(queries[..., 0]), rows)


class _MeanPooling(Pooling):
    def __init__(self, module: Any) -> None:
        self._module, self.rotated = module, 0
        self.stride = self.span = module.compress_ratio
        self.width, self.pending_width = module.index_head_dim, 3 * module.index_head_dim

    def pool(self, rows: torch.Tensor, firsts: torch.Tensor) -> torch.Tensor:
        keys, cos, sin = rows[None].chunk(3, -1)
        keys = self._module.k_layernorm(keys.float().mean(2, keepdim=True).to(rows.dtype))
        angles = (part[:, :, 0, : self.rotated] for part in (cos, sin))
        return _rotate(self._module, keys, *angles)[0, :, 0]


class GatedPooling(Pooling):
    """DeepSeek V4's: a softmax over the group, and perhaps the one before it, in each column."""

    def __init__(self, module: Any) -> None:
        self._module, self.stride, self.width = module, module.compress_rate, module.head_dim
        self.span = self.stride * module.kv_proj.out_features // self.width
        self.pending_width = 2 * module.kv_proj.out_features

    def pending(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._module.kv_proj(hidden), self._module.gate_proj(hidden)], -1)[0]

    def pool(self, rows: torch.Tensor, firsts: torch.Tensor) -> torch.Tensor:
        module, stride = self._module, self.stride
        values, gates = rows.chunk(2, -1)
        gates = gates + module.position_bias.repeat(self.span // stride, 1)
        if self.span > stride:  # A row's first half is for the next group.
            earlier = gates[:, :stride].masked_fill(firsts[:, None, None] < 1, -torch.inf)
            values = torch.cat(
                [values[:, :stride, : self.width], values[:, stride:, self.width :]], 1
            )
            gates = torch.cat([earlier[..., : self.width], gates[:, stride:, self.width :]], 1)
        pooled = (values * gates.softmax(1, dtype=torch.float32).to(rows.dtype)).sum(1)
        return _rotate_to(module, module.kv_norm(pooled)[None, :, None], firsts[None])[0, :, 0]


class GatedIndexer(Indexer):
    """DeepSeek V4's, which picks compressed rows."""

    pooling: GatedPooling

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.pooling = GatedPooling(module)
        self.budget, self.width = module.index_topk, module.head_dim

    def project(self, **arguments: Any) -> Projected:
        module, hidden = self.module, arguments["hidden_states"]
        queries = module.q_b_proj(arguments["q_residual"]).unflatten(2, (-1, self.width))
        queries = _rotate_to(module, queries, arguments["position_ids"])[0]
        return Projected(
            queries, module.scorer.weights_proj(hidden)[0], self.pooling.pending(hidden)
        )


class Compressor:
    """Attention sees a window of tokens and, beside it, the whole context as pooled rows.

    The attention module runs as if it had only the window.
    """

    def __init__(self, attention: Any) -> None:
        self._attention, self._own_forward = attention, attention.forward
        module = attention.compressor
        self.pooling = GatedPooling(module)
        self.indexer = GatedIndexer(module.indexer) if module.indexer else None
        self.arguments: dict[str, Any] = {}
        attention.forward = self._without_compressor
        attention.q_a_norm.register_forward_hook(self._keep_residual)

    @property
    def specs(self) -> list[CacheSpec]:
        pooling = self.pooling
        return [CacheSpec("latent", 1, pooling.width, stride=pooling.stride), pooling.pending_spec]

    def _without_compressor(self, **arguments: Any) -> Any:
        self.arguments = dict(arguments)
        vars(self._attention)["compressor"] = None
        try:
            return self._own_forward(**arguments)
        finally:
            del vars(self._attention)["compressor"]

    def _keep_residual(self, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        self.arguments["q_residual"] = output


def adopt(module: Any) -> None:
    """If the module is sparse attention of a known kind, leave its `sparse` part to us."""
    indexer = getattr(module, "indexer", None)
    if hasattr(getattr(module, "compressor", None), "position_bias"):
        module.sparse = Compressor(module)
    elif all(hasattr(indexer, name) for name in ("wk", "weights_proj", "index_topk")):
        module.sparse = TokenIndexer(indexer)
    elif getattr(indexer, "index_kv_heads", 0) == 1 and hasattr(indexer, "index_qk_proj"):
        module.sparse = MeanIndexer(indexer)
    elif getattr(module, "skip_topk", False):
        module.forward = partial(_with_placeholder, module.forward)


def _with_placeholder(
    forward: Layer, hidden_states: torch.Tensor, **options: object
) -> LayerOutput:
    """It uses an earlier layer's selection, and refuses None, which a fused layer may pass on."""
    if options.get("prev_topk_indices", ...) is None:
        options["prev_topk_indices"] = _placeholder(hidden_states)
    return forward(hidden_states, **options)


def _placeholder(hidden: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(hidden[..., :1], dtype=torch.int32)


def _rotate(module: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """The family's own RoPE, of [1, tokens, heads, size]."""
    rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb
    return rotate(x, cos=cos, sin=sin, unsqueeze_dim=2)


def _rotate_to(module: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return _rotate(module, x, *module.rotary_emb(x, positions, layer_type="compress"))

"""The attention functions that we register with Transformers' `AttentionInterface`."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from cluster.errors import ModelError
from cluster.kernels import reference
from cluster.messages import AttentionShape
from cluster.model.layers.sparse import Indexer

PAGED, TRACED = "stagecoach_paged", "stagecoach_traced"
OWN_ATTENTION = "it computes attention or its mask in its own code, outside AttentionInterface"

_SUPPORTED = {"scaling", "softcap", "s_aux", "sliding_window"}
# Arguments that do not change the result.
_IGNORED = {
    "dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states",
    "output_router_logits", "return_dict", "logits_to_keep", "is_causal", "deterministic",
}  # fmt: skip


class MaskRule:
    """Passed in place of a mask during a trace, to reveal each layer's mask function."""

    def __init__(self, allows: Callable[..., Tensor]) -> None:
        self.allows = allows
        self.window: tuple[int, bool] | None = None  # Its length, and whether it is a chunk.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ModelError(OWN_ATTENTION)

    def __getitem__(self, _: object) -> NoReturn:
        raise ModelError(OWN_ATTENTION)

    __add__ = __radd__ = __getitem__


class Call(NamedTuple):
    """One call of attention in a trace. Tensors are [1, heads, tokens, head size]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: MaskRule | Tensor | None
    options: dict[str, Any]


def _paged(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    # [1, heads, tokens, head size] in, [1, tokens, heads, head size] out.
    return module.attend(*(t[0].transpose(0, 1) for t in (query, key, value)))[None], None


def _traced(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Each token attends only to itself, so any mixing that remains comes from other code."""
    if not (on_attention := getattr(module, "on_attention", None)):
        raise ModelError(f"{type(module).__name__} attends outside the layers")
    on_attention(Call(module, query, key, value, attention_mask, options))
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    return (value + (query * key).mean(3, keepdim=True)).sin().transpose(1, 2).contiguous(), None


AttentionInterface.register(PAGED, _paged)
AttentionInterface.register(TRACED, _traced)
AttentionMaskInterface.register(TRACED, lambda mask_function, **_: MaskRule(mask_function))


def shape_of(call: Call, max_positions: int) -> AttentionShape:
    """Describe a layer's attention. Raise `ModelError` for anything the kernels would ignore."""
    module, query, key, value, mask, options = call
    name = type(module).__name__
    known = _SUPPORTED | _IGNORED | ({"indices"} if indexer_of(call) else set())
    if unknown := [k for k, v in options.items() if k not in known and v is not None]:
        raise ModelError(f"{name} passes {', '.join(unknown)} to attention")
    if not (indexer_of(call) or isinstance(mask, MaskRule)):
        raise ModelError(f"{name} attends with a mask of its own, or with none")
    if False in (options.get("is_causal"), getattr(module, "is_causal", None)):
        raise ModelError("its attention is bidirectional")
    if key.shape[:3] != value.shape[:3] or key.shape[2] != query.shape[2]:
        raise ModelError(f"{name} does not have one key and one value for each token")
    if options.get("s_aux") is not None and sinks_name(call) is None:
        raise ModelError(f"{name} computes its attention sinks")
    window, is_chunked = 0, False
    if isinstance(mask, MaskRule) and not indexer_of(call):
        window, is_chunked = mask.window = mask.window or _window(mask, max_positions)
    if not window and 0 < (options.get("sliding_window") or 0) < max_positions:
        raise ModelError(f"{name} states a sliding window that its mask does not have")
    scale = options.get("scaling")
    return AttentionShape(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=max(query.shape[3], value.shape[3]),
        scale=query.shape[3] ** -0.5 if scale is None else float(scale),
        window=window,
        soft_cap=options.get("softcap") or 0.0,
        is_chunked=is_chunked,
        latent=key.shape[3] if key is value else 0,
    )


def indexer_of(call: Call) -> Indexer | None:
    """The `Indexer` that picks the call's keys, if any. It may be an earlier layer's."""
    return getattr(call.options.get("indices"), "indexer", None)


def sinks_name(call: Call) -> str | None:
    """The name of the attention-sink parameter: a score per head that enters every softmax."""
    sinks = call.options.get("s_aux")
    return next(
        (name for name, p in call.module.named_parameters(recurse=False) if p is sinks), None
    )


def check_arithmetic(call: Call, shape: AttentionShape) -> None:
    """Compare with the family's eager attention, which may use settings that no argument shows."""
    name = type(call.module).__name__
    eager = getattr(sys.modules[type(call.module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise ModelError(f"{name} has no plain attention to compare ours with")
    random = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(t.shape, generator=random) for t in call[1:4])
    # Spread the scores from about a sink's size to where any soft cap would change them.
    query *= torch.logspace(-1, 1.5, query.shape[2])[:, None] / shape.scale / key.shape[3] ** 0.5
    mask = torch.full((query.shape[2],) * 2, -torch.inf).triu(1)[None, None]
    theirs = eager(call.module, query, key, value, mask, **call.options)[0][0]
    query, key, value = (t[0].transpose(0, 1) for t in (query, key, value))
    sinks = call.options.get("s_aux")
    ours = reference.attention(query, key, value, shape.scale, 0, shape.soft_cap, sinks)
    if theirs.shape != ours.shape or not torch.allclose(theirs, ours, atol=1e-3):
        raise ModelError(f"{name} does more in attention than scale, cap, mask and softmax")


def _window(mask: MaskRule, length: int) -> tuple[int, bool]:
    keys, zero = torch.arange(length), torch.tensor(0)

    def seen(query: int) -> Tensor:
        return mask.allows(zero, zero, torch.tensor(query), keys).expand(length)

    if seen(0)[1:].any():
        raise ModelError("its attention is bidirectional")
    # The first token is seen from the whole of the first window, and from nowhere else.
    window = int(mask.allows(zero, zero, keys, zero).sum())
    queries = [
        q for q in (length - 1, length - 2, length // 3, window, window + 1, 0) if 0 <= q < length
    ]
    for is_chunked in False, True:
        firsts = (q - q % window if is_chunked else q + 1 - window for q in queries)
        spans = zip(queries, firsts, strict=True)
        if all(torch.equal(seen(q), (keys <= q) & (keys >= first)) for q, first in spans):
            return 0 if window == length else window, is_chunked
    raise ModelError("its mask is neither causal, a sliding window nor chunks")

"""Where Transformers' attention calls reach us, through its `AttentionInterface`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from cluster.errors import ModelError
from cluster.messages import AttentionShape

PAGED, TRACED = "stagecoach_paged", "stagecoach_traced"

# Arguments that do not change the result. A window is read from the mask, as Transformers does.
_HARMLESS = {"dropout", "position_ids", "use_cache", "sliding_window", "output_attentions"}


class MaskRule(NamedTuple):
    """Travels in place of a mask during a trace, to show which rule each layer follows."""

    allows: Callable[..., torch.Tensor]


def _paged(module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple[Any, None]:
    # [1, heads, tokens, head size] in, [1, tokens, heads, head size] out.
    return module.attend(*(t[0].transpose(0, 1) for t in (query, key, value)))[None], None


def _traced(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    module.traced = query.shape, key.shape, value.shape, attention_mask, options
    return torch.zeros_like(query).transpose(1, 2), None


AttentionInterface.register(PAGED, _paged)
AttentionInterface.register(TRACED, _traced)
AttentionMaskInterface.register(TRACED, lambda mask_function, **_: MaskRule(mask_function))


def traced_shape(module: Any, max_positions: int) -> AttentionShape:
    """How `module` attended during the trace. Anything we would not honour is an error."""
    query, key, value, mask, options = module.traced
    scale, soft_cap = options.pop("scaling", None), options.pop("softcap", None)
    unknown = [name for name, v in options.items() if name not in _HARMLESS and v is not None]
    if unknown or key != value or not isinstance(mask, MaskRule):
        feature = ", ".join(unknown) or "its own mask or value size"
        raise ModelError(f"{type(module).__name__} uses {feature}, which is not supported")
    scale = query[3] ** -0.5 if scale is None else scale
    window = _window(mask, max_positions)
    return AttentionShape(query[1], key[1], query[3], scale, window, soft_cap or 0.0)


def _window(mask: MaskRule, length: int) -> int:
    keys, zero = torch.arange(length), torch.tensor(0)
    queries = [length - 1, max(0, length - 2), length // 3, 0]
    seen = [mask.allows(zero, zero, torch.tensor(query), keys) for query in queries]
    window = int(seen[0].sum())
    for query, allowed in zip(queries, seen, strict=True):
        if not torch.equal(allowed, (keys <= query) & (keys > query - window)):
            raise ModelError("only causal and sliding-window attention masks are supported")
    return 0 if window == length else window

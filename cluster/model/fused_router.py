"""A router of experts on a GPU, in two launches where Transformers makes 7 to 20."""

import contextlib
import itertools
from typing import Any

import torch
from torch import nn

from cluster.kernels.gpu.router import Routing, choose_experts

_TRIAL_TOKENS = 16


class FusedRouter:
    """Replaces the module's `forward`. Like it, this returns logits, weights and choices."""

    def __init__(self, module: Any, routing: Routing, dtypes: list[torch.dtype]) -> None:
        self._module, self._forward = module, module.forward
        self._routing, self._dtypes = routing, dtypes

    def __call__(self, hidden: torch.Tensor, *more: Any, **options: Any) -> Any:
        if more or options:  # The trial gave none.
            return self._forward(hidden, *more, **options)
        operands: Any = (
            hidden.flatten(0, -2),
            self._module.weight,
            getattr(self._module, "bias", None),
        )
        operands = [t if t is None else t.to(self._dtypes[0]) for t in operands]
        logits = nn.functional.linear(*operands)
        return logits, *choose_experts(logits, self._routing, self._dtypes[1])


def try_fusing_routers(layer: nn.Module, dtype: torch.dtype) -> None:
    """Fuse each router whose results on random tokens are those of a routing that we know."""
    for module in layer.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.dim() == 2 and hasattr(module, "top_k"):
            random = torch.Generator().manual_seed(0)
            hidden = torch.randn(_TRIAL_TOKENS, weight.shape[1], generator=random)
            hidden *= torch.logspace(-1, 0.3, _TRIAL_TOKENS)[:, None]
            # Raised by routers that take other arguments, or return other things.
            with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
                _try_fusing(module, hidden.to(weight.device, dtype))


def _try_fusing(module: Any, hidden: torch.Tensor) -> None:
    logits, weights, choices = module(hidden)
    groups, shape = getattr(module, "num_group", 1), (len(hidden), module.top_k)
    if not weights.shape == choices.shape == shape or len(module.weight) % groups:
        return
    expected = _outcome(logits, weights, choices)
    tolerance = max(1e-5, 4 * torch.finfo(weights.dtype).eps)
    for is_sigmoid, normalises in itertools.product((False, True), (True, False)):
        routing = Routing(
            module.top_k,
            is_sigmoid,
            normalises,
            getattr(module, "routed_scaling_factor", 1.0),
            getattr(module, "e_score_correction_bias", None),
            groups,
            getattr(module, "topk_group", groups),
        )
        fused = FusedRouter(module, routing, [logits.dtype, weights.dtype])
        if torch.allclose(_outcome(*fused(hidden)), expected, rtol=tolerance, atol=1e-7):
            module.forward = fused
            return


def _outcome(logits: torch.Tensor, weights: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """The same whichever of two tied experts was chosen, and in whatever order."""
    chosen, order = logits.gather(1, choices).float().sort()
    weights = weights.gather(1, order).float()
    return torch.cat([logits.float(), weights, weights * chosen], 1)

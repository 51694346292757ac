"""Build a model with real buffers, whose parameters are each one scalar expanded to shape."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from cluster.checkpoint import causal_lm
from cluster.errors import ModelError
from cluster.model.layers import attention, sparse
from cluster.model.layers.experts import PackedExperts, adopt_weighted_inputs, is_experts
from cluster.model.layers.linear import swap_modules

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}
_LARGEST_BUFFER = 1 << 26  # Values.
# These advise packages for recurrent layers and activations, which our own kernels run.
for _name in "integrations.hub_kernels", "activations":
    logging.getLogger(f"transformers.{_name}").addFilter(
        lambda record: "falling back to" not in record.getMessage()
    )


class _LargeOnMeta(TorchFunctionMode):
    """A weight is made before it is registered, and one layer's experts may outweigh our memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args:
            shape = args[0] if isinstance(args[0], list | tuple) else args
            if math.prod(shape) > _LARGEST_BUFFER:
                return func(*args, **(kwargs or {}) | {"device": "meta"})
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Modules that are made meanwhile have real buffers, and parameters with no memory."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, no_init_weights(), _LargeOnMeta():
        yield


def build(config: PreTrainedConfig) -> PreTrainedModel:
    with on_meta():
        model = causal_lm.build(config, dtype=torch.float32, attn_implementation=attention.TRACED)
    # Zeros would hide bugs from the trace.
    empty(model, torch.device("cpu"), torch.float32, value=0.5)
    swap_modules(model)
    for module in model.modules():
        adopt_weighted_inputs(module)
        sparse.adopt(module)
        _adopt_temperature(module)
        if is_experts(module):
            module.forward = PackedExperts(module)
        elif any(p.dim() == 3 and min(p.shape) > 1 for p in module.parameters(recurse=False)):
            name = type(module).__name__
            raise ModelError(f"{name} stacks its matrices outside Transformers' experts interface")
    _remove_host_syncs(model)
    return model.eval()


def empty(model: nn.Module, device: torch.device, dtype: torch.dtype, value: float = 0.0) -> None:
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            one = torch.full((), value, dtype=dtype, device=device)
            setattr(module, name, nn.Parameter(one.expand(parameter.shape), requires_grad=False))


def place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move a model before loading. Buffers keep their dtype, since RoPE needs precision."""
    empty(model, device, dtype)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own checkpoint tensors, including persistent buffers such as router biases."""
    return dict(module.named_parameters(recurse=False)) | {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def _adopt_temperature(module: Any) -> None:
    """Llama 4 scales queries by their row in the batch. `AttentionLayer` goes by their position."""
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        module.attn_temperature_tuning = False
        module.temperature = module.floor_scale, module.attn_scale


def _remove_host_syncs(model: PreTrainedModel) -> None:
    """Disable the code that reads a tensor's values, since that forces a GPU sync."""

    def fixed(kind: str) -> str:
        # These RoPE types check for a position past `max_positions`, and do nothing before it.
        return "default" if kind in ("dynamic", "longrope") else kind

    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_, **__: None
    for module in model.modules():
        if isinstance(kinds := getattr(module, "rope_type", None), dict):
            module.rope_type = {layer_type: fixed(kind) for layer_type, kind in kinds.items()}
        elif kinds:
            module.rope_type = fixed(kinds)

"""A model with no weights, traced once to learn what runs where."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from cluster.errors import ModelError, one_line
from cluster.model import attention, families
from cluster.model.modules import swap_modules
from cluster.plan.description import LayerDescription, ModelDescription

Modules = dict[str, nn.Module]


class Skeleton:
    """Modules fall into those that run `before` the layers, the `layers`, and those `after`."""

    def __init__(self, folder: Path) -> None:
        self.config = families.read_config(folder)
        self.stored_dtype: torch.dtype = self.config.dtype or torch.float32
        self.max_positions = families.max_positions(self.config)
        try:
            self.model = _build_hollow(self.config)
            self._path, layers = next(
                (name, module)
                for name, module in self.model.named_modules()
                if isinstance(module, nn.ModuleList)
                and len(module) == self.config.num_hidden_layers
            )
            self.layers: list[Any] = list(layers)
            self.before, self.after = self._trace()
        except Exception as error:
            raise ModelError(f"cannot build the model in {folder}: {one_line(error)}") from error
        self.attention = [
            next(module for module in layer.modules() if hasattr(module, "traced"))
            for layer in self.layers
        ]
        self.shapes = [attention.traced_shape(m, self.max_positions) for m in self.attention]
        self.model.config._attn_implementation = attention.PAGED
        # Each tied weight's partner, in both directions: a checkpoint may store either.
        ties = self.model.all_tied_weights_keys
        self.ties: dict[str, str] = {**ties, **{source: copy for copy, source in ties.items()}}
        parent, _, self._attribute = self._path.rpartition(".")
        self._parent = self.model.get_submodule(parent)

    def modules_of(self, start: int, end: int) -> Modules:
        """Every module that the stage with these layers must fill, by name."""
        modules = dict(self.before) if start == 0 else {}
        for index in range(start, end):
            modules.update(self.layers[index].named_modules(prefix=f"{self._path}.{index}"))
        return modules | (self.after if end == len(self.layers) else {})

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move the model, before it is filled. Buffers keep their precision, as RoPE needs."""
        _hollow_out(self.model, device, dtype)
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def run(self, route: list[Any], **inputs: Any) -> Any:
        """The model's own `forward`, with `route` in place of its list of layers."""
        vars(self._parent)[self._attribute] = route
        return self.model(**inputs, use_cache=False, return_dict=True)

    def describe(self, dtype: str) -> ModelDescription:
        def count(modules: Modules, among: Any = None) -> int:
            return sum(
                parameter.numel()
                for prefix, module in modules.items()
                for name, parameter in module.named_parameters(prefix, recurse=False)
                if among is None or name in among
            )

        return ModelDescription(
            layers=tuple(
                LayerDescription(count(dict(layer.named_modules())), shape)
                for layer, shape in zip(self.layers, self.shapes, strict=True)
            ),
            embedding_parameters=count(self.before),
            head_parameters=count(self.after),
            tied_parameters=count(self.after, among=self.ties),
            bytes_per_parameter=getattr(torch, dtype, self.stored_dtype).itemsize,
            hidden_size=self.config.hidden_size,
            vocab_size=self.config.vocab_size,
            max_positions=self.max_positions,
        )

    def _trace(self) -> tuple[Modules, Modules]:
        outside = {
            name: module
            for name, module in self.model.named_modules()
            if not name.startswith(f"{self._path}.") and list(module.parameters(recurse=False))
        }
        order: list[nn.Module] = []
        hooks = [
            module.register_forward_pre_hook(lambda module, _: order.append(module))
            for module in (*outside.values(), self.layers[0])
        ]
        with torch.inference_mode():
            positions = torch.arange(2)[None]
            self.model(input_ids=positions, position_ids=positions, use_cache=False)
        for hook in hooks:
            hook.remove()
        first_layer = order.index(self.layers[0])
        before, after = (
            {name: module for name, module in outside.items() if module in part}
            for part in (order[:first_layer], order[first_layer:])
        )
        return before, after


def _build_hollow(config: Any) -> Any:
    """Real buffers, and parameters that are one zero each, whatever their shape."""

    def to_meta(module: nn.Module, name: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation=attention.TRACED
        )
    _hollow_out(model, torch.device("cpu"), torch.float32)
    swap_modules(model)
    _remove_reads(model)
    return model.eval()


def _hollow_out(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    zero = torch.zeros((), dtype=dtype, device=device)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(zero.expand(parameter.shape), requires_grad=False))


def _remove_reads(model: Any) -> None:
    """Turn off the code that looks at a tensor's values, since that makes a GPU wait."""

    def fixed(kind: str) -> str:
        # These look for a position past `max_positions`, and change nothing until there is one.
        return "default" if kind in ("dynamic", "longrope") else kind

    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_, **__: None
    for module in model.modules():
        if isinstance(kinds := getattr(module, "rope_type", None), dict):
            module.rope_type = {layer_type: fixed(kind) for layer_type, kind in kinds.items()}
        elif kinds:
            module.rope_type = fixed(kinds)

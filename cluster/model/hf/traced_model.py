"""A model with no weights, traced once to learn what runs where, or why it cannot be served."""

import copy
import math
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import DynamicCache

from cluster.checkpoint.joined import Slice
from cluster.errors import ModelError, one_line
from cluster.model.hf import families, weightless
from cluster.model.hf.attention_spec import AttentionSpec
from cluster.model.hf.quant_schemes import QuantSchemes
from cluster.model.hf.trace import Trace
from cluster.model.hf.tracer import trace_model
from cluster.model.layers import attention
from cluster.model.layers.experts import PackedExperts, experts_in, is_experts
from cluster.model.layers.recurrent import find_mixers
from cluster.plan.description import LayerDescription, ModelDescription

Modules = dict[str, nn.Module]


class TracedModel:
    """Modules fall into those that run `before` the layers, the `layers`, and those `after`.

    Lists are by layer. `attention` and `shapes` have None for a layer that does not attend.
    """

    def __init__(
        self,
        folder: Path,
        quantize: str | None = None,
        family: families.Family | None = None,
        trace: Trace | None = None,
    ) -> None:
        """`family` takes the place of the folder's config. With `trace`, no trace is made."""
        self.family = family or families.read_family(folder)
        self.config = self.family.config
        self.stored_dtype: torch.dtype = self.config.dtype or (
            torch.bfloat16 if self.family.quantization else torch.float32
        )
        try:
            self.max_positions = families.max_positions(self.config)
            self.model = weightless.build(self.config)
            self._find_layers()
            self.mixers = list(map(find_mixers, self.layers))
            self.trace = trace or trace_model(
                self.model, self.layers, self.mixers, self.run, self.max_positions
            )
            # Parameter names must resolve to the real layers again.
            vars(self.base).pop(self._attribute, None)
            self._find_traced_modules()
            self.shapes = [spec.shape if spec else None for spec in self.attention]
            families.check_rope(self.config, self.model)
            self.max_positions = min([self.max_positions, *self._unmasked_windows()])
            if self.trace.scales_logits and self.family.has_plain_head:
                raise ModelError("its language model scales the logits, and its own head may not")
        except ModelError as error:
            raise families.refusal(self.family.model_type, str(error)) from error
        except Exception as error:
            if attention.TRACED in str(error) or "MaskRule" in str(error):
                raise families.refusal(self.family.model_type, attention.OWN_ATTENTION) from error
            raise ModelError(f"cannot build the model in {folder}: {one_line(error)}") from error
        families.check_proven(self.family)
        self.cuts = tuple(sorted(set(range(1, len(self.layers))) - self.trace.illegal_cuts))
        self.model.config._attn_implementation = attention.PAGED
        weightless.empty(self.model, torch.device("cpu"), torch.float32)
        # Each tied weight's partner, in both directions: a checkpoint may store either.
        ties = self.model.all_tied_weights_keys
        self.ties: dict[str, str] = {**ties, **{source: copy for copy, source in ties.items()}}
        self.schemes = self._schemes(quantize)

    def quantized(self, quantize: str) -> Self:
        """The same model under another value of that setting, without a second trace."""
        other = copy.copy(self)
        other.schemes = self._schemes(quantize)
        return other

    @property
    def rotary(self) -> nn.Module | None:
        """The module that computes RoPE's cos and sin for all layers, if it has the usual name."""
        return getattr(self.base, "rotary_emb", None)

    def own_name(self, stored: str) -> str | None:
        """A stored tensor's name before Transformers' renamings, or None if it is not ours."""
        return stored

    def modules_of(self, start: int, end: int) -> Modules:
        """Every module that the stage with these layers must fill, by name."""
        modules = dict(self.before) if start == 0 else {}
        for index in range(start, end):
            modules.update(self.layers[index].named_modules(prefix=self.layer_paths[index]))
        return modules | (self.after if end == len(self.layers) else {})

    def boundary(self, cut: int) -> dict[str, tuple[int, ...]]:
        """The tensors that enter layer `cut` from another range, with one token's shape of each."""
        if not cut:
            return {}
        traces, shapes = self.trace.layers, self.trace.carried_shapes
        carried = {name: shapes[name] for trace in traces[cut:] for name in trace.carried.values()}
        return {"hidden": traces[cut - 1].shape} | carried

    def experts(self, index: int) -> list[PackedExperts]:
        return experts_in(self.layers[index])

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        weightless.place(self.model, device, dtype)

    def run(self, route: list[Any], **inputs: Any) -> Any:
        """The model's own `forward`, with `route` in place of its list of layers."""
        vars(self.base)[self._attribute] = route
        return self.model(**inputs, use_cache=False, return_dict=True)

    def describe(self, dtype: str) -> ModelDescription:
        def count(modules: Modules, among: Container[str] | None = None) -> int:
            return sum(
                parameter.numel()
                for prefix, module in modules.items()
                for name, parameter in module.named_parameters(prefix, recurse=False)
                if among is None or name in among
            )

        tied = [module for path, module in self.after.items() if f"{path}.weight" in self.ties]
        return ModelDescription(
            layers=tuple(map(self.describe_layer, range(len(self.layers)))),
            embedding_parameters=count(self.before),
            head_parameters=count(self.after),
            tied_parameters=count(self.after, among=self.ties),
            bytes_per_parameter=getattr(torch, dtype, self.stored_dtype).itemsize,
            hidden_size=self.trace.layers[0].shape[-1],
            vocab_size=self.config.vocab_size,
            max_positions=self.max_positions,
            packed_embedding=self.schemes.packing(self.before.values()),
            packed_head=self.schemes.packing(self.after.values()),
            packed_tied=self.schemes.packing(tied),
        )

    def describe_layer(
        self, index: int, slices: Mapping[str, Slice] | None = None
    ) -> LayerDescription:
        """With `slices`, the parameters are those of one rank."""

        def held(name: str, parameter: torch.Tensor) -> int:
            part = (slices or {}).get(name)
            return math.prod(part.shape_in(parameter.shape) if part else parameter.shape)

        layer, values = self.layers[index], sum(map(math.prod, self.boundary(index).values()))
        experts, spec = self.experts(index), self.attention[index]
        return LayerDescription(
            parameters=sum(
                held(*named) for named in layer.named_parameters(self.layer_paths[index])
            ),
            attention=self.shapes[index],
            shares_kv=bool(spec and spec.kv_owner != index),
            extra_caches=spec.extra_caches if spec else (),
            state_bytes=sum(mixer.state_bytes for mixer in self.mixers[index]),
            expert_parameters=sum(stack.parameters for stack in experts),
            chosen_share=max((stack.chosen_share for stack in experts), default=1.0),
            can_begin_range=not index or index in self.cuts,
            extra_inputs=max(0, values - self.trace.layers[0].shape[-1]),
            packed=self.schemes.packing(layer.modules(), slices),
            packed_experts=self.schemes.packing(filter(is_experts, layer.modules())),
        )

    def _schemes(self, quantize: str | None) -> QuantSchemes:
        layout = self.family.quantization
        return QuantSchemes(self.model, self.layers, layout, quantize, self.read_directly)

    def _find_layers(self) -> None:
        """Take as the layers the outermost `ModuleList` with the most parameters."""
        lists = {n: m for n, m in self.model.named_modules() if isinstance(m, nn.ModuleList)}
        outer = [name for name in lists if not any(name.startswith(f"{n}.") for n in lists)]
        if not outer:
            raise ModelError("it has no list of layers")
        path = max(outer, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        # Layers past the config's count are for multi-token prediction, and are never run.
        count = getattr(self.config, "num_hidden_layers", None)
        self.layers: list[Any] = list(lists[path])[:count]
        self.layer_paths = [f"{path}.{index}" for index in range(len(self.layers))]
        parent, _, self._attribute = path.rpartition(".")
        self.base: Any = self.model.get_submodule(parent)  # The module that has the layers.

    def _find_traced_modules(self) -> None:
        trace, modules = self.trace, dict(self.model.named_modules())
        self.before: Modules = {name: modules[name] for name in trace.before}
        self.after: Modules = {name: modules[name] for name in trace.after}
        self.read_directly = {(modules[path], name) for path, name in trace.read_directly}
        self.attention = [
            AttentionSpec.of(layer.attention, self.model) if layer.attention else None
            for layer in trace.layers
        ]
        for index, layer in enumerate(trace.layers):
            for mixer, found in zip(self.mixers[index], layer.mixers, strict=True):
                mixer.trace = found
            for experts, chosen in zip(self.experts(index), layer.experts_chosen, strict=True):
                experts.chosen = chosen

    def _unmasked_windows(self) -> list[int]:
        """Windows that the cache has but the mask lacks. Past one, Transformers is inconsistent."""
        layers = zip(DynamicCache(config=self.config).layers, self.shapes, strict=False)
        return [
            cache_layer.sliding_window
            for cache_layer, shape in layers
            if shape and not shape.window and getattr(cache_layer, "sliding_window", None)
        ]

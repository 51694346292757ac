"""One pass over a range of layers, through the model's own `forward`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from cluster.kernels.gpu.layout import DeviceLayout
from cluster.messages import AttentionShape, blocks_for
from cluster.model.attention_layer import AttentionLayer
from cluster.model.backends.base import BOUNDARY, Backend, Inputs, Outputs, Wanted
from cluster.model.hf.trace import LayerTrace
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.linear import Layer, LayerOutput, LayerProxy
from cluster.model.layers.recurrent import Mixer, States
from cluster.model.loading.verdicts import Verdicts
from cluster.model.spec import Layers

Tensors = dict[str, torch.Tensor]
LayerMemory = tuple[list[Any], list[States]]  # A layer's caches, and each of its mixers' slots.


class _EarlyExit(Exception):
    """Ends the model's `forward` once our layers have run."""


def _skip(hidden_states: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return hidden_states


def _skip_as(
    trace: LayerTrace, hidden_states: torch.Tensor, *_: object, **__: object
) -> LayerOutput:
    return trace.as_output(hidden_states)


class Runner:
    """Holds the KV pool and the recurrent state. Tensors on the backend's device go in and out."""

    def __init__(
        self,
        traced_model: TracedModel,
        backend: Backend,
        ranges: Sequence[Layers],
        shapes: Sequence[AttentionShape | None],
    ) -> None:
        self.traced_model, self.backend, self.ranges = traced_model, backend, ranges
        self._traces = traces = traced_model.trace.layers
        held = [index for layers in ranges for index in range(*layers)]
        specs = {i: spec for i in held if (spec := traced_model.attention[i])}
        self.attention = {  # Only the layers that own their KV.
            i: AttentionLayer(spec, shape, backend)
            for i, spec in specs.items()
            if (shape := shapes[i]) and spec.kv_owner == i
        }
        self.mixers = [mixer for index in held for mixer in traced_model.mixers[index]]
        self.max_blocks_per_seq = blocks_for(traced_model.max_positions)  # Per request.
        self._carries = any(trace.carried for trace in traces)
        self.route: list[Layer] = list(
            traced_model.layers
        )  # What runs for each. Fused kernels go here.
        self.on_allocate: list[Callable[[], None]] = []  # For kernels that hold a pool's address.
        self.verdicts = Verdicts()
        self.skips = [
            LayerProxy(layer, _skip) if trace.rest is None else LayerProxy(layer, _skip_as, trace)
            for layer, trace in zip(traced_model.layers, traces, strict=True)
        ]
        for spec in specs.values():
            spec.module.attend = partial(self._attend, self.attention[spec.kv_owner])
        for mixer in self.mixers:
            mixer.module.forward = partial(self._mix, mixer)

    def is_last(self, layers: Layers) -> bool:
        return layers[1] == len(self.traced_model.layers)

    @property
    def caches(self) -> dict[int, Any]:
        """Each layer's keys and values."""
        return {index: layer.caches[0] for index, layer in self.attention.items() if layer.caches}

    def memory_of(self, index: int) -> LayerMemory:
        caches = list(self.attention[index].caches) if index in self.attention else []
        return caches, [mixer.slots for mixer in self.traced_model.mixers[index]]

    def allocate(
        self,
        blocks: int,
        slots: int,
        window_blocks: int,
        kept: Mapping[int, LayerMemory] | None = None,
    ) -> None:
        """Layers take over what is `kept` for them, which has these sizes."""
        for index in (index for layers in self.ranges for index in range(*layers)):
            layer, mixers = self.attention.get(index), self.traced_model.mixers[index]
            if kept and index in kept:
                caches, states = kept[index]
                if layer:
                    layer.caches = list(caches)
                for mixer, state in zip(mixers, states, strict=True):
                    mixer.slots = state
                continue
            if layer:
                layer.allocate(blocks, window_blocks)
            for mixer in mixers:
                mixer.allocate(slots, self.backend.dtype, self.backend.device)
        for notify in self.on_allocate:
            notify()

    def release(self) -> None:
        for layer in self.attention.values():
            layer.caches.clear()
        for mixer in self.mixers:
            mixer.allocate(0, self.backend.dtype, self.backend.device)

    @torch.inference_mode()
    def run(
        self, layers: Layers, inputs: Inputs, boundary: Tensors, wanted: Wanted = BOUNDARY
    ) -> Outputs[torch.Tensor]:
        """Without `wanted.logits` the model's `forward` ends after `layers`."""
        start, end = layers
        self.inputs = inputs
        modules, outgoing = self.traced_model.layers, Tensors()
        route: list[Layer] = list(self.skips)
        if start:
            # The code before this range ran on zeros, so replace its result with the boundary.
            trace = self._traces[start - 1]
            incoming = trace.as_output(trace.hidden_of(boundary["hidden"]))
            route[start - 1] = LayerProxy(modules[start - 1], lambda *_, **__: incoming)
        images = inputs.images
        if images and (images.is_bidirectional or images.adds_to(start)):  # Nothing fused can.
            route[start:end] = modules[start:end]
            for i in filter(images.adds_to, range(start, end)):
                route[i] = LayerProxy(modules[i], images.add_level, i, self._traces[i], modules[i])
        else:
            route[start:end] = self.route[start:end]
        if self._carries:
            self._route_carried(layers, route, boundary, outgoing)
        if wanted.hidden:
            terms = self._traces[end - 1], route[end - 1], outgoing
            route[end - 1] = LayerProxy(modules[end - 1], _keep_hidden, *terms)
        if not wanted.logits:
            last = -1 if self._carries and not start else end - 1
            route[last] = LayerProxy(modules[last], _exit_after, route[last])
        ids, positions, hook = inputs.token_ids[None], inputs.positions[None], None
        if images:
            ids, positions = images.model_inputs(inputs.token_ids, inputs.positions)
        if images and not start:
            embedding = self.traced_model.model.get_input_embeddings()
            hook = embedding.register_forward_hook(images.replace_embeddings)
        try:
            output = self.traced_model.run(
                route, input_ids=ids, position_ids=positions, logits_to_keep=inputs.sampled_rows
            )
        except _EarlyExit:
            return Outputs(outgoing)
        finally:
            if hook:
                hook.remove()
        return Outputs(outgoing, output.logits[0])

    def _route_carried(
        self, layers: Layers, route: list[Layer], boundary: Tensors, outgoing: Tensors
    ) -> None:
        """Only the first range computes these arguments, so it goes on past its own layers."""
        (start, end), modules = layers, self.traced_model.layers
        carry: Layer = _inject_carried if start else _collect_carried
        tensors = boundary if start else outgoing
        for i in range(start, end) if start else range(end, len(route)):
            route[i] = LayerProxy(modules[i], carry, route[i], self._traces[i], tensors)
        if start:
            outgoing |= {n: boundary[n] for n in self.traced_model.boundary(end) if n != "hidden"}

    def _attend(self, layer: AttentionLayer, *query_key_value: torch.Tensor) -> torch.Tensor:
        return layer.attend(self.inputs, *query_key_value)

    def _mix(self, mixer: Mixer, *args: torch.Tensor, **options: torch.Tensor) -> LayerOutput:
        hidden_states = mixer.input_of(*args, **options)
        if chunks := self.inputs.chunks:
            return mixer.run(chunks, hidden_states)
        assert isinstance(self.inputs.layout, DeviceLayout)
        return mixer.decode(self.inputs.layout, hidden_states)


def _keep_hidden(
    trace: LayerTrace, work: Layer, outgoing: Tensors, *args: object, **options: object
) -> LayerOutput:
    output = work(*args, **options)
    outgoing["hidden"] = trace.rows_of(output)
    return output


def _exit_after(work: Layer, *args: object, **options: object) -> NoReturn:
    work(*args, **options)
    raise _EarlyExit


def _collect_carried(
    work: Layer, trace: LayerTrace, outgoing: Tensors, *args: torch.Tensor, **options: torch.Tensor
) -> LayerOutput:
    for key, name in trace.carried.items():
        outgoing[name] = (args[key] if isinstance(key, int) else options[key])[0].contiguous()
    return work(*args, **options)


def _inject_carried(
    work: Layer, trace: LayerTrace, boundary: Tensors, *args: object, **options: object
) -> LayerOutput:
    given = {key: boundary[name][None] for key, name in trace.carried.items()}
    return work(
        *(given.get(index, value) for index, value in enumerate(args)),
        **{key: given.get(key, value) for key, value in options.items()},
    )

"""One pass over a range of layers, through the model's own `forward`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cluster.messages import AttentionShape, blocks_for
from cluster.model.attention_layer import AttentionLayer
from cluster.model.backends.base import Backend, Inputs, agree
from cluster.model.fused_step import FusedStep
from cluster.model.hf.dataflow import BEFORE
from cluster.model.hf.trace import LayerTrace
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.experts import is_experts
from cluster.model.layers.linear import LayerProxy
from cluster.model.layers.recurrent import Mixer, States

if TYPE_CHECKING:
    from cluster.model.backends.cpu_fusion import FusedHead, FusedLayers
    from cluster.model.fused_block import FusedBlock

Layers = tuple[int, int]
Tensors = dict[str, torch.Tensor]
LayerMemory = tuple[list[Any], list[States]]  # A layer's caches, and each of its mixers' slots.

# The fused kernel has none of these ops, and a trial may never reach the values where they matter.
_THRESHOLD_OPS = {"clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "where", "tanh"}


class _EarlyExit(Exception):
    """Ends the model's `forward` once our layers have run."""


def _skip(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden_states


def _skip_as(trace: LayerTrace, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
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
        self.mixers = [mixer for index in held for mixer in traces[index].mixers]
        self.max_blocks_per_seq = blocks_for(traced_model.max_positions)  # Per request.
        self.keeps_final = False  # Whether `final` gets the output of the model's last layer.
        self.final = Tensors()
        self.fused: dict[Layers, FusedLayers] = {}
        self.fused_steps: dict[Layers, FusedStep] = {}
        self._carries = any(trace.carried for trace in traces)
        self.fused_blocks: dict[int, FusedBlock] = {}  # On a GPU, by layer.
        self._layers = list(traced_model.layers)  # What runs for each, unless its range is fused.
        self._skips = [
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
        return caches, [mixer.slots for mixer in self._traces[index].mixers]

    def allocate(
        self,
        blocks: int,
        slots: int,
        window_blocks: int,
        kept: Mapping[int, LayerMemory] | None = None,
    ) -> None:
        """Layers take over what is `kept` for them, which has these sizes."""
        for index in (index for layers in self.ranges for index in range(*layers)):
            layer, mixers = self.attention.get(index), self._traces[index].mixers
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
        for layers, fused in self.fused.items():
            fused.use([self.caches[index] for index in range(*layers)])

    def release(self) -> None:
        for layer in self.attention.values():
            layer.caches.clear()
        for mixer in self.mixers:
            mixer.allocate(0, self.backend.dtype, self.backend.device)

    @torch.inference_mode()
    def run(self, layers: Layers, inputs: Inputs, boundary: Tensors, head: bool) -> Tensors:
        """The boundary after `layers` or, with `head`, the `logits` of the sampled rows."""
        start, end = layers
        self._inputs = inputs
        modules, outgoing = self.traced_model.layers, Tensors()
        route: list[Any] = list(self._skips)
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
        elif layers in self.fused:
            for run in self.fused[layers].runs:
                terms = self.fused[layers].run, run, _layouts(inputs)
                route[start + run.first] = LayerProxy(modules[start + run.first], *terms)
        else:
            route[start:end] = self._layers[start:end]
        last = end - 1
        if self._carries:
            last = self._route_carried(layers, route, boundary, outgoing)
        keep = partial(LayerProxy, modules[end - 1], _keep_hidden, self._traces[end - 1])
        if self.keeps_final and start < end == len(modules):
            route[end - 1] = keep(route[end - 1], self.final)
        if not head:
            route[end - 1] = keep(route[end - 1], outgoing)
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
            return outgoing
        finally:
            if hook:
                hook.remove()
        final = {"final": self.final["hidden"]} if self.final else {}
        return {"logits": output.logits[0], **final}

    def run_to_head(
        self, layers: Layers, inputs: Inputs, boundary: Tensors
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Run the last range, and return a function from rows of the batch to their logits."""
        end = layers[1]
        if end in self.traced_model.trace.flow.illegal_cuts:  # The head reads more than `hidden`.
            every_row = torch.arange(len(inputs.token_ids), device=self.backend.device)
            logits = self.run(layers, inputs._replace(sampled_rows=every_row), boundary, head=True)
            return partial(logits["logits"].index_select, 0)
        hidden = self.run(layers, inputs, boundary, head=False)["hidden"]
        if fused := layers in self.fused_steps and self.fused_steps[layers].head:
            return lambda rows: torch.from_numpy(fused.run(hidden[rows].numpy()))

        def head(rows: torch.Tensor) -> torch.Tensor:
            each = torch.arange(len(rows), device=self.backend.device)
            own = Inputs(inputs.token_ids[rows], inputs.positions[rows], each, inputs.layout)
            return self.run((end, end), own, {"hidden": hidden[rows]}, head=True)["logits"]

        return head

    def try_fusing(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        """Fuse its blocks of experts, and then the range, if trials match Transformers' own."""
        operations, end = self.traced_model.trace.flow.operations, len(self.traced_model.layers)
        for index in (i for i in range(*layers) if not operations[i] & _THRESHOLD_OPS):
            for block in self.traced_model.layers[index].children():
                if is_experts(getattr(block, "experts", block)) and not is_experts(block):
                    self.backend.fuse_experts(block)  # type: ignore[attr-defined]
        if not all(map(self._may_fuse, range(*layers))):
            return
        caches = [self.caches[index] for index in range(*layers)]
        if not (fused := self.backend.fuse(self.traced_model.layers[slice(*layers)], caches)):
            return
        inputs = self._at_far_positions(inputs)
        expected = self.run(layers, inputs, boundary, head=False)["hidden"]
        self.fused[layers] = fused
        if not agree(self.run(layers, inputs, boundary, head=False)["hidden"], expected):
            del self.fused[layers]
        elif self.traced_model.rotary and not _THRESHOLD_OPS & (
            operations[BEFORE] | operations[end]
        ):
            self._try_fused_step(layers, inputs, boundary)

    def try_fusing_blocks(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        """On a GPU, fuse each layer that passes its own trial on this batch."""
        from cluster.model.fused_block import FusedBlock
        from cluster.model.fused_router import try_fusing_routers
        from cluster.model.fused_trial import passes_trial, try_fusing_gate

        def trial(index: int, block: FusedBlock, *args: Any, **options: Any) -> torch.Tensor:
            if passes_trial(block, self.caches[index], inputs.layout, *args, **options):
                self.fused_blocks[index] = block
            return args[0] if args else options["hidden_states"]

        for experts in (one for i in range(*layers) for one in self.traced_model.experts(i)):
            try_fusing_gate(experts, self.backend.device)
        modules, blocks = self.traced_model.layers, dict[int, FusedBlock]()
        for layer in modules[slice(*layers)]:
            try_fusing_routers(layer, self.backend.dtype)
        if self.traced_model.trace.flow.illegal_cuts - {0}:  # Layers share more than `hidden`.
            return
        for i in filter(self._may_fuse, range(*layers)):
            if block := FusedBlock.of(modules[i], self.attention[i].shape):
                blocks[i], self._layers[i] = block, LayerProxy(modules[i], trial, i, block)
        if blocks:
            self.run(layers, self._at_far_positions(inputs), boundary, head=False)
        for i in blocks:
            fused = LayerProxy(modules[i], self._run_block, i)
            self._layers[i] = fused if i in self.fused_blocks else modules[i]

    def fused_head(self) -> "FusedHead | None":
        """Only a trial can show that it matches the model's own."""
        from cluster.model.backends.cpu_fusion import FusedHead

        divisor = getattr(self.traced_model.config, "logits_scaling", 1.0)
        return FusedHead.of(list(self.traced_model.after.values()), divisor)

    def _may_fuse(self, index: int) -> bool:
        trace, operations = self._traces[index], self.traced_model.trace.flow.operations[index]
        is_plain = not (self._carries or trace.mixers or operations & _THRESHOLD_OPS)
        attention = self.attention.get(index)
        if not (attention and attention.spec.is_plain) or self.backend.kv_dtype == "int8":
            return False
        return is_plain and trace.rest is None

    def _at_far_positions(self, inputs: Inputs) -> Inputs:
        """Some layers scale their queries, but only at large positions."""
        far = torch.linspace(0, self.traced_model.max_positions - 1, len(inputs.positions))
        return inputs._replace(positions=far.to(inputs.positions))

    def _run_block(self, index: int, hidden: torch.Tensor, *_: Any, **options: Any) -> torch.Tensor:
        block, cos_sin = self.fused_blocks[index], options["position_embeddings"]
        [cache] = self.attention[index].caches
        return block.run(cache, self._inputs.layout_in(cache.shape.window), hidden, cos_sin)

    def _try_fused_step(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        """Its layers must match bit for bit, since another range may run without a `FusedStep`."""
        head = self.fused_head() if self.is_last(layers) else None
        if self.is_last(layers) and (self.keeps_final or not head):
            return
        fused_step = FusedStep(self.traced_model, self.fused[layers], head)
        positions = inputs.positions.numpy()
        incoming = boundary["hidden"].numpy().copy() if boundary else None
        with contextlib.suppress(TypeError, RuntimeError, ValueError):  # Raised by unusual modules.
            hidden = fused_step.layers(
                inputs.token_ids.tolist(), positions, _layouts(inputs), incoming
            )
            if not np.array_equal(hidden, self.run(layers, inputs, boundary, False)["hidden"]):
                return
            if head:
                logits = torch.from_numpy(head.run(hidden[inputs.sampled_rows.tolist()]))
                if not agree(logits, self.run(layers, inputs, boundary, True)["logits"]):
                    return
            self.fused_steps[layers] = fused_step

    def _route_carried(
        self, layers: Layers, route: list[Any], boundary: Tensors, outgoing: Tensors
    ) -> int:
        """Route the arguments that only the first range computes. Return the last layer to run."""
        (start, end), modules = layers, self.traced_model.layers
        if start:
            for i in range(start, end):
                route[i] = LayerProxy(
                    modules[i], _inject_carried, route[i], self._traces[i], boundary
                )
            outgoing.update(
                (n, boundary[n]) for n in self.traced_model.boundary(end) if n != "hidden"
            )
            return end - 1
        for i in range(end, len(route)):
            route[i] = LayerProxy(modules[i], _collect_carried, route[i], self._traces[i], outgoing)
        return len(route) - 1

    def _attend(self, layer: AttentionLayer, *query_key_value: torch.Tensor) -> torch.Tensor:
        return layer.attend(self._inputs, *query_key_value)

    def _mix(self, mixer: Mixer, *args: Any, **options: Any) -> Any:
        hidden_states = mixer.input_of(*args, **options)
        if chunks := self._inputs.chunks:
            return mixer.run(chunks, hidden_states)
        return mixer.decode(self._inputs.layout, hidden_states)


def _layouts(inputs: Inputs) -> tuple[Any, Any]:
    return inputs.layout, inputs.window_layout or inputs.layout


def _keep_hidden(
    trace: LayerTrace, work: Any, outgoing: Tensors, *args: Any, **options: Any
) -> Any:
    output = work(*args, **options)
    outgoing["hidden"] = trace.rows_of(output)
    return output


def _exit_after(work: Any, *args: Any, **options: Any) -> None:
    work(*args, **options)
    raise _EarlyExit


def _collect_carried(
    work: Any, trace: LayerTrace, outgoing: Tensors, *args: Any, **options: Any
) -> Any:
    for key, name in trace.carried.items():
        outgoing[name] = (args[key] if isinstance(key, int) else options[key])[0].contiguous()
    return work(*args, **options)


def _inject_carried(
    work: Any, trace: LayerTrace, boundary: Tensors, *args: Any, **options: Any
) -> Any:
    given = {key: boundary[name][None] for key, name in trace.carried.items()}
    return work(
        *(given.get(index, value) for index, value in enumerate(args)),
        **{key: given.get(key, value) for key, value in options.items()},
    )

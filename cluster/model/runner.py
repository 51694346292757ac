"""One pass over a range of layers, through the model's own `forward`."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cluster.messages import AttentionShape, blocks_for
from cluster.model.backends.base import Backend, Inputs
from cluster.model.fused_step import FusedStep
from cluster.model.hf.dataflow import BEFORE
from cluster.model.hf.trace import LayerTrace
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.linear import Stop, first_of
from cluster.model.layers.recurrent import Mixer

if TYPE_CHECKING:
    from cluster.model.backends.cpu_fusion import FusedLayers

Layers = tuple[int, int]
Tensors = dict[str, torch.Tensor]

# The fused kernel has none of these, and a trial may never reach the values at which they act.
_THRESHOLDS = {"clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "where", "tanh"}


class _Leave(Exception):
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
        # Of the layers that have a cache of their own.
        self.shapes = {
            i: shape for i in held if (shape := shapes[i]) and traced_model.kv_owners[i] == i
        }
        self.mixers = [mixer for index in held for mixer in traces[index].mixers]
        self.most_blocks = blocks_for(traced_model.max_positions)  # Of one request.
        self.caches: dict[int, Any] = {}
        self.fused: dict[Layers, FusedLayers] = {}
        self.fused_steps: dict[Layers, FusedStep] = {}
        self._carries = any(trace.carried for trace in traces)
        # A graph can hold no choice that the host makes, and has room for the hidden state alone.
        self.is_static = not (self.mixers or self._carries or any(map(traced_model.experts, held)))
        self._skips = [
            Stop(layer, _skip) if trace.rest is None else Stop(layer, _skip_as, trace)
            for layer, trace in zip(traced_model.layers, traces, strict=True)
        ]
        for index in held:
            if module := traced_model.attention[index]:
                module.attend = partial(self._attend, traced_model.kv_owners[index])
        for mixer in self.mixers:
            mixer.module.forward = partial(self._mix, mixer)

    def is_last(self, layers: Layers) -> bool:
        return layers[1] == len(self.traced_model.layers)

    def allocate(self, blocks: int, slots: int = 1) -> None:
        for index, shape in self.shapes.items():
            name = self.traced_model.sinks[index]
            sinks = getattr(self.traced_model.attention[index], name) if name else None
            self.caches[index] = self.backend.cache(shape, blocks, sinks)
        for mixer in self.mixers:
            mixer.allocate(slots, self.backend.dtype, self.backend.device)
        for layers, fused in self.fused.items():
            fused.use([self.caches[index] for index in range(*layers)])

    @torch.inference_mode()
    def run(self, layers: Layers, inputs: Inputs, boundary: Tensors, head: bool) -> Tensors:
        """The boundary after `layers` or, with `head`, the `logits` of the sampled rows."""
        start, end = layers
        self._inputs = inputs
        modules, leaving = self.traced_model.layers, Tensors()
        route: list[Any] = list(self._skips)
        if start:
            # Whatever ran before the layers here ran on zeros, and is dropped.
            entering = self._traces[start - 1].as_output(boundary["hidden"][None])
            route[start - 1] = Stop(modules[start - 1], lambda *_, **__: entering)
        if layers in self.fused:
            route[start] = Stop(modules[start], self.fused[layers].run, inputs.layout)
        else:
            route[start:end] = modules[start:end]
        last = end - 1
        if self._carries:
            last = self._carry(layers, route, boundary, leaving)
        if not head:
            route[end - 1] = Stop(modules[end - 1], _keep_hidden, route[end - 1], leaving)
            route[last] = Stop(modules[last], _leave_after, route[last])
        try:
            output = self.traced_model.run(
                route,
                input_ids=inputs.token_ids[None],
                position_ids=inputs.positions[None],
                logits_to_keep=inputs.sampled_rows,
            )
        except _Leave:
            return leaving
        return {"logits": output.logits[0]}

    def run_to_head(
        self, layers: Layers, inputs: Inputs, boundary: Tensors
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Run the last range. Gives a function from rows of the batch to their logits."""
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
        """Fuse the range if, on this trial, that gives what Transformers' layers give."""
        operations, end = self.traced_model.trace.flow.operations, len(self.traced_model.layers)
        if not self.is_static or any(
            i not in self.caches or self._traces[i].rest is not None or operations[i] & _THRESHOLDS
            for i in range(*layers)
        ):
            return
        caches = [self.caches[index] for index in range(*layers)]
        if not (fused := self.backend.fuse(self.traced_model.layers[slice(*layers)], caches)):
            return
        # Some layers scale their queries, but only at far positions.
        far = torch.linspace(0, self.traced_model.max_positions - 1, len(inputs.positions)).long()
        inputs = inputs._replace(positions=far)
        expected = self.run(layers, inputs, boundary, head=False)["hidden"]
        self.fused[layers] = fused
        if not _agree(self.run(layers, inputs, boundary, head=False)["hidden"], expected):
            del self.fused[layers]
        elif self.traced_model.rotary and not _THRESHOLDS & (operations[BEFORE] | operations[end]):
            self._try_fused_step(layers, inputs, boundary)

    def _try_fused_step(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        """Its layers must give the very same bits, since another range may do without one."""
        from cluster.model.backends.cpu_fusion import FusedHead

        head = (
            FusedHead.of(list(self.traced_model.after.values())) if self.is_last(layers) else None
        )
        if self.is_last(layers) and not head:
            return
        fused_step = FusedStep(self.traced_model, self.fused[layers], head)
        positions = inputs.positions.numpy()
        entering = boundary["hidden"].numpy().copy() if boundary else None
        with contextlib.suppress(TypeError, RuntimeError, ValueError):  # Uncommon modules.
            hidden = fused_step.layers(
                inputs.token_ids.tolist(), positions, inputs.layout, entering
            )
            if not np.array_equal(hidden, self.run(layers, inputs, boundary, False)["hidden"]):
                return
            if head:
                logits = torch.from_numpy(head.run(hidden[inputs.sampled_rows.tolist()]))
                if not _agree(logits, self.run(layers, inputs, boundary, True)["logits"]):
                    return
            self.fused_steps[layers] = fused_step

    def _carry(self, layers: Layers, route: list[Any], boundary: Tensors, leaving: Tensors) -> int:
        """Route the arguments that only the first range can make. Gives the last layer to visit."""
        (start, end), modules = layers, self.traced_model.layers
        if start:
            for i in range(start, end):
                route[i] = Stop(modules[i], _give, route[i], self._traces[i], boundary)
            leaving.update(
                (n, boundary[n]) for n in self.traced_model.boundary(end) if n != "hidden"
            )
            return end - 1
        for i in range(end, len(route)):
            route[i] = Stop(modules[i], _collect, route[i], self._traces[i], leaving)
        return len(route) - 1

    def _attend(self, index: int, *query_key_value: torch.Tensor) -> torch.Tensor:
        return self.backend.attend(self.caches[index], self._inputs.layout, *query_key_value)

    def _mix(self, mixer: Mixer, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        return mixer.run(self._inputs.chunks, hidden_states)


def _agree(ours: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool(((ours - expected).abs().amax(dim=1) <= 1e-4 * expected.abs().amax(dim=1)).all())


def _keep_hidden(work: Any, leaving: Tensors, *args: Any, **options: Any) -> Any:
    output = work(*args, **options)
    leaving["hidden"] = first_of(output)[0]
    return output


def _leave_after(work: Any, *args: Any, **options: Any) -> None:
    work(*args, **options)
    raise _Leave


def _collect(work: Any, trace: LayerTrace, leaving: Tensors, *args: Any, **options: Any) -> Any:
    for key, name in trace.carried.items():
        leaving[name] = (args[key] if isinstance(key, int) else options[key])[0].contiguous()
    return work(*args, **options)


def _give(work: Any, trace: LayerTrace, boundary: Tensors, *args: Any, **options: Any) -> Any:
    given = {key: boundary[name][None] for key, name in trace.carried.items()}
    return work(
        *(given.get(index, value) for index, value in enumerate(args)),
        **{key: given.get(key, value) for key, value in options.items()},
    )

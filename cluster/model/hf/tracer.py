"""Run a weightless model to learn what runs where, and to check that requests can be packed.

A batch concatenates many requests. That is correct only if, apart from attention and the recurrent
modules, a token's result depends on nothing but its id and its position. So the trace replaces
those two with per-token functions, runs the tokens again in another order, and compares the
results.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from cluster.errors import ModelError
from cluster.model.hf.attention_spec import read_attention
from cluster.model.hf.dataflow import BEFORE, Dataflow, origin_of
from cluster.model.hf.trace import LayerTrace, Trace
from cluster.model.layers.attention import Call
from cluster.model.layers.experts import experts_in
from cluster.model.layers.linear import LayerProxy, PackedEmbedding, PackedLinear, first_of
from cluster.model.layers.recurrent import Mixer

_TOKENS = 13  # Unlike any size in a config, so that an arange over the tokens is recognisable.
_SHUFFLED = [9, 2, 12, 0, 5, 6]
_MIXES_TOKENS = "it mixes tokens outside attention, or ignores position_ids"
_USES_ROW_ORDER = "it takes positions from the order of its input, not from position_ids"


def trace_model(
    model: PreTrainedModel,
    layers: list[nn.Module],
    mixers: list[list[Mixer]],
    run: Callable[..., CausalLMOutput],
    max_positions: int,
) -> Trace:
    """`run` is the model's `forward` over a given list of layers."""
    with _one_thread():
        tracer = _Tracer(model, layers, mixers, run, max_positions)
    names, flow = {module: name for name, module in model.named_modules()}, tracer.flow
    attention = read_attention(tracer.calls, names, max_positions)
    for index, layer in enumerate(tracer.layers):
        layer.attention, layer.mixers = attention[index], [mixer.trace for mixer in mixers[index]]
        layer.experts_chosen = [experts.chosen for experts in experts_in(layers[index])]
    layer_of = {module: index for index, layer in enumerate(layers) for module in layer.modules()}
    for module, name in names.items():
        allowed = {layer_of[module]} if module in layer_of else {BEFORE, len(layers)}
        if flow.steps_using[module] - allowed:
            raise ModelError(f"{name} is shared by layers, or runs between them")
    return Trace(
        tracer.layers,
        [name for module, name in names.items() if BEFORE in flow.steps_using[module]],
        [name for module, name in names.items() if len(layers) in flow.steps_using[module]],
        tracer.carried_shapes,
        tracer.vocab_size,
        tracer.scales_logits,
        flow.illegal_cuts,
        {(names[module], name) for module, name in flow.read_directly},
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, each of a trace's many small ops would wait for torch's other threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Tracer:
    def __init__(
        self,
        model: PreTrainedModel,
        layers: list[nn.Module],
        mixers: list[list[Mixer]],
        run: Callable[..., CausalLMOutput],
        max_positions: int,
    ) -> None:
        self.layers, self._mixers = [LayerTrace() for _ in layers], mixers
        self.calls: list[list[Call]] = [[] for _ in layers]
        self.carried_shapes: dict[str, tuple[int, ...]] = {}
        self.flow = Dataflow(model, tokens := min(_TOKENS, max_positions))
        self._names: dict[torch.Tensor, str] = {}
        self._order: list[int] = []
        self._recorded: list[torch.Tensor] = []  # Activations of the first pass, tokens first.
        self._expected: Iterator[torch.Tensor] | None = None  # What a later pass must match.
        self._mixer_runs: dict[
            Any, tuple[Mixer, torch.Tensor, torch.Tensor]
        ] = {}  # Input and output.
        self._last_product = torch.empty(1, 0)
        route = [LayerProxy(layer, self._layer, index, layer) for index, layer in enumerate(layers)]
        positions = torch.arange(tokens)
        ids = (7 * positions + 3) % model.config.vocab_size
        rows = torch.tensor([row for row in _SHUFFLED if row < tokens])

        def logits_of(kept: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
            batch = {name: values[None] for name, values in inputs.items()}
            logits = run(route, **batch, logits_to_keep=kept).logits[0]
            if self._order != list(range(len(layers))):
                raise ModelError("it does not run each layer once, in order")
            if len(logits) != len(kept):
                raise ModelError("it cannot compute the logits of chosen tokens alone")
            return logits

        with torch.no_grad(), self._placeholders(model, layers):
            with self.flow:  # Two rows of logits will do, and each is large.
                logits = logits_of(rows[:2], input_ids=ids, position_ids=positions)
            if origin_of(logits).row_dependent:
                raise ModelError(_USES_ROW_ORDER)
            self.vocab_size = logits.shape[1]
            self.scales_logits = not torch.equal(logits, self._last_product[0])

            self._mismatch_error, self._expected = (
                _MIXES_TOKENS,
                (recorded[rows] for recorded in self._recorded),
            )
            # Add a token at the last position, which must not change how the others are encoded.
            far = torch.cat([rows, torch.tensor([max_positions - 1])])
            again = logits_of(positions[:2], input_ids=ids[far % tokens], position_ids=far)
            self._compare(again, logits)
            for mixer, hidden, output in self._mixer_runs.values():
                mixer.check(hidden, output)

            self._mismatch_error, self._expected = (
                "its positions do not start at 0",
                iter(self._recorded),
            )
            self._compare(logits_of(rows[:2], input_ids=ids), logits)

    def _observe(self, rows: torch.Tensor) -> torch.Tensor:
        """Record `rows`, or later compare. Return the recorded rows, so rounding cannot grow."""
        if self._expected is None:
            if origin_of(rows).row_dependent:
                raise ModelError(_USES_ROW_ORDER)
            self._recorded.append(rows.clone())
            return rows
        expected = next(self._expected)
        self._compare(rows[: len(expected)], expected)
        return torch.cat([expected, rows[len(expected) :]])

    def _compare(self, found: torch.Tensor, expected: torch.Tensor) -> None:
        if not (found - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise ModelError(self._mismatch_error)

    def _layer(self, index: int, layer: nn.Module, *args: Any, **options: Any) -> Any:
        if self._expected is not None:
            output, trace = layer(*args, **options), self.layers[index]
            hidden = trace.hidden_of(self._observe(trace.rows_of(output)))
            return (hidden, *output[1:]) if isinstance(output, tuple) else hidden
        self._order.append(index)
        self.flow.step, trace = index, self.layers[index]
        arguments: list[tuple[Any, Any]] = [*enumerate(args), *options.items()]
        for key, value in arguments:
            if key not in (0, "hidden_states") and self._is_carried(value):
                trace.carried[key] = name = self._names.setdefault(value, f"layer{index}.{key}")
                self.carried_shapes[name] = tuple(value.shape[2:])
                self.flow.boundary.append(value)
        output = layer(*args, **options)
        hidden = first_of(output)
        trace.streams_first = hidden.dim() == 4 and self._is_by_token(hidden[0])
        if not (trace.streams_first or self._is_by_token(hidden)):
            raise ModelError("its hidden state is not laid out by token")
        trace.rest = (None,) * (len(output) - 1) if isinstance(output, tuple) else None
        trace.shape = tuple(self._observe(trace.rows_of(hidden)).shape[1:])
        self.flow.step, self.flow.boundary = index + 1, [hidden]
        return output

    def _is_by_token(self, value: Any) -> bool:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return is_float and value.shape[:2] == (1, self.flow.tokens)

    def _is_carried(self, value: Any) -> bool:
        return self._is_by_token(value) and origin_of(value)[:2] == (BEFORE, True)

    def _attention(self, calls: list[Call], call: Call) -> None:
        if self._expected is None:
            calls.append(call)
        for part in call.query, call.key, call.value:
            self._observe(part[0].transpose(0, 1))

    def _mixer(self, calls: list[Call], mixer: Mixer, *args: Any, **options: Any) -> Any:
        hidden = args[0] if args else options["hidden_states"]
        kind = type(mixer.module), *(parameter.shape for parameter in mixer.module.parameters())
        # Run one mixer of each kind, since they are slow at full size.
        if self._expected is None and kind in self._mixer_runs:
            same_kind, read = self._mixer_runs[kind][0], self.flow.read_directly
            mixer.trace = same_kind.trace
            counterparts = dict(
                zip(same_kind.module.modules(), mixer.module.modules(), strict=True)
            )
            read |= {
                (counterparts[module], name) for module, name in read if module in counterparts
            }
        elif self._expected is None:
            before, output = len(calls), mixer.own_forward(*args, **options)
            if len(calls) > before:
                raise ModelError(f"{type(mixer.module).__name__} keeps a state inside attention")
            mixer.learn(rows := mixer.input_of(*args, **options), output)
            self._mixer_runs[kind] = mixer, rows.clone(), first_of(output).clone()
        self._observe(hidden[0])
        return mixer.as_output(hidden.sin())

    @contextmanager
    def _placeholders(self, model: nn.Module, layers: list[nn.Module]) -> Iterator[None]:
        packed: list[Any] = [
            m for m in model.modules() if isinstance(m, PackedLinear | PackedEmbedding)
        ]
        hooks = [module.register_forward_hook(self._made_by) for module in packed]
        for module in packed:
            module.set_tracing(True)
        for layer, calls, mixers in zip(layers, self.calls, self._mixers, strict=True):
            for module in layer.modules():
                vars(module)["on_attention"] = partial(self._attention, calls)
            for mixer in mixers:
                mixer.module.forward = partial(self._mixer, calls, mixer)
        yield
        for module, hook in zip(packed, hooks, strict=True):
            module.set_tracing(False)
            hook.remove()
        for mixer in chain(*self._mixers):
            mixer.module.forward = mixer.own_forward
        for module in model.modules():
            vars(module).pop("on_attention", None)

    def _made_by(self, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if self._expected is None:
            self.flow.made_by(module, inputs, output)
            self._last_product = output.clone()

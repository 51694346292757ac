"""Run a weightless model to learn what runs where, and to check that requests can be packed.

A batch concatenates many requests. That is correct only if, apart from attention and the recurrent
modules, a token's result depends on nothing but its id and its position. So the trace replaces
those two with per-token functions, runs the tokens again in another order, and compares the
results.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from cluster.errors import ModelError
from cluster.model.hf.dataflow import BEFORE, Dataflow, origin_of
from cluster.model.layers.attention import Call
from cluster.model.layers.linear import LayerProxy, PackedEmbedding, PackedLinear, first_of
from cluster.model.layers.recurrent import Mixer, find_mixers

_TOKENS = 13  # Unlike any size in a config, so that an arange over the tokens is recognisable.
_SHUFFLED = [9, 2, 12, 0, 5, 6]
_MIXES_TOKENS = "it mixes tokens outside attention, or ignores position_ids"
_USES_ROW_ORDER = "it takes positions from the order of its input, not from position_ids"


@dataclass
class LayerTrace:
    mixers: list[Mixer]
    calls: list[Call] = field(default_factory=list)
    # Arguments computed from weights before the first layer, and their names on a boundary.
    carried: dict[int | str, str] = field(default_factory=dict)
    rest: tuple[None, ...] | None = None  # What follows the hidden state, if the output is a tuple.
    shape: tuple[int, ...] = ()  # The shape of one token's hidden state after the layer.
    streams_first: bool = False  # The hidden state is [streams, 1, tokens, size].

    def rows_of(self, output: Any) -> torch.Tensor:
        """The layer's hidden state, with a row for each token."""
        return first_of(output)[:, 0].transpose(0, 1) if self.streams_first else first_of(output)[0]

    def hidden_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.transpose(0, 1)[:, None] if self.streams_first else rows[None]

    def as_output(self, hidden: torch.Tensor) -> Any:
        return hidden if self.rest is None else (hidden, *self.rest)


class Trace:
    """`run` is the model's `forward` over a given list of layers."""

    def __init__(
        self, model: Any, layers: list[Any], run: Callable[..., Any], max_positions: int
    ) -> None:
        self.layers = [LayerTrace(find_mixers(layer)) for layer in layers]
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
        del self._last_product, self._expected
        self._recorded, self._names, self._mixer_runs, self.flow.boundary = [], {}, {}, []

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

    def _layer(self, index: int, layer: Any, *args: Any, **options: Any) -> Any:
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

    def _attention(self, trace: LayerTrace, call: Call) -> None:
        if self._expected is None:
            trace.calls.append(call)
        for part in call.query, call.key, call.value:
            self._observe(part[0].transpose(0, 1))

    def _mixer(self, trace: LayerTrace, mixer: Mixer, *args: Any, **options: Any) -> Any:
        hidden = args[0] if args else options["hidden_states"]
        kind = type(mixer.module), *(parameter.shape for parameter in mixer.module.parameters())
        # Run one mixer of each kind, since they are slow at full size.
        if self._expected is None and kind in self._mixer_runs:
            same_kind, read = self._mixer_runs[kind][0], self.flow.read_directly
            mixer.learn_from(same_kind)
            counterparts = dict(
                zip(same_kind.module.modules(), mixer.module.modules(), strict=True)
            )
            read |= {
                (counterparts[module], name) for module, name in read if module in counterparts
            }
        elif self._expected is None:
            calls, output = len(trace.calls), mixer.own_forward(*args, **options)
            if len(trace.calls) > calls:
                raise ModelError(f"{type(mixer.module).__name__} keeps a state inside attention")
            mixer.learn(rows := mixer.input_of(*args, **options), output)
            self._mixer_runs[kind] = mixer, rows.clone(), first_of(output).clone()
        self._observe(hidden[0])
        return mixer.as_output(hidden.sin())

    @contextmanager
    def _placeholders(self, model: nn.Module, layers: list[Any]) -> Iterator[None]:
        packed: list[Any] = [
            m for m in model.modules() if isinstance(m, PackedLinear | PackedEmbedding)
        ]
        hooks = [module.register_forward_hook(self._made_by) for module in packed]
        for module in packed:
            module.set_tracing(True)
        for layer, trace in zip(layers, self.layers, strict=True):
            for module in layer.modules():
                vars(module)["on_attention"] = partial(self._attention, trace)
            for mixer in trace.mixers:
                mixer.module.forward = partial(self._mixer, trace, mixer)
        yield
        for module, hook in zip(packed, hooks, strict=True):
            module.set_tracing(False)
            hook.remove()
        for module in model.modules():
            vars(module).pop("on_attention", None)

    def _made_by(self, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if self._expected is None:
            self.flow.made_by(module, inputs, output)
            self._last_product = output.clone()

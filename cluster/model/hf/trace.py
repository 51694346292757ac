"""Run a model that has no weights, to learn what runs where and to prove that it can be packed.

We lay many requests end to end. That is sound only if, apart from attention and the recurrent
modules, a token's result depends on nothing but its id and its position. So those two are
replaced by functions of one token, and the tokens are run again in another order.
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
from cluster.model.layers.linear import PackedEmbedding, PackedLinear, Stop, first_of
from cluster.model.layers.recurrent import Mixer, find_mixers

_TOKENS = 13  # Unlike any size in a config, so that a count of the tokens can be recognised.
_SHUFFLED = [9, 2, 12, 0, 5, 6]
_MIXES = "it mixes tokens outside attention, or ignores position_ids"
_COUNTS = "it takes positions from the order of its input, not from position_ids"


@dataclass
class LayerTrace:
    mixers: list[Mixer]
    calls: list[Call] = field(default_factory=list)
    # Arguments made from weights before the first layer: the name of each on a boundary.
    carried: dict[int | str, str] = field(default_factory=dict)
    rest: tuple[None, ...] | None = None  # What follows the hidden state, if it gives a tuple.
    shape: tuple[int, ...] = ()  # Of one token's hidden state, after the layer.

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
        self._seen: list[torch.Tensor] = []  # In the first pass, with tokens on the first axis.
        self._again: Iterator[torch.Tensor] | None = None  # The same rows, in a later pass.
        self._mixed: dict[Any, tuple[Mixer, torch.Tensor, torch.Tensor]] = {}  # In and out.
        self._last_product = torch.empty(1, 0)
        route = [Stop(layer, self._layer, index, layer) for index, layer in enumerate(layers)]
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

        with torch.no_grad(), self._stand_ins(model, layers):
            with self.flow:  # Two rows of logits will do, and each is large.
                logits = logits_of(rows[:2], input_ids=ids, position_ids=positions)
            if origin_of(logits).counted:
                raise ModelError(_COUNTS)
            self.vocab_size = logits.shape[1]
            self.scales_logits = not torch.equal(logits, self._last_product[0])

            self._fault, self._again = _MIXES, (seen[rows] for seen in self._seen)
            # A far token comes too, since it must not change how its neighbours are placed.
            far = torch.cat([rows, torch.tensor([max_positions - 1])])
            again = logits_of(positions[:2], input_ids=ids[far % tokens], position_ids=far)
            self._compare(again, logits)
            for mixer, hidden, output in self._mixed.values():
                mixer.check(hidden, output)

            self._fault, self._again = "its positions do not start at 0", iter(self._seen)
            self._compare(logits_of(rows[:2], input_ids=ids), logits)
        del self._last_product, self._again
        self._seen, self._names, self._mixed, self.flow.granted = [], {}, {}, []

    def _observe(self, rows: torch.Tensor) -> torch.Tensor:
        """Keep `rows` or, later, compare. Gives the kept ones, so that no rounding builds up."""
        if self._again is None:
            if origin_of(rows).counted:
                raise ModelError(_COUNTS)
            self._seen.append(rows.clone())
            return rows
        right = next(self._again)
        self._compare(rows[: len(right)], right)
        return torch.cat([right, rows[len(right) :]])

    def _compare(self, found: torch.Tensor, right: torch.Tensor) -> None:
        if not (found - right).abs().max() <= 1e-3 * right.abs().max():
            raise ModelError(self._fault)

    def _layer(self, index: int, layer: Any, *args: Any, **options: Any) -> Any:
        if self._again is not None:
            output = layer(*args, **options)
            hidden = self._observe(first_of(output)[0])[None]
            return (hidden, *output[1:]) if isinstance(output, tuple) else hidden
        self._order.append(index)
        self.flow.step, trace = index, self.layers[index]
        arguments: list[tuple[Any, Any]] = [*enumerate(args), *options.items()]
        for key, value in arguments:
            if key not in (0, "hidden_states") and self._is_carried(value):
                trace.carried[key] = name = self._names.setdefault(value, f"layer{index}.{key}")
                self.carried_shapes[name] = tuple(value.shape[2:])
                self.flow.granted.append(value)
        output = layer(*args, **options)
        hidden = first_of(output)
        if not self._is_by_token(hidden):
            raise ModelError("its hidden state is not laid out by token")
        trace.rest = (None,) * (len(output) - 1) if isinstance(output, tuple) else None
        trace.shape = tuple(hidden.shape[2:])
        self._observe(hidden[0])
        self.flow.step, self.flow.granted = index + 1, [hidden]
        return output

    def _is_by_token(self, value: Any) -> bool:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return is_float and value.shape[:2] == (1, self.flow.tokens)

    def _is_carried(self, value: Any) -> bool:
        return self._is_by_token(value) and origin_of(value)[:2] == (BEFORE, True)

    def _attention(self, trace: LayerTrace, call: Call) -> None:
        if self._again is None:
            trace.calls.append(call)
        for part in call.query, call.key, call.value:
            self._observe(part[0].transpose(0, 1))

    def _mixer(self, trace: LayerTrace, mixer: Mixer, *args: Any, **options: Any) -> Any:
        hidden = args[0] if args else options["hidden_states"]
        kind = type(mixer.module), *(parameter.shape for parameter in mixer.module.parameters())
        if self._again is None and kind in self._mixed:  # Running one is slow, at full size.
            twin, read = self._mixed[kind][0], self.flow.read_directly
            mixer.learn_from(twin)
            own = dict(zip(twin.module.modules(), mixer.module.modules(), strict=True))
            read |= {(own[module], name) for module, name in read if module in own}
        elif self._again is None:
            calls, output = len(trace.calls), mixer.own_forward(*args, **options)
            if len(trace.calls) > calls:
                raise ModelError(f"{type(mixer.module).__name__} keeps a state inside attention")
            mixer.learn(hidden, output)
            self._mixed[kind] = mixer, hidden.clone(), first_of(output).clone()
        self._observe(hidden[0])
        return mixer.as_output(hidden.sin())

    @contextmanager
    def _stand_ins(self, model: nn.Module, layers: list[Any]) -> Iterator[None]:
        packed: list[Any] = [
            m for m in model.modules() if isinstance(m, PackedLinear | PackedEmbedding)
        ]
        hooks = [module.register_forward_hook(self._made_by) for module in packed]
        for module in packed:
            module.pretend(True)
        for layer, trace in zip(layers, self.layers, strict=True):
            for module in layer.modules():
                vars(module)["on_attention"] = partial(self._attention, trace)
            for mixer in trace.mixers:
                mixer.module.forward = partial(self._mixer, trace, mixer)
        yield
        for module, hook in zip(packed, hooks, strict=True):
            module.pretend(False)
            hook.remove()
        for module in model.modules():
            vars(module).pop("on_attention", None)

    def _made_by(self, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if self._again is None:
            self.flow.made_by(module, inputs, output)
            self._last_product = output.clone()

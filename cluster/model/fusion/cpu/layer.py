"""Whole layers on a CPU: the kernels of their parts, and what they do between those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import KeyPath, key_get, keystr, tree_map_with_path

from cluster.kernels.cpu.layers import row_work
from cluster.kernels.cpu.layers.graph import HIDDEN, Graph, joined
from cluster.kernels.cpu.layers.part import Routine
from cluster.model.backends.base import Inputs
from cluster.model.fusion.cpu import ngrams
from cluster.model.fusion.cpu.attend import attend_on
from cluster.model.fusion.cpu.base import Caller, keep_bound, norm_kernel
from cluster.model.fusion.cpu.wiring import Feed, Wiring
from cluster.model.fusion.recipe import Layer, Norm
from cluster.model.fusion.trial import THRESHOLD_OPS, Call, Kernel, Trial, fuse, on_cpu
from cluster.model.hf.trace import LayerTrace
from cluster.model.layers.linear import LayerOutput, LayerProxy, first_of
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers

_EXACT = row_work.COPY, row_work.ADD, row_work.MULTIPLY  # These give torch's own bits.


@dataclass
class FusedLayer:
    runner: Runner
    trace: LayerTrace
    graph: Graph
    feeds: dict[str, Feed]  # For the graph's other inputs.
    rope: int | str | None  # The argument that has its parts' RoPE table, if they read one.
    table: int  # The same for layers that are given one table, or 0.
    given: bytes  # Its hidden state in the trial.

    def __call__(self, *args: Any, **options: Any) -> LayerOutput:
        return _Run([self]).visit(self, *args, **options)


class _Run(Caller):
    """Consecutive layers. Each notes its arguments as the model calls it, and the last runs all."""

    def __init__(self, layers: Sequence[FusedLayer]) -> None:
        self._tables: dict[int, object] = dict.fromkeys(one.table for one in layers)
        numbers = [list(self._tables).index(one.table) for one in layers]
        super().__init__(layers[0].runner, joined([one.graph for one in layers], numbers))
        self._last, self._given = layers[-1], Tensors()

    def visit(self, layer: FusedLayer, /, *args: Any, **options: Any) -> LayerOutput:
        call, trace = Call(args, options), layer.trace
        for name, feed in layer.feeds.items():
            self._given[name] = feed(call)
        if layer.rope is not None:
            self._tables[layer.table] = call.argument(layer.rope)
        if layer is not self._last:
            return trace.as_output(call.hidden)
        given, self._given = self._given | {HIDDEN: trace.rows_of(call.hidden)}, {}
        rows = self.run(given, self._tables.values(), options.get("position_ids"))
        return trace.as_output(trace.hidden_of(rows))


def fuse_range(
    runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors
) -> dict[int, FusedLayer]:
    """Fuse every part that can be. Returns the whole layers."""
    kernels = fuse(on_cpu, runner, layers, inputs, boundary)
    whole = {index: one for index, one in kernels.items() if isinstance(one, FusedLayer)}
    model = runner.traced_model
    for spec in filter(None, model.attention[slice(*layers)]):
        # Transformers' attention is handed shared KV by its owner's, and a kernel hands on none.
        owner = model.attention[spec.kv_owner]
        if owner and owner is not spec and "forward" not in vars(spec.module):
            vars(owner.module).pop("forward", None)
            if whole.pop(spec.kv_owner, None):
                runner.route[spec.kv_owner] = model.layers[spec.kv_owner]
    # In the trial a whole layer returns its input. So nothing runs between neighbours that were
    # given the same.
    keys = {index: (index - i, one.given) for i, (index, one) in enumerate(whole.items())}
    for indices in (list(same) for _, same in groupby(whole, keys.get)):
        run = _Run([whole[index] for index in indices])
        for index in indices:
            runner.route[index] = LayerProxy(model.layers[index], run.visit, whole[index])
    return whole


@on_cpu.register
def _norm(part: Norm, trial: Trial) -> Kernel | None:
    return trial.first_match(part.module, [norm_kernel(part)])


@on_cpu.register
def _layer(part: Layer, trial: Trial) -> Kernel | None:
    """Each part has its own trial. If only sums and products lie between, the whole needs none."""
    model, index, call = trial.recipe.model, trial.recipe.index, trial.call_of(part.module)
    trial.rehearse()
    for child in part.module.children():
        trial.fuse(child)
    trace, spec = model.trace.layers[index], model.attention[index]
    if trace.rows_of(call.hidden).shape[1:] != trace.shape:
        return None
    wiring, mixers = Wiring(part.module, trial.runner.backend, trial), model.mixers[index]
    unfused = (mixer for mixer in mixers if not trial.kernels.get(mixer.module))
    swaps = [swap for mixer in unfused for swap in ngrams.swaps_of(mixer, wiring, trial.runner)]
    swaps += [(spec.module, "attend", partial(attend_on, wiring, trial))] if spec else []
    args, options = _for_one_token(call, trace, wiring)
    output = wiring.run(partial(part.module, *args, **options), swaps)
    keys: list[int | str] = [*range(len(call.args)), *call.options]
    arguments = {id(call.argument(key)): key for key in keys}
    given = (one.call.options.get("position_embeddings") for one in wiring.parts)
    table, *others = {id(one) for one in given if one is not None} or {0}
    if others or (table and table not in arguments) or len(wiring.values_in(output)) != 1:
        return None
    graph = wiring.graph(wiring.run(partial(trace.rows_of, output)))
    feeds = {name: feed for name, feed in wiring.feeds.items() if name in graph.inputs}
    if index in model.trace.illegal_cuts - {0} and feeds.keys() - trace.carried.values():
        return None  # An earlier layer may have made it, and a run's layers make nothing in turn.
    for bind in wiring.binds:
        keep_bound(trial.runner, bind)
    terms = feeds, arguments.get(table), table, call.hidden.numpy().tobytes()
    layer = FusedLayer(trial.runner, trace, graph, *terms)
    own = [one.work for one in graph.operations if not isinstance(one.work, np.void)]
    if sum(isinstance(work, Routine) or work not in _EXACT for work in own) == len(wiring.parts):
        return layer

    def with_state(output: LayerOutput) -> list[Tensor]:
        states = (pool[0].flatten() for mixer in mixers for pool in mixer.slots.values())
        return [first_of(output), *(one.float().clone() for one in states)]

    return trial.first_match(part.module, [layer], call, (), with_state, THRESHOLD_OPS)


def _for_one_token(call: Call, trace: LayerTrace, wiring: Wiring) -> Any:
    """The layer's arguments, with an input of the graph for each that has a row for each token."""
    tokens = len(trace.rows_of(call.hidden))
    carried = {id(call.argument(key)): name for key, name in trace.carried.items()}

    def one(path: KeyPath, argument: object) -> object:
        if argument is call.hidden and HIDDEN not in wiring.inputs:
            return trace.hidden_of(wiring.given(HIDDEN, 1, *trace.shape))
        if not isinstance(argument, Tensor) or argument.is_complex():
            return argument
        if argument.shape[:2] != (1, tokens):
            return argument
        # Layers that are given one tensor have one name for it.
        name = carried.get(id(argument), f"{keystr(path)} {id(argument)}")
        return wiring.fed(name, partial(_argument_at, path), *argument.shape[2:])

    return tree_map_with_path(one, (call.args, call.options))


def _argument_at(path: KeyPath, call: Call) -> Tensor:
    return key_get((call.args, call.options), path)[0]

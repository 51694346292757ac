"""Whole layers on a CPU: their norms, their sums and the kernels of their other parts."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cluster.kernels.cpu.layers.fused import Operation
from cluster.kernels.cpu.layers.norm import normalise
from cluster.kernels.cpu.layers.part import Routine
from cluster.model.backends.base import Inputs
from cluster.model.fusion.cpu.base import Caller, Fused, norm_record, table_of
from cluster.model.fusion.cpu.layer_input import FedMlp
from cluster.model.fusion.layer_input import LayerInput
from cluster.model.fusion.recipe import Layer, Norm
from cluster.model.fusion.trial import Call, Kernel, Trial, Unfit, fuse, on_cpu
from cluster.model.layers.linear import LayerOutput, LayerProxy
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers


class FusedLayer(Caller):
    def __init__(
        self,
        trial: Trial,
        operations: list[Operation],
        uses_rope: bool,
        fed: dict[int | str, FedMlp],
    ) -> None:
        """`fed` has the parts that take one of the layer's arguments, by its index or name."""
        call = trial.calls[trial.recipe.layer]
        super().__init__(trial.runner, call, operations, trial.kernels)
        self.uses_rope, self.fed = uses_rope, fed
        self.given = call.hidden.numpy().tobytes() + table_of(_embeddings(call)).tobytes()

    def __call__(self, *args: Any, **options: Any) -> LayerOutput:
        for key, part in self.fed.items():
            part.feed(Call(args, options).argument(key)[0].numpy())
        return super().__call__(*args, **options)


def fuse_range(
    runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors
) -> dict[int, FusedLayer]:
    """Fuse every part that can be. Returns the whole layers."""
    kernels = fuse(on_cpu, runner, layers, inputs, boundary)
    whole = {index: one for index, one in kernels.items() if isinstance(one, FusedLayer)}
    model = runner.traced_model
    for spec in filter(None, model.attention[slice(*layers)]):
        # Transformers' attention is handed shared KV by its owner's, and a kernel hands on none.
        if (owner := model.attention[spec.kv_owner]) and "forward" not in vars(spec.module):
            vars(owner.module).pop("forward", None)
            if whole.pop(spec.kv_owner, None):
                runner.route[spec.kv_owner] = model.layers[spec.kv_owner]
    # In the trial a whole layer returns its input. So neighbours that were given the same have
    # one RoPE table, and nothing runs between them. Only its own call has a layer's own input.
    unfed = [index for index, one in whole.items() if not one.fed]
    keys = {index: (index - i, whole[index].given) for i, index in enumerate(unfed)}
    for indices in (list(same) for _, same in groupby(unfed, keys.get)):
        start, end, same = indices[0], indices[-1] + 1, [whole[index] for index in indices]
        operations = [operation for one in same for operation in one.operations]
        run = Caller(runner, same[-1].call, operations, same)
        runner.route[start:end] = runner.skips[start:end]
        runner.route[start] = LayerProxy(model.layers[start], run)
    return whole


@on_cpu.register
def _norm(part: Norm, trial: Trial) -> Kernel | None:
    def kernel(hidden_states: Tensor) -> Tensor:
        rows = hidden_states.float().reshape(-1, len(part.weight)).contiguous().numpy()
        normalise(rows, record, rows.shape[1], out := np.empty_like(rows))
        return torch.from_numpy(out).view(hidden_states.shape)

    record = norm_record(part)
    return trial.first_match(part.module, [kernel])


@on_cpu.register
def _layer(part: Layer, trial: Trial) -> Kernel | None:
    """Each part has its own trial, and the wiring is exact, so the whole needs none."""
    wiring, trace = trial.wiring(), trial.recipe.model.trace.layers[trial.recipe.index]
    call, operations, uses_rope = trial.call_of(part.module), list[Operation](), False
    if not wiring.is_known or len(trace.shape) != 1:
        return None
    fed = dict[int | str, FedMlp]()
    for index, (work, sources) in enumerate(wiring.wires, 1):
        backs = tuple(index - source for source in sources)
        if not isinstance(work, nn.Module):
            operations.append(Operation(work, backs))
            continue
        kernel, kind = trial.fuse(work), trial.recipe.parts[work]
        if kernel and isinstance(kind, Norm) and len(kind.weight) == trace.shape[0]:
            operations.append(Operation(norm_record(kind), backs))
        elif isinstance(kernel, Fused) and not _is_part(operations, sources[0]):
            operations.append(Operation(kernel.routine, backs))
            uses_rope |= _embeddings(kernel.call) is not None
            if not any(_embeddings(kernel.call) is one for one in (None, _embeddings(call))):
                raise Unfit
            if isinstance(kind, LayerInput) and isinstance(kernel, FedMlp):
                fed[kind.argument] = kernel
        else:
            return None
    parts = [_is_part(operations, value) for value in range(len(operations) + 1)]
    if not any(parts) or parts[-1] or fed.keys() != trace.carried.keys():
        return None
    return FusedLayer(trial, operations, uses_rope, fed)


def _is_part(operations: list[Operation], value: int) -> bool:
    return bool(value) and isinstance(operations[value - 1].work, Routine)


def _embeddings(call: Call) -> object:
    return call.options.get("position_embeddings")

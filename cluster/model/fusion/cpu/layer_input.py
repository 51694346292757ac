"""The CPU's kernel for a layer's own input."""

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.cpu.layers import mlp
from cluster.model.fusion.cpu.base import Fused
from cluster.model.fusion.cpu.mlp import stacks_of, write_mlp
from cluster.model.fusion.layer_input import LayerInput
from cluster.model.fusion.trial import Kernel, Trial, on_cpu


class FedMlp(Fused):
    def feed(self, rows: np.ndarray) -> None:
        """Before each run, give it the layer's input for that batch."""
        self._given = np.zeros((len(rows), padded(rows.shape[1])), np.float32)
        self._given[:, : rows.shape[1]] = rows
        self.routine.record["given"] = self._given.ctypes.data


@on_cpu.register
def _layer_input(part: LayerInput, trial: Trial) -> Kernel | None:
    given = trial.call_of(trial.recipe.layer).argument(part.argument)
    gate, down = part.mlp.projections
    call = trial.call_of(gate)
    if not torch.equal(part.activation(call.output) * given, trial.call_of(down).hidden):
        return None

    def theirs(hidden: Tensor) -> Tensor:
        return down(part.activation(gate(hidden)) * given)

    record, stacks = np.zeros(1, mlp.MLP), stacks_of(part.mlp)
    write_mlp(record[0], stacks, part.mlp.gating, trial)
    kernel = FedMlp(trial, gate, mlp.routine_of(record), (part, stacks))
    kernel.feed(given[0].numpy())
    return trial.first_match(theirs, [kernel], call)

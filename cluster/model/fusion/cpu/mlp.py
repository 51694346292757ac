"""The CPU's kernel for a dense MLP."""

import numpy as np

from cluster.kernels.cpu.layers import gates, mlp
from cluster.model.fusion.cpu.base import Fused, write_linears
from cluster.model.fusion.mlp import GELU_TANH, SILU, Mlp
from cluster.model.fusion.trial import Kernel, Trial, on_cpu

ACTIVATIONS = {SILU: gates.SILU, GELU_TANH: gates.GELU_TANH}


@on_cpu.register
def _mlp(part: Mlp, trial: Trial) -> Kernel | None:
    record = np.zeros(1, mlp.MLP)
    write_linears(record, mlp.MATRICES, part.projections)
    record["size"], record["activation"] = part.size, ACTIVATIONS[part.activation]
    return trial.first_match(part.module, [Fused(trial, part.module, mlp.routine_of(record), part)])

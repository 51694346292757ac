"""The CPU's kernel for a hyper-connection. Its module makes over a hundred calls of torch."""

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.base import team
from cluster.kernels.cpu.layers import streams
from cluster.model.fusion.streams import HyperConnection
from cluster.model.fusion.trial import Kernel, Trial, on_cpu
from cluster.model.layers.linear import LayerOutput


@on_cpu.register
def _hyper_connection(part: HyperConnection, trial: Trial) -> Kernel | None:
    def kernel(hidden_streams: Tensor) -> LayerOutput:
        x, (count, size) = hidden_streams.float().contiguous(), part.shape
        rows = x.shape[:-2]
        gates, out = torch.empty(*rows, 2 + count, count), torch.empty(*rows, size)
        addresses = x.data_ptr(), gates.data_ptr(), out.data_ptr()
        team.run(streams.routine(), record, backend.threads, rows.numel(), *addresses, 0)
        return gates[..., 1, :], gates[..., 2:, :], out

    backend, addresses = trial.runner.backend, (one.data_ptr() for one in part.parameters)
    record = np.array([(*addresses, *part.shape, part.rounds, *part.epsilons)], streams.STREAMS)
    return trial.first_match(part.module, [kernel])

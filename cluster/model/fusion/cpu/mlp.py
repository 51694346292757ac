"""The CPU's kernel for a dense MLP."""

from collections.abc import Sequence

import numpy as np

from cluster.kernels.cpu.layers import mlp
from cluster.kernels.gating import HALVES, Gating
from cluster.model.backends.cpu import CpuBackend
from cluster.model.fusion.cpu.base import Fused, matrix_record
from cluster.model.fusion.mlp import Mlp
from cluster.model.fusion.trial import Kernel, Trial, on_cpu
from cluster.model.layers.linear import GateAndUp


@on_cpu.register
def _mlp(part: Mlp, trial: Trial) -> Kernel | None:
    record, stacks = np.zeros(1, mlp.MLP), stacks_of(part)
    write_mlp(record[0], stacks, part.gating, trial)
    kernel = Fused(trial, part.module, mlp.routine_of(record), (part, stacks))
    return trial.first_match(part.module, [kernel], thresholds=part.gating.thresholds)


def stacks_of(part: Mlp) -> list[np.ndarray]:
    first, *others = (getattr(linear, "product", None) for linear in part.projections)
    inputs = [first.gate, first.up] if isinstance(first, GateAndUp) else [first]
    return [np.array([matrix_record(one)]) for one in inputs + others]


def write_mlp(record: np.void, stacks: Sequence[np.ndarray], gating: Gating, trial: Trial) -> None:
    """`stacks` has the `MATRIX` records of each projection. The caller keeps them alive."""
    backend, (*inputs, downs) = trial.runner.backend, stacks
    assert isinstance(backend, CpuBackend)
    record["routine"], record["domains"] = mlp.routine().address or 0, backend.domains.address
    for name, stack in {"gates": inputs[0], "ups": inputs[-1], "downs": downs}.items():
        record[name] = stack.ctypes.data
    gating = gating._replace(form=HALVES) if inputs[1:] else gating
    record["count"], record["gating"] = len(downs), tuple(gating)
    record["x_floats"], record["width"] = inputs[0][0]["depth"], downs[0]["depth"]
    record["up_column"] = record["width"] * (len(inputs) == 1 and gating.form == HALVES)

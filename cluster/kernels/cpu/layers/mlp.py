"""A dense MLP: down(activation(gate(x)) * up(x))."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import team
from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.routine import MATRIX, compile_routine
from cluster.kernels.cpu.base.simd import floats_of, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers.gates import gate_row
from cluster.kernels.cpu.layers.part import Routine, batch_at, fill_share

MATRICES = "gate", "up", "down"
MLP = np.dtype(
    [(name, MATRIX) for name in MATRICES] + [("size", np.int64), ("activation", np.int64)]
)
_GATE, _DOWN = range(2)


def _step(
    mlp: np.record, part: int, parts: int, step: int, batch: int, x_at: int, out_at: int, at: int
) -> int:
    rows = batch_at(batch).rows
    gate, at = rows_at(at, rows, PANEL * mlp.gate.panels)
    if step == _DOWN:
        out = rows_at(out_at, rows, PANEL * mlp.down.panels)[0]
        return fill_share(gate, mlp.down, out, part, parts)
    x, up = rows_at(x_at, rows, mlp.size)[0], rows_at(at, rows, PANEL * mlp.gate.panels)[0]
    is_done = fill_share(x, mlp.up, up, part, parts) & fill_share(x, mlp.gate, gate, part, parts)
    first, last = team.share(mlp.gate.panels, part, parts)
    for row in range(rows):
        gates, ups = floats_of(gate, row, 0), floats_of(up, row, 0)
        gate_row(gates, ups, first * PANEL, last * PANEL, mlp.activation)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "mlp", MLP)


def routine_of(record: np.ndarray) -> Routine:
    return Routine(routine(), record, _DOWN + 1, 2 * PANEL * int(record[0]["gate"]["panels"]))

"""A product on its own, or one for each group of its input's columns."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.routine import MATRIX_BYTES, compile_routine, matrix_at
from cluster.kernels.cpu.base.simd import rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers.part import Routine, batch_at, fill_share

# `matrices` is the address of `count` records of one shape.
_PRODUCT = np.dtype([("matrices", np.int64), ("count", np.int64)])


def _step(
    product: np.record, part: int, parts: int, _: int, batch: int, x_at: int, out_at: int, __: int
) -> int:
    rows, is_done = batch_at(batch).rows, True
    for group in range(product.count):
        matrix = matrix_at(product.matrices + group * MATRIX_BYTES)
        depth, columns = matrix.depth, PANEL * matrix.panels
        x = rows_at(x_at + 4 * group * depth, rows, product.count * depth)[0]
        out = rows_at(out_at + 4 * group * columns, rows, product.count * columns)[0]
        is_done &= fill_share(x, matrix, out, part, parts)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "lone_product", _PRODUCT)


def routine_of(matrices: np.ndarray) -> Routine:
    return Routine(routine(), np.array([(matrices.ctypes.data, len(matrices))], _PRODUCT), 1, 0)

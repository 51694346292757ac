"""Norms, and the other arithmetic on one row that lies between products."""

import numpy as np
from numba.types import CPointer

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper, kernel
from cluster.kernels.cpu.base.simd import LANES, floats_of

# `weight` and `bias` are addresses of `size` values, or 0. With no weight there is no norm.
NORM = np.dtype(
    [(name, np.int64) for name in ("weight", "bias", "size", "centres")] + [("epsilon", np.float64)]
)


@helper()
def sum_of_squares(source: CPointer, size: int) -> float:
    squares, whole = simd.splat(0), size - size % LANES
    for i in range(0, whole, LANES):
        squares = squares + simd.load(source, i) * simd.load(source, i)
    total = simd.lane_sum(squares)
    for i in range(whole, size):
        total += source[i] * source[i]
    return total


@helper()
def _centre(source: CPointer, size: int, target: CPointer) -> None:
    total = simd.splat(0)
    for i in range(0, size, LANES):
        total = total + simd.load_first(source, i, size - i)
    mean = simd.lane_sum(total) / np.float32(size)
    for i in range(size):
        target[i] = source[i] - mean


@helper()
def normalise_one(source: CPointer, norm: np.record, target: CPointer, first: int = 0) -> None:
    """`norm.size` values, with the weights from `first` on. `target` may be `source`."""
    weight, size = simd.floats_at(norm.weight + 4 * first), norm.size
    whole = size - size % LANES
    if norm.centres:
        _centre(source, size, target)
        source = target
    factor = np.float32(1 / np.sqrt(sum_of_squares(source, size) / size + norm.epsilon))
    for i in range(0, whole, LANES):
        simd.store(target, i, simd.load(source, i) * simd.splat(factor) * simd.load(weight, i))
    for i in range(whole, size):
        target[i] = source[i] * factor * weight[i]
    for i in range(size * (norm.bias != 0)):
        target[i] += simd.floats_at(norm.bias)[first + i]


@helper()
def scale(source: CPointer, size: int, factor: np.float32, target: CPointer) -> None:
    whole = size - size % LANES
    for i in range(0, whole, LANES):
        simd.store(target, i, simd.load(source, i) * simd.splat(factor))
    for i in range(whole, size):
        target[i] = source[i] * factor


@kernel()
def normalise(x: np.ndarray, norm: np.record, columns: int, out: np.ndarray) -> None:
    """Apply the norm to each segment of `norm.size` values, in each row's first `columns`."""
    for row in range(len(x) * (norm.weight != 0)):
        for run in range(columns // norm.size):
            first = run * norm.size
            normalise_one(floats_of(x, row, first), norm, floats_of(out, row, first))

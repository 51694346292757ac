"""RoPE, from the model's own table of cos and sin."""

import numpy as np
from numba.types import CPointer

from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import floats_at, integers_at

# The first `2 * pairs` values of a head are rotated. A pair is two neighbours, or has one value in
# each half of them. Pair `i` has the angle at `i * angle_step` in the table.
ROPE = np.dtype([(name, np.int64) for name in ("pairs", "are_neighbours", "angle_step")])
# Queries grow by `1 + growth * log(1 + (position + offset) // period)`.
TEMPERATURE = np.dtype([("growth", np.float64), ("offset", np.int64), ("period", np.int64)])


@helper()
def rotate(x: CPointer, rope: np.record, batch: np.record, row: int) -> None:
    """One head of one row, in place."""
    offset, pairs, step = 4 * row * batch.angles, rope.pairs, rope.angle_step
    cos, sin = floats_at(batch.cos + offset), floats_at(batch.sin + offset)
    if rope.are_neighbours:
        for i in range(pairs):
            low, high, c, s = x[2 * i], x[2 * i + 1], cos[i * step], sin[i * step]
            x[2 * i], x[2 * i + 1] = low * c - high * s, high * c + low * s
    else:
        for i in range(pairs):
            low, high, c, s = x[i], x[pairs + i], cos[i], sin[i]
            x[i], x[pairs + i] = low * c - high * s, high * c + low * s


@helper()
def growth_at(temperature: np.record, batch: np.record, row: int) -> np.float32:
    position = integers_at(batch.positions)[row] + temperature.offset
    periods = position // temperature.period if temperature.period else 0
    return np.float32(1 + temperature.growth * np.log1p(periods))

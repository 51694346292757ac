"""Hyper-connections: how a block reads several residual streams, and how they then mix."""

import numpy as np
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_at
from cluster.kernels.cpu.layers.vectors import load_at, multiply_add, store_at

# Each logit has a row of `weights` over all streams, and one of `biases`. They are a gate for each
# stream's reading, one for its writing, and a square of mixing. Each kind has one of `scales`.
STREAMS = np.dtype(
    [(name, np.int64) for name in ("weights", "biases", "scales", "count", "size", "rounds")]
    + [(name, np.float64) for name in ("epsilon", "norm_epsilon")]
)


@helper()
def _dot(first: int, second: int, count: int) -> float:
    total = simd.splat(0)
    for i in range(0, count, LANES):
        terms = load_at(first + 4 * i, count - i), load_at(second + 4 * i, count - i)
        total = multiply_add(terms[0], terms[1], total)
    return simd.lane_sum(total)


@helper()
def _balance(square: CPointer, count: int, line_step: int, step: int, epsilon: float) -> None:
    """Divide each row, or each column, by its sum."""
    for line in range(count):
        total = epsilon
        for i in range(count):
            total += square[line * line_step + i * step]
        for i in range(count):
            square[line * line_step + i * step] /= total


@helper()
def _mixing(layer: np.record, square: CPointer) -> None:
    """From its logits: a softmax of each row, and then Sinkhorn's rounds."""
    count = layer.count
    for first in range(0, count * count, count):
        peak = square[first]
        for i in range(first, first + count):
            peak = max(peak, square[i])
        for i in range(first, first + count):
            square[i] = np.exp(square[i] - peak)
    _balance(square, count, count, np.int64(1), np.float64(0))
    for i in range(count * count):
        square[i] += layer.epsilon
    for turn in range(2 * layer.rounds - 1):
        steps = (count, 1) if turn % 2 else (1, count)
        _balance(square, count, steps[0], steps[1], layer.epsilon)


def _connect(
    layer: np.record, part: int, parts: int, rows: int, x_at: int, gates_at: int, out_at: int,
    _: int,
) -> int:  # fmt: skip
    """A row of `gates` has a value for each logit, and one of `out` the block's input."""
    count, size, (top, end) = layer.count, layer.size, team.share(rows, part, parts)
    width, logits = count * size, count * (2 + count)
    for row in range(top, end):
        x, own = x_at + 4 * row * width, gates_at + 4 * row * logits
        gates, factor = floats_at(own), 1 / np.sqrt(_dot(x, x, width) / width + layer.norm_epsilon)
        for i in range(logits):
            scale = factor * floats_at(layer.scales)[min(i // count, 2)]
            logit = _dot(x, layer.weights + 4 * i * width, width) * scale
            gates[i] = logit + floats_at(layer.biases)[i]
        for i in range(count):
            gates[i] = 1 / (1 + np.exp(-gates[i])) + layer.epsilon
            gates[count + i] = 2 / (1 + np.exp(-gates[count + i]))
        _mixing(layer, floats_at(own + 8 * count))
        for i in range(0, size, LANES):
            total = simd.splat(0)
            for stream in range(count):
                values = load_at(x + 4 * (stream * size + i), size - i)
                total = multiply_add(simd.splat(gates[stream]), values, total)
            store_at(out_at + 4 * (row * size + i), size - i, total)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_connect, "streams", STREAMS)

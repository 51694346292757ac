"""The causal convolution with which every recurrent mixer begins, and LFM2's, which is no more."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX, compile_routine
from cluster.kernels.cpu.base.simd import LANES, row_at, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers.part import Routine, batch_at, chunk_of, fill_share
from cluster.kernels.cpu.layers.vectors import copy, load_at, multiply_add, sigmoid, store_at

# `weights` has a row of `channels` for each tap, then the bias and a row of zeros. A slot of
# `states` has a row for each of the last `kept` inputs. Taps are `dilation` tokens apart.
_FIELDS = "weights states channels length dilation kept has_silu"
CONVOLUTION = np.dtype([(name, np.int64) for name in _FIELDS.split()])
# out(c * convolution(b * x)), where b, c and x are the thirds of the first product.
SHORT_CONVOLUTION = np.dtype([("input", MATRIX), ("output", MATRIX), ("convolution", CONVOLUTION)])
_PROJECT, _CONVOLVE, _OUTPUT = range(3)


@helper()
def channel_share(channels: int, part: int, parts: int) -> tuple[int, int]:
    first, last = team.share(-(-channels // PANEL), part, parts)
    return first * PANEL, min(channels, last * PANEL)


@helper()
def _input_at(row: int, x: tuple[int, int], state: tuple[int, int]) -> int:
    """The rows before a chunk's first are those before `state`."""
    return x[0] + row * x[1] if row >= 0 else state[0] + row * state[1]


@helper()
def convolve(
    layer: np.record, batch: np.record, x: tuple[int, int], first: int, last: int, out: np.ndarray
) -> None:
    """For these channels. `x` is the first one's address and the stride of its rows."""
    pitch, count, length, kept = 4 * layer.channels, last - first, layer.length, layer.kept
    weights, states = layer.weights + 4 * first, layer.states + 4 * first
    zeros, inputs = weights + (length + 1) * pitch, np.empty(length, np.int64)
    for index in range(batch.chunks * (count > 0)):
        top, end, read, write = chunk_of(batch, index)
        own = x[0] + top * x[1], x[1]
        state = (states + (read + 1) * kept * pitch, pitch) if read >= 0 else (zeros, 0)
        for row in range(end - top):
            for tap in range(length):
                inputs[tap] = _input_at(row + (1 - length + tap) * layer.dilation, own, state)
            target = row_at(out, top + row)[0] + 4 * first
            for i in range(0, count, LANES):
                at, left = weights + 4 * i, count - i
                y = load_at(at + length * pitch, left)
                for tap in range(length):
                    weight = load_at(at + tap * pitch, left)
                    y = multiply_add(weight, load_at(inputs[tap] + 4 * i, left), y)
                store_at(target + 4 * i, left, y * sigmoid(y) if layer.has_silu else y)
        for i in range(kept):
            source = _input_at(end - top - kept + i, own, state)
            copy(source, count, states + (write * kept + i) * pitch)


@helper()
def _multiply(x: np.ndarray, first: int, last: int, factors: np.ndarray, offset: int) -> None:
    for row in range(len(x)):
        values, others = simd.floats_of(x, row, first), simd.floats_of(factors, row, first + offset)
        for i in range(last - first):
            values[i] *= others[i]


def _step(
    layer: np.record, part: int, parts: int, step: int, batch_address: int, x_at: int, out_at: int,
    at: int,
) -> int:  # fmt: skip
    batch, size = batch_at(batch_address), layer.convolution.channels
    projected, at = rows_at(at, batch.rows, PANEL * layer.input.panels)
    mixed = rows_at(at, batch.rows, size)[0]
    if step == _PROJECT:
        return fill_share(rows_at(x_at, batch.rows, size)[0], layer.input, projected, part, parts)
    if step == _OUTPUT:
        out = rows_at(out_at, batch.rows, PANEL * layer.output.panels)[0]
        return fill_share(mixed, layer.output, out, part, parts)
    (first, last), (start, stride) = channel_share(size, part, parts), row_at(projected, 0)
    _multiply(projected, first, last, projected, 2 * size)
    convolve(layer.convolution, batch, (start + 4 * first, stride), first, last, mixed)
    _multiply(mixed, first, last, projected, size)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "short_convolution", SHORT_CONVOLUTION)


def routine_of(record: np.ndarray) -> Routine:
    floats = int(PANEL * record[0]["input"]["panels"] + record[0]["convolution"]["channels"])
    return Routine(routine(), record, _OUTPUT + 1, floats, _CONVOLVE + 1, has_state=True)


def _lone_step(
    layer: np.record, part: int, parts: int, _: int, batch_address: int, x: int, out: int, __: int
) -> int:
    batch, size = batch_at(batch_address), layer.channels
    (first, last), made = channel_share(size, part, parts), rows_at(out, batch.rows, size)[0]
    convolve(layer, batch, (x + 4 * first, 4 * size), first, last, made)
    return 1


@compiled_once
def lone_routine() -> CFunc:
    return compile_routine(_lone_step, "convolution", CONVOLUTION)


def lone_routine_of(record: np.ndarray) -> Routine:
    return Routine(lone_routine(), record, 1, 0, 1, has_state=True)

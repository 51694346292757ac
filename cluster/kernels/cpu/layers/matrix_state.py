"""A mixer whose state is a matrix for each head: a gated delta layer, or Mamba-2."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX, compile_routine, record_reader
from cluster.kernels.cpu.base.simd import LANES, floats_at, integers_at, row_at, rows_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, PANEL
from cluster.kernels.cpu.layers.convolution import CONVOLUTION, channel_share, convolve
from cluster.kernels.cpu.layers.norm import NORM, normalise_one, scale, sum_of_squares
from cluster.kernels.cpu.layers.output_gate import gate_head
from cluster.kernels.cpu.layers.part import Routine, batch_at, chunk_of, fill_share
from cluster.kernels.cpu.layers.scan import DECAY, DECAYED_KEY, KEY, QUERY, RATE, VALUE, scan
from cluster.kernels.cpu.layers.vectors import copy, load_at, sigmoid, softplus

MOST_INPUTS = 8
# All products lie side by side. One with a `source` reads that column of them, and not the input.
INPUT = np.dtype([("matrix", MATRIX), ("column", np.int64), ("source", np.int64)])
# The first three are columns of the products, and the next three of the convolution's output.
# decay = exp(`slope` * softplus(its column + its bias)), for the head or for each of its keys.
# If the layer has a `bound`, a key's is exp(`bound` * sigmoid(-`slope` * that sum)).
HEAD = np.dtype(
    [(name, np.int64) for name in ("gate", "rate", "decay", "query", "key", "value")]
    + [("slope", np.float32), ("skip", np.float32)]
)
# `runs` has the column, first channel and last channel of each of the convolution's runs of inputs.
# `order` is 0, or the column of the heads' outputs for each input of the last product.
_ADDRESSES = "runs heads biases states order"
_NUMBERS = "size width run_count head_count key_size value_size span decays curve"
_FLAGS = "is_delta gates_first"
MATRIX_STATE = np.dtype(
    [("inputs", INPUT, MOST_INPUTS), ("output", MATRIX), ("convolution", CONVOLUTION)]
    + [("norm", NORM), ("step_limits", np.float64, 2)]
    + [(name, np.float64) for name in ("most_rate", "bound")]
    + [(name, np.int64) for name in f"{_ADDRESSES} {_NUMBERS} {_FLAGS}".split()]
)
_PROJECT, _CONVOLVE, _SCAN, _GATE, _OUTPUT = range(5)
_head_at, _HEAD_BYTES = record_reader(HEAD), HEAD.itemsize
_TOKENS_AT_ONCE = 32
_UNIT_EPSILON = 1e-6  # Of the norms that give queries and keys a length of one.


@helper()
def _prepare(layer: np.record, index: int, projected: int, mixed: int, token: int) -> None:
    """Gather what `scan` needs of one token for one head. The last three are addresses of rows."""
    head, size, span = _head_at(layer.heads + index * _HEAD_BYTES), layer.key_size, 4 * layer.span
    query, key = floats_at(mixed + 4 * head.query), floats_at(mixed + 4 * head.key)
    query_factor = key_factor = np.float32(1)
    biases, inputs = layer.biases + 4 * index * layer.decays, projected + 4 * head.decay
    step = softplus(simd.splat(floats_at(inputs)[0] + floats_at(biases)[0]))
    least, most = simd.splat(layer.step_limits[0]), simd.splat(layer.step_limits[1])
    rate = step = simd.minimum(most, simd.maximum(least, step))
    if layer.is_delta:
        query_factor = np.float32(1 / np.sqrt((sum_of_squares(query, size) + _UNIT_EPSILON) * size))
        key_factor = np.float32(1 / np.sqrt(sum_of_squares(key, size) + _UNIT_EPSILON))
        rate = sigmoid(simd.splat(floats_at(projected)[head.rate])) * simd.splat(layer.most_rate)
    scale(query, size, query_factor, floats_at(token + QUERY * span))
    scale(key, size, key_factor, floats_at(token + KEY * span))
    decay = simd.exp(simd.splat(head.slope) * step)
    for i in range(0, size, LANES):
        if layer.decays > 1:
            x = load_at(inputs + 4 * i, size - i) + load_at(biases + 4 * i, size - i)
            if layer.bound:
                decay = simd.exp(simd.splat(layer.bound) * sigmoid(simd.splat(-head.slope) * x))
            else:
                decay = simd.exp(simd.splat(head.slope) * softplus(x))
        simd.store(floats_at(token + DECAY * span), i, decay)
        decayed = decay * simd.load(floats_at(token + KEY * span), i)
        simd.store(floats_at(token + DECAYED_KEY * span), i, decayed)
    simd.store(floats_at(token + RATE * span), 0, rate)
    copy(mixed + 4 * head.value, layer.value_size, token + VALUE * span)


@helper()
def _scan_heads(
    layer: np.record, batch: np.record, projected: np.ndarray, mixed: np.ndarray, first: int,
    last: int,
) -> None:  # fmt: skip
    """Outputs take the values' place. Chunks go in order, since one may read another's state."""
    most, width = min(batch.rows, _TOKENS_AT_ONCE), (VALUE + 1) * layer.span
    memory = np.zeros(CACHE_LINE + PANEL * layer.key_size + most * width, np.float32)
    strip = np.int64(memory.ctypes.data) + -np.int64(memory.ctypes.data) % CACHE_LINE
    head_bytes = 4 * layer.key_size * layer.value_size
    for chunk in range(batch.chunks):
        top, end, read, write = chunk_of(batch, chunk)
        for index in range(first, last):
            head = _head_at(layer.heads + index * _HEAD_BYTES)
            before = (layer.states + (read * layer.head_count + index) * head_bytes) * (read >= 0)
            after = layer.states + (write * layer.head_count + index) * head_bytes
            for row in range(top, end, most):
                tokens = rows_at(strip + 4 * PANEL * layer.key_size, min(most, end - row), width)[0]
                for i in range(len(tokens)):
                    rows = row_at(projected, row + i)[0], row_at(mixed, row + i)[0]
                    _prepare(layer, index, rows[0], rows[1], row_at(tokens, i)[0])
                at, stride = row_at(mixed, row)
                scan(layer, tokens, before, after, head.skip, (at + 4 * head.value, stride), strip)
                before = after
    simd.keep(memory)


@helper()
def _gate_row(layer: np.record, projected: int, outputs: int) -> None:
    """The gated norm. With an `order`, the result goes to the start of `projected`."""
    norm, size, total = layer.norm, layer.value_size, layer.head_count * layer.value_size
    for is_gating in layer.gates_first != 0, layer.gates_first == 0:
        for index in range(layer.head_count * is_gating):
            gates = projected + 4 * _head_at(layer.heads + index * _HEAD_BYTES).gate
            at = outputs + 4 * index * size
            gate_head(at, size, gates, size, at, layer.curve)
        for run in range(total // norm.size if norm.weight and not is_gating else 0):
            values = floats_at(outputs + 4 * run * norm.size)
            normalise_one(values, norm, values, run * norm.size)
    for i in range(layer.output.depth * (layer.order != 0)):
        column = integers_at(layer.order)[i]
        floats_at(projected)[i] = floats_at(outputs)[column] if column < total else 0


def _step(
    layer: np.record, part: int, parts: int, step: int, batch_address: int, x_at: int, out_at: int,
    at: int,
) -> int:  # fmt: skip
    batch, channels, is_done = batch_at(batch_address), layer.convolution.channels, True
    rows = batch.rows
    projected, mixed_at = rows_at(at, rows, layer.width)
    mixed = rows_at(mixed_at, rows, channels)[0]
    outputs = mixed_at + 4 * _head_at(layer.heads).value
    for index in range(MOST_INPUTS * (step <= _CONVOLVE)):
        one = layer.inputs[index]
        if (one.source != 0) == (step == _CONVOLVE):
            x = rows_at(at + 4 * one.source, rows, layer.width)[0]
            x = x if one.source else rows_at(x_at, rows, layer.size)[0]
            out = rows_at(at + 4 * one.column, rows, layer.width)[0]
            is_done &= fill_share(x, one.matrix, out, part, parts)
    if step == _CONVOLVE:
        (low, high), runs = channel_share(channels, part, parts), integers_at(layer.runs)
        for i in range(0, 3 * layer.run_count, 3):
            first, last = max(low, runs[i + 1]), min(high, runs[i + 2])
            source = at + 4 * (runs[i] + first - runs[i + 1]), 4 * layer.width
            convolve(layer.convolution, batch, source, first, last, mixed)
    elif step == _SCAN:
        first, last = team.share(layer.head_count, part, parts)
        _scan_heads(layer, batch, projected, mixed, first, last)
    elif step == _GATE:
        top, end = team.share(rows, part, parts)
        for row in range(top, end):
            _gate_row(layer, row_at(projected, row)[0], outputs + 4 * row * channels)
    elif step == _OUTPUT:
        x = projected if layer.order else rows_at(outputs, rows, channels)[0]
        out = rows_at(out_at, rows, PANEL * layer.output.panels)[0]
        is_done = fill_share(x, layer.output, out, part, parts)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "matrix_state", MATRIX_STATE)


def routine_of(record: np.ndarray) -> Routine:
    floats = int(record[0]["width"] + record[0]["convolution"]["channels"])
    return Routine(routine(), record, _OUTPUT + 1, floats, _SCAN + 1, has_state=True)

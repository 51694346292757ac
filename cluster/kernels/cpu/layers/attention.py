"""Attention whose keys and values are its own, from its first products to its last."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention.online_attention import CACHE
from cluster.kernels.cpu.attention.paged import shared_floats
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX, call_routine, compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_of, row_at, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers.norm import NORM, normalise_one, scale
from cluster.kernels.cpu.layers.part import Routine, batch_at, fill_share
from cluster.kernels.cpu.layers.rope import ROPE, TEMPERATURE, growth_at, rotate
from cluster.messages import AttentionShape

MOST_INPUTS = 4
# The products of `inputs` lie side by side, in whole panels. Head `h` of the queries, the keys, the
# values or the output's gate begins `h * stride` after that one's `column`.
HEADS = np.dtype(
    [("column", np.int64), ("stride", np.int64), ("norm", NORM), ("factor", np.float64)]
)
ATTENTION = np.dtype(
    [("inputs", MATRIX, MOST_INPUTS), ("output", MATRIX), ("cache", CACHE), ("rope", ROPE)]
    + [(name, HEADS) for name in ("query", "key", "value", "gate")]
    + [("temperature", TEMPERATURE), ("size", np.int64), ("width", np.int64)]
    + [("shared", np.int64)]
)
_PROJECT, _STORE, _ATTEND, _GATE = range(4)  # The output's product comes last.


@helper()
def _gather(
    projected: np.ndarray, heads: np.record, count: int, size: int, row: int, out: np.ndarray
) -> None:
    """Put one row's heads side by side, scaled and normalised."""
    norm, factor = heads.norm, np.float32(heads.factor)
    for head in range(count):
        source = floats_of(projected, row, heads.column + head * heads.stride)
        scale(source, size, factor, floats_of(out, row, head * size))
    for run in range(count * size // norm.size if norm.weight else 0):
        values = floats_of(out, row, run * norm.size)
        normalise_one(values, norm, values)


@helper()
def _gate(projected: np.ndarray, heads: np.record, row: int, size: int, out: np.ndarray) -> None:
    zero, one, whole = simd.splat(0), simd.splat(1), size - size % LANES
    for head in range(out.shape[1] // size):
        gates = floats_of(projected, row, heads.column + head * heads.stride)
        values = floats_of(out, row, head * size)
        for i in range(0, whole, LANES):
            divisor = one + simd.exp(zero - simd.load(gates, i))
            simd.store(values, i, simd.load(values, i) / divisor)
        for i in range(whole, size):
            values[i] /= np.float32(1) + np.exp(-gates[i])


def _step(
    layer: np.record, part: int, parts: int, step: int, batch_address: int, x_at: int, out_at: int,
    shared: int,
) -> int:  # fmt: skip
    batch, cache, is_done = batch_at(batch_address), layer.cache, True
    rows, size = batch.rows, cache.keys.width
    layout = batch.window_layout if cache.window else batch.layout
    projected, at = rows_at(shared + 4 * rows * layer.shared, rows, layer.width)
    query, at = rows_at(at, rows, cache.heads * size)
    attended, at = rows_at(at, rows, cache.heads * size)
    key, at = rows_at(at, rows, cache.kv_heads * size)
    value, at = rows_at(at, rows, cache.kv_heads * size)
    top, end = team.share(rows, part, parts)
    if step == _PROJECT:
        x, at = rows_at(x_at, rows, layer.size)[0], row_at(projected, 0)[0]
        for index in range(MOST_INPUTS):
            matrix = layer.inputs[index]
            is_done &= fill_share(x, matrix, rows_at(at, rows, layer.width)[0], part, parts)
            at += 4 * PANEL * matrix.panels
    elif step == _STORE:
        for row in range(top, end):
            _gather(projected, layer.query, cache.heads, size, row, query)
            _gather(projected, layer.key, cache.kv_heads, size, row, key)
            _gather(projected, layer.value, cache.kv_heads, size, row, value)
            for head in range(cache.heads):
                rotate(floats_of(query, row, head * size), layer.rope, batch, row)
            for head in range(cache.kv_heads):
                rotate(floats_of(key, row, head * size), layer.rope, batch, row)
            if layer.temperature.period:
                values = floats_of(query, row, 0)
                scale(values, query.shape[1], growth_at(layer.temperature, batch, row), values)
        at, (values_at, stride) = row_at(key, 0)[0], row_at(value, 0)
        call_routine(cache.store, cache, (part, parts, layout, at, values_at, stride, shared))
    elif step == _ATTEND:
        at, (to, stride) = row_at(query, 0)[0], row_at(attended, 0)
        terms = part, parts, layout, at, to, stride, shared
        is_done = call_routine(cache.attend, cache, terms) != 0
    elif step == _GATE and layer.gate.stride:
        for row in range(top, end):
            _gate(projected, layer.gate, row, size, attended)
    else:
        out = rows_at(out_at, rows, PANEL * layer.output.panels)[0]
        is_done = fill_share(attended, layer.output, out, part, parts)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "attention_layer", ATTENTION)


def routine_of(record: np.ndarray, shape: AttentionShape) -> Routine:
    record["shared"] = shared = shared_floats(shape.heads)
    row_floats = (
        shared + int(record[0]["width"]) + 2 * (shape.heads + shape.kv_heads) * shape.head_size
    )
    steps = _GATE + 1 + bool(record[0]["gate"]["stride"])
    return Routine(routine(), record, steps, row_floats, _STORE + 1)

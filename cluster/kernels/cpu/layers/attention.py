"""Attention that is not latent or sparse, from its first products to its last."""

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention.online_attention import CACHE
from cluster.kernels.cpu.attention.paged import shared_floats
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import MATRIX, call_routine, compile_routine
from cluster.kernels.cpu.base.simd import floats_of, row_at, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers.norm import NORM, normalise_one, scale
from cluster.kernels.cpu.layers.output_gate import gate_head
from cluster.kernels.cpu.layers.part import Routine, batch_at, fill_share
from cluster.kernels.cpu.layers.rope import ROPE, TEMPERATURE, growth_at, rotate
from cluster.messages import AttentionShape

MOST_INPUTS = 4
# The products of `inputs` lie side by side, in whole panels. Head `h` of the queries, the keys, the
# values or the output's gate has `size` values, from `h * stride` after that one's `column`.
# A layer that reads another's KV has keys of no size.
HEADS = np.dtype(
    [(name, np.int64) for name in ("column", "stride", "size")]
    + [("norm", NORM), ("factor", np.float64)]
)
ATTENTION = np.dtype(
    [("inputs", MATRIX, MOST_INPUTS), ("output", MATRIX), ("cache", CACHE), ("rope", ROPE)]
    + [(name, HEADS) for name in ("query", "key", "value", "gate")]
    + [("temperature", TEMPERATURE)]
    + [
        (name, np.int64)
        for name in ("size", "width", "shared", "rotates_first", "curve", "finishes")
    ]
)
_PROJECT, _STORE, _ATTEND, _FINISH = range(4)  # The output's product comes last.


@helper()
def _gather(
    layer: np.record, batch: np.record, heads: np.record, rotates: bool, projected: np.ndarray,
    row: int, out: np.ndarray,
) -> None:  # fmt: skip
    """Put one row's heads side by side: scaled, padded with zeros, normalised and rotated."""
    norm, size, width = heads.norm, layer.cache.keys.width, out.shape[1]
    for head in range(width // size):
        source = floats_of(projected, row, heads.column + head * heads.stride)
        target = floats_of(out, row, head * size)
        scale(source, heads.size, np.float32(heads.factor), target)
        for i in range(heads.size, size):
            target[i] = 0
    for is_rotating in layer.rotates_first != 0, layer.rotates_first == 0:
        for head in range(width // size * (is_rotating and rotates)):
            rotate(floats_of(out, row, head * size), layer.rope, batch, row)
        for run in range(width // norm.size if norm.weight and not is_rotating else 0):
            values = floats_of(out, row, run * norm.size)
            normalise_one(values, norm, values)


@helper()
def _finish(layer: np.record, projected: int, attended: int) -> None:
    """Gate one row's heads, and close the gaps that their padding leaves."""
    gate, size = layer.gate, layer.value.size
    for head in range(layer.cache.heads):
        gates = projected + 4 * (gate.column + head * gate.stride)
        source, target = attended + 4 * head * layer.cache.keys.width, attended + 4 * head * size
        gate_head(source, size, gates, gate.size, target, layer.curve)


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
            _gather(layer, batch, layer.query, True, projected, row, query)
            if layer.temperature.period:
                values = floats_of(query, row, 0)
                scale(values, query.shape[1], growth_at(layer.temperature, batch, row), values)
            if layer.key.size:
                _gather(layer, batch, layer.key, True, projected, row, key)
                _gather(layer, batch, layer.value, False, projected, row, value)
        if layer.key.size:
            at, (values_at, stride) = row_at(key, 0)[0], row_at(value, 0)
            call_routine(cache.store, cache, (part, parts, layout, at, values_at, stride, shared))
        else:  # As a store would.
            for i in range(top * layer.shared, end * layer.shared):
                simd.floats_at(shared)[i] = 0
    elif step == _ATTEND:
        at, (to, stride) = row_at(query, 0)[0], row_at(attended, 0)
        terms = part, parts, layout, at, to, stride, shared
        is_done = call_routine(cache.attend, cache, terms) != 0
    elif step == _FINISH and layer.finishes:
        for row in range(top, end):
            _finish(layer, row_at(projected, row)[0], row_at(attended, row)[0])
    else:
        out = rows_at(out_at, rows, PANEL * layer.output.panels)[0]
        is_done = fill_share(attended, layer.output, out, part, parts)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "attention_layer", ATTENTION)


def routine_of(record: np.ndarray, shape: AttentionShape) -> Routine:
    record["shared"] = shared = shared_floats(shape.heads)
    own, columns = record[0], (shape.heads + shape.kv_heads) * shape.head_size
    own["finishes"] = own["gate"]["size"] > 0 or own["value"]["size"] < shape.head_size
    steps, kv_steps = _FINISH + 1 + int(own["finishes"]), (_STORE + 1) * bool(own["key"]["size"])
    return Routine(routine(), record, steps, shared + int(own["width"]) + 2 * columns, kv_steps)

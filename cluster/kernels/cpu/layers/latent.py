"""Latent attention, and the index of sparse attention, from their first products to the last."""

import numpy as np
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.attention.indexer import INDEX
from cluster.kernels.cpu.attention.online_attention import CACHE
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import (
    MATRIX,
    MATRIX_BYTES,
    call_routine,
    compile_routine,
    matrix_at,
)
from cluster.kernels.cpu.base.simd import floats_at, floats_of, row_at, rows_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.matmul import fill_panels
from cluster.kernels.cpu.layers.norm import NORM, normalise_one, scale
from cluster.kernels.cpu.layers.output_gate import SIGMOID, gate_head
from cluster.kernels.cpu.layers.part import batch_at, fill_share
from cluster.kernels.cpu.layers.rope import ROPE, TEMPERATURE, growth_at, rotate

# It begins at a head's `column`. With `unzips`, all pairs' first values then precede their second.
ROTATION = np.dtype([("rope", ROPE), ("unzips", np.int64), ("column", np.int64)])
# Products of the hidden state, and then of the queries' latent. Each has a column in `projected`.
# The gate and the index may be absent. Without `query_up` the queries come from `query_down`.
MATRICES = "query_down", "kv", "gate", "index_key", "index_weights", "query_up", "index_query"
_KV, _GATE, _INDEX_KEY, _INDEX_WEIGHTS, _QUERY_UP, _INDEX_QUERY = range(1, len(MATRICES))
# `absorbs` and `expands` are the addresses of a matrix for each head, `selection` that of a layout
# or 0. `plain`, `value` and `gates` are for one head.
# The cache and the index have `shared` and `index_shared` floats of scratch for each row.
_NUMBERS = "absorbs expands selection size plain value gates shared index_shared"
LATENT = np.dtype(
    [("matrices", MATRIX, len(MATRICES)), ("columns", np.int64, len(MATRICES) + 1)]
    + [("output", MATRIX), ("cache", CACHE), ("index", INDEX), ("temperature", TEMPERATURE)]
    + [(name, NORM) for name in ("query_norm", "kv_norm", "index_norm")]
    + [(name, ROTATION) for name in ("rotation", "index_rotation")]
    + [(name, np.int64) for name in _NUMBERS.split()]
)
_DOWN, _STORE, _UP, _ABSORB, _PICK, _ATTEND, _EXPAND, _OUTPUT = range(8)
STEPS, KV_STEPS = _OUTPUT + 1, _STORE + 1
_HEAD_ROWS = 96  # One head's product is made this many rows at a time, which stay in the cache.


@helper()
def _copy(source: CPointer, size: int, target: CPointer) -> None:
    scale(source, size, np.float32(1), target)


@helper()
def _rotate(
    heads: np.ndarray, row: int, column: int, rotation: np.record, batch: np.record, spare_at: int
) -> None:
    x, spare = floats_of(heads, row, column + rotation.column), floats_at(spare_at)
    rotate(x, rotation.rope, batch, row)
    pairs = rotation.rope.pairs * rotation.unzips
    for i in range(pairs):
        spare[i], spare[pairs + i] = x[2 * i], x[2 * i + 1]
    _copy(spare, 2 * pairs, x)


@helper()
def _by_head(
    matrices: int, heads: tuple[int, int], x: np.ndarray, x_step: int, out: np.ndarray,
    out_step: int, columns: int, spare: int,
) -> bool:  # fmt: skip
    """Heads are `x_step` and `out_step` columns apart. Whole panels would spill into the next."""
    is_done, blocks = True, -(-len(x) // _HEAD_ROWS)
    for head in range(heads[0], heads[1]):
        matrix = matrix_at(matrices + head * MATRIX_BYTES)
        for block in range(blocks):
            top, end = team.share(len(x), block, blocks)
            source = rows_at(row_at(x, top)[0] + 4 * head * x_step, end - top, x.shape[1])[0]
            made = rows_at(spare, end - top, PANEL * matrix.panels)[0]
            is_done &= fill_panels(source, matrix, made, np.int64(0), matrix.panels)
            for row in range(top, end):
                _copy(floats_of(made, row - top, 0), columns, floats_of(out, row, head * out_step))
    return is_done


def _step(
    layer: np.record, part: int, parts: int, step: int, batch_address: int, x_at: int, out_at: int,
    shared: int,
) -> int:  # fmt: skip
    batch, cache, index, columns = batch_at(batch_address), layer.cache, layer.index, layer.columns
    rows, heads, size, rank = batch.rows, cache.heads, cache.keys.width, cache.values.used
    layout, is_done = batch.window_layout if cache.window else batch.layout, True
    for_index = shared + 4 * rows * layer.shared
    projected, at = rows_at(for_index + 4 * rows * layer.index_shared, rows, columns[-1])
    query, at = rows_at(at, rows, heads * size)
    attended, at = rows_at(at, rows, heads * size)
    values = rows_at(at, rows, heads * layer.value)[0]
    (first, stride), (top, end) = row_at(projected, 0), team.share(rows, part, parts)
    widest = max(size, layer.value, index.cache.keys.width) + PANEL
    memory, spare = simd.aligned_bytes(4 * min(rows, _HEAD_ROWS) * widest)
    if step in (_DOWN, _UP):
        x = rows_at(x_at, rows, layer.size)[0] if step == _DOWN else projected
        for i in range(_QUERY_UP) if step == _DOWN else range(_QUERY_UP, _INDEX_QUERY + 1):
            out = rows_at(first + 4 * columns[i], rows, columns[-1])[0]
            is_done &= fill_share(x, layer.matrices[i], out, part, parts)
    elif step == _STORE:
        for row in range(top, end):
            queries, latent = floats_of(projected, row, 0), floats_of(projected, row, columns[_KV])
            if layer.query_norm.weight:
                normalise_one(queries, layer.query_norm, queries)
            normalise_one(latent, layer.kv_norm, latent)
            _rotate(projected, row, columns[_KV], layer.rotation, batch, spare)
            if index.routine:
                key = floats_of(projected, row, columns[_INDEX_KEY])
                normalise_one(key, layer.index_norm, key)
                _rotate(projected, row, columns[_INDEX_KEY], layer.index_rotation, batch, spare)
        at = first + 4 * columns[_KV]
        call_routine(cache.store, cache, (part, parts, layout, at, at, stride, shared))
        if index.routine:
            at = first + 4 * columns[_INDEX_KEY]
            terms = part, parts, batch.layout, at, at, stride, for_index
            call_routine(index.cache.store, index.cache, terms)
    elif step == _ABSORB:
        at = first + 4 * columns[_QUERY_UP] * (layer.query_norm.weight != 0)
        x, own = rows_at(at, rows, columns[-1])[0], team.share(heads, part, parts)
        x_step = layer.plain + size - rank
        is_done = _by_head(layer.absorbs, own, x, x_step, query, size, rank, spare)
        for row in range(rows):
            growth = growth_at(layer.temperature, batch, row)
            for head in range(own[0], own[1]):
                rotated = floats_of(query, row, head * size + rank)
                _copy(floats_of(x, row, head * x_step + layer.plain), size - rank, rotated)
                _rotate(query, row, head * size, layer.rotation, batch, spare)
                if growth != 1:
                    whole = floats_of(query, row, head * size)
                    scale(whole, size, growth, whole)
        for row in range(top, end):
            for head in range(index.cache.heads):
                column = columns[_INDEX_QUERY] + head * index.cache.keys.width
                _rotate(projected, row, column, layer.index_rotation, batch, spare)
    elif step == _PICK and index.routine:
        at, weights = first + 4 * columns[_INDEX_QUERY], first + 4 * columns[_INDEX_WEIGHTS]
        terms = part, parts, batch.layout, at, weights, stride, for_index
        is_done = call_routine(index.routine, index, terms) != 0
    elif step == _ATTEND:
        at, (to, pitch) = row_at(query, 0)[0], row_at(attended, 0)
        terms = part, parts, layer.selection or layout, at, to, pitch, shared
        is_done = call_routine(cache.attend, cache, terms) != 0
    elif step == _EXPAND:
        own, width = team.share(heads, part, parts), layer.value
        is_done = _by_head(layer.expands, own, attended, rank, values, width, width, spare)
        for row in range(rows * (layer.gates > 0)):
            for head in range(own[0], own[1]):
                at = row_at(values, row)[0] + 4 * head * width
                gates = first + row * stride + 4 * (columns[_GATE] + head * layer.gates)
                gate_head(at, width, gates, layer.gates, at, SIGMOID)
    elif step == _OUTPUT:
        out = rows_at(out_at, rows, PANEL * layer.output.panels)[0]
        is_done = fill_share(values, layer.output, out, part, parts)
    simd.keep(memory)
    return is_done


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "latent", LATENT)

"""Attention without its products: store keys and values, select among them, and attend.

It is for layers whose other arithmetic is row work. A row of `x` begins with the queries.
"""

import numpy as np
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.attention.indexer import INDEX
from cluster.kernels.cpu.attention.online_attention import (
    CACHE,
    CHUNKS,
    IS_SELECTED,
    POSITIONS,
    STARTS,
    TABLE_WIDTH,
    TABLES,
    table_of,
)
from cluster.kernels.cpu.base import team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import call_routine, compile_routine
from cluster.kernels.cpu.base.simd import integers_at
from cluster.kernels.cpu.layers.part import Routine, batch_at
from cluster.kernels.cpu.layers.pool import slot_at

# Rows of `x` and `out` have `width` floats, and the next four are columns of `x`. A token selects
# at most `budget` groups of `stride` tokens, which make at most `most` slots. With pooled rows,
# which begin at slot `pooled`, it sees those and its window. Otherwise it sees the groups' own
# tokens, and those of no whole group. The last two are floats of scratch memory for each row.
_NUMBERS = "width key value index_query index_weights budget stride most pooled shared index_shared"
ATTEND = np.dtype([("cache", CACHE), ("index", INDEX)] + [(n, np.int64) for n in _NUMBERS.split()])
_STORE, _PICK, _SELECT, _ATTEND = range(4)


@helper()
def _select(
    layer: np.record,
    position: int,
    entries: CPointer,
    recent: CPointer,
    picks: int,
    slots: CPointer,
) -> int:
    """Returns how many slots it filled."""
    stride, count = layer.stride, 0
    for group in range(min((position + 1) // stride, layer.budget)):
        if layer.index.routine:
            row = integers_at(picks)[group]
        else:
            row = slot_at(entries, (group + 1) * stride - 1, stride)
        for i in range(1 if layer.pooled else stride):
            slots[count] = layer.pooled + row if layer.pooled else row * stride + i
            count += 1
    latest = min(layer.cache.window, position + 1) if layer.pooled else (position + 1) % stride
    for i in range(latest):
        slots[count + i] = slot_at(recent, position + 1 - latest + i, np.int64(1))
    return count + latest


def _step(
    layer: np.record, part: int, parts: int, step: int, batch_address: int, x: int, out: int,
    shared: int,
) -> int:  # fmt: skip
    batch, cache, index, pitch = batch_at(batch_address), layer.cache, layer.index, 4 * layer.width
    rows, (top, end) = batch.rows, team.share(batch.rows, part, parts)
    layout = batch.window_layout if cache.window else batch.layout
    for_index = shared + 4 * rows * layer.shared
    picks = for_index + 4 * rows * layer.index_shared
    slots = picks + 8 * rows * index.width
    lasts = slots + 8 * rows * layer.most
    starts, selection = lasts + 8 * rows, lasts + 16 * rows + 8
    if step == _STORE:
        for i in range(top * layer.index_shared // 2, end * layer.index_shared // 2):
            integers_at(for_index)[i] = 0
        index.out, key, value = picks, x + 4 * layer.key, x + 4 * layer.value
        return call_routine(cache.store, cache, (part, parts, layout, key, value, pitch, shared))
    if step == _ATTEND or not layer.most:
        terms = part, parts, selection if layer.most else layout, x, out, pitch, shared
        return call_routine(cache.attend, cache, terms)
    if step == _PICK and index.routine:
        queries, weights = x + 4 * layer.index_query, x + 4 * layer.index_weights
        terms = part, parts, batch.layout, queries, weights, pitch, for_index
        return call_routine(index.routine, index, terms)
    words, own = integers_at(batch.layout), integers_at(selection)
    firsts, positions = integers_at(words[STARTS]), integers_at(words[POSITIONS])
    for chunk in range(words[CHUNKS] * (step == _SELECT)):  # As `paged.selected_layout`.
        entries, recent = table_of(words, chunk), table_of(integers_at(layout), chunk)
        for row in range(max(top, firsts[chunk]), min(end, firsts[chunk + 1])):
            picked, filled = picks + 8 * row * index.width, slots + 8 * row * layer.most
            count = _select(layer, positions[row], entries, recent, picked, integers_at(filled))
            integers_at(lasts)[row], integers_at(starts)[row + 1] = count - 1, row + 1
    if not part:
        own[STARTS], own[POSITIONS], own[TABLES], own[CHUNKS] = starts, lasts, slots, rows
        own[TABLE_WIDTH], own[IS_SELECTED], integers_at(starts)[0] = layer.most, 1, 0
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "attend", ATTEND)


def routine_of(record: np.ndarray) -> Routine:
    own = record[0]
    floats = own["shared"] + own["index_shared"] + 2 * (own["index"]["width"] + own["most"] + 2)
    steps = _ATTEND + 1 if own["most"] else 2
    return Routine(routine(), record, steps, int(floats), _STORE + 1, 2 * (IS_SELECTED + 2))

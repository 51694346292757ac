"""Attention with an online softmax, so that its scores stay in the cache at any context length.

A group of queries passes over the context one segment at a time. Segments begin at fixed positions
and a masked key adds exactly zero, so no sum depends on the batch. A row is one head of one token.
"""

from functools import cache

import numpy as np
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.attention.attention_tile import ROWS, mix_tile, score_tile
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_at, floats_of, integers_at, row_at
from cluster.kernels.cpu.base.tile import PANEL
from cluster.messages import BLOCK_TOKENS

# A layer's KV cache, as passed to a kernel. `routine`, `keys`, `values` and `sinks` are addresses.
_NUMBERS = "routine keys values sinks heads kv_heads size width window is_chunked"
CACHE = np.dtype(
    [(name, np.int64) for name in _NUMBERS.split()]
    + [("scale", np.float32), ("soft_cap", np.float32)]
)
_SEGMENT_BLOCKS = 8
_SEGMENT = _SEGMENT_BLOCKS * BLOCK_TOKENS
_PITCH = _SEGMENT + LANES  # Of the scores. A power of two would map all rows to one cache set.
_GROUP_TILES = 16  # They share one pass over the keys and values.
_LOWEST = -1e30  # Finite, since a row may see none of the first keys.
_Scratch = tuple[np.ndarray, ...]


@helper()
def _first_seen(position: int, cache: np.record) -> int:
    if cache.is_chunked:
        return position - position % cache.window
    return max(0, position + 1 - cache.window) if cache.window else 0


@helper()
def masked_peak(scores: CPointer, low: int, high: int, count: int, cap: float) -> float:
    """Cap `count` scores, mask those outside `[low:high]`, and return the greatest."""
    if cap:
        one, limit = simd.splat(1), simd.splat(cap)
        for i in range(0, count, LANES):
            exponential = simd.exp(simd.load(scores, i) * simd.splat(2 / cap))
            simd.store(scores, i, (exponential - one) / (exponential + one) * limit)
    for i in range(min(low, count)):
        scores[i] = -np.inf
    for i in range(max(high, 0), count):
        scores[i] = -np.inf
    even = odd = simd.splat(_LOWEST)
    for i in range(0, count, PANEL):
        even = simd.maximum(even, simd.load(scores, i))
        odd = simd.maximum(odd, simd.load(scores, i + LANES))
    return simd.lane_maximum(simd.maximum(even, odd))


@helper()
def _soften(
    scores: int, rows: int, positions: CPointer, start: int, count: int, cache: np.record,
    state: int,
) -> None:  # fmt: skip
    """Turn a tile's scores for `count` keys from `start` into weights.

    `state` has three vectors for each of `ROWS` rows: the factors by which earlier sums shrink,
    then the greatest scores so far, then the weights' sums.
    """
    factors, step = floats_at(state), 4 * ROWS * LANES
    peaks, totals = floats_at(state + step), floats_at(state + 2 * step)
    for row in range(rows):
        low, high = _first_seen(positions[row], cache) - start, positions[row] + 1 - start
        own = masked_peak(floats_at(scores + 4 * _PITCH * row), low, high, count, cache.soft_cap)
        before = simd.load(peaks, row * LANES)
        peak = simd.maximum(simd.splat(own), before)
        simd.store(peaks, row * LANES, peak)
        simd.store(factors, row * LANES, simd.exp(before - peak))
    for row in range(rows):
        weights, peak = floats_at(scores + 4 * _PITCH * row), simd.load(peaks, row * LANES)
        total = simd.load(totals, row * LANES) * simd.load(factors, row * LANES)
        for i in range(0, count, LANES):
            weight = simd.exp(simd.load(weights, i) - peak)
            simd.store(weights, i, weight)
            total = total + weight
        simd.store(totals, row * LANES, total)


@helper()
def _attend_group(
    rows: int, positions: CPointer, cache: np.record, blocks: CPointer, head: int, next_head: int,
    scratch: _Scratch,
) -> None:  # fmt: skip
    """For rows at ascending `positions` of one sequence, over one KV head.

    Each segment prefetches the next, and the last prefetches the first of `next_head`.
    """
    queries, states, sums, scores, table = scratch
    size, tiles, score_at = cache.size, -(-rows // ROWS), row_at(scores, 0)[0]
    key_bytes, value_bytes = 4 * size * BLOCK_TOKENS, 4 * cache.width * BLOCK_TOKENS
    first = _first_seen(positions[0], cache) // BLOCK_TOKENS
    last, step = positions[rows - 1] // BLOCK_TOKENS + 1, -(-4 * PANEL // tiles)
    for segment in range(first - first % _SEGMENT_BLOCKS, last, _SEGMENT_BLOCKS):
        for index in range(tiles):
            top, height = index * ROWS, min(ROWS, rows - index * ROWS)
            begin = max(segment, _first_seen(positions[top], cache) // BLOCK_TOKENS)
            start = begin * BLOCK_TOKENS
            # Slots past the last row hold another request's stale values, and 0 * NaN is not 0.
            filled = min(positions[top + height - 1] + 1, segment * BLOCK_TOKENS + _SEGMENT) - start
            count = -(-filled // BLOCK_TOKENS)
            if count <= 0:
                continue
            for i in range(count):
                page = blocks[begin + i] * cache.kv_heads + head
                upcoming = blocks[first + i] * cache.kv_heads + next_head
                if begin + i + _SEGMENT_BLOCKS < last:
                    upcoming = blocks[begin + i + _SEGMENT_BLOCKS] * cache.kv_heads + head
                table[i, 0] = cache.values + page * value_bytes
                table[i, 1] = cache.values + upcoming * value_bytes
                for slot in range(0, BLOCK_TOKENS, PANEL):
                    operands = (
                        row_at(queries, index)[0], 0,
                        cache.keys + page * key_bytes + 4 * slot, 4 * BLOCK_TOKENS, size, 1,
                        score_at + 4 * (i * BLOCK_TOKENS + slot), 4 * _PITCH,
                    )  # fmt: skip
                    lead = (slot // PANEL * tiles + index) * size * step
                    ahead = cache.keys + upcoming * key_bytes + lead, step
                    score_tile(0, height, 1, operands, ahead)
            state, own = row_at(states, index)[0], integers_at(row_at(positions, top)[0])
            _soften(score_at, height, own, start, count * BLOCK_TOKENS, cache, state)
            sums_at, sums_step = row_at(sums, top)
            for column in range(0, size, PANEL):
                mixed = (
                    score_at, 4 * _PITCH, row_at(table, 0)[0], 4 * cache.width, filled, 1,
                    sums_at + 4 * column, sums_step,
                )  # fmt: skip
                lead = (column // PANEL * tiles + index) * BLOCK_TOKENS * step
                mix_tile(0, height, 1, mixed, (state, 4 * column, lead, step))


@helper()
def _begin_row(row: int, query: CPointer, sink: float, cache: np.record, scratch: _Scratch) -> None:
    """A sink is a score that adds only to the sum."""
    queries, states, sums = scratch[:3]
    index, within = divmod(row, ROWS)
    target, total = floats_of(queries, index, within), floats_of(sums, row, 0)
    for i in range(cache.size):
        target[i * ROWS] = query[i] * cache.scale
    for i in range(cache.width):
        total[i] = 0
    state = floats_of(states, index, within * LANES)
    simd.store(state, ROWS * LANES, simd.splat(sink))
    simd.store(state, 2 * ROWS * LANES, simd.splat((sink > np.float32(_LOWEST)) / LANES))


def _attend(
    cache: np.record, part: int, parts: int, layout: int, query: int, step: int, out: int,
    out_step: int,
) -> int:  # fmt: skip
    """This part's groups of rows. `layout` is the address of `attention.layout_words`."""
    words, size, group = integers_at(layout), cache.size, cache.heads // cache.kv_heads
    starts, positions = integers_at(words[0]), integers_at(words[1])
    most = min(_GROUP_TILES, -(-starts[words[3]] * group // ROWS))
    own_positions = np.empty(most * ROWS, np.int64)
    states = np.empty((most, 3 * ROWS * LANES), np.float32)
    sums = np.empty((most * ROWS, cache.width), np.float32)
    queries = np.empty((most, size * ROWS), np.float32)
    scores, table = np.empty((ROWS, _PITCH), np.float32), np.empty((_SEGMENT_BLOCKS, 2), np.int64)
    scratch, task = (queries, states, sums, scores, table), 0
    for chunk in range(words[3]):
        begin, end = starts[chunk] * group, starts[chunk + 1] * group
        blocks, tiles = integers_at(words[2] + 8 * words[4] * chunk), -(-(end - begin) // ROWS)
        groups = min(tiles, -(-tiles // (parts * _GROUP_TILES)) * parts)
        for number in range(cache.kv_heads * groups):
            task += 1
            if task % parts != part:
                continue
            head, index = divmod(number, groups)
            top = begin + ROWS * (tiles * index // groups)
            rows = min(end, begin + ROWS * (tiles * (index + 1) // groups)) - top
            for row in range(rows):
                token, member = divmod(top + row, group)
                own_positions[row], own = positions[token], head * group + member
                sink = floats_at(cache.sinks)[own] if cache.sinks else np.float32(_LOWEST)
                source = floats_at(query + token * step + 4 * own * size)
                _begin_row(row, source, max(sink, np.float32(_LOWEST)), cache, scratch)
            next_head = (number + parts) // groups
            _attend_group(rows, own_positions, cache, blocks, head, next_head, scratch)
            for row in range(rows):
                token, member = divmod(top + row, group)
                state = floats_of(states, row // ROWS, row % ROWS * LANES)
                total = simd.lane_sum(simd.load(state, 2 * ROWS * LANES))
                source = floats_of(sums, row, 0)
                target = floats_at(out + token * out_step + 4 * (head * group + member) * size)
                for i in range(size):
                    target[i] = source[i] / total
    return 1


@cache
def routine() -> CFunc:
    return compile_routine(_attend, "attention", CACHE)

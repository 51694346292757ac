"""Attention with an online softmax, so that its scores stay in the cache at any context length.

A row is one head of one token. A task is a group of rows over one span of the context, which it
takes a segment at a time. Threads claim tasks one by one. Spans and segments begin at fixed
positions and spans are merged in order, so no sum depends on the batch or the threads.
"""

import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.attention import softmax
from cluster.kernels.cpu.attention.attention_tile import (
    PITCH,
    ROWS,
    SCALES,
    TABLE_BYTES,
    UPCOMING,
    set_queries,
    sums_pitch,
    tile_bytes,
)
from cluster.kernels.cpu.attention.rows import PAGES, panel_floats, store_row
from cluster.kernels.cpu.attention.softmax import LOG2_E, LOWEST
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import call_routine, compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_at, integers_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, PANEL, prefetch
from cluster.messages import BLOCK_TOKENS

# A layer's KV cache, as passed to a kernel. The first three are addresses. A `segment` is in keys,
# and `scale` and `soft_cap` are in base 2.
_NUMBERS = "store attend sinks heads kv_heads window is_chunked segment"
CACHE = np.dtype(
    [(name, np.int64) for name in _NUMBERS.split()]
    + [("keys", PAGES), ("values", PAGES), ("scale", np.float32), ("soft_cap", np.float32)]
)
# The words of a layout. An entry of its tables is a block, or one slot if `IS_SELECTED`.
STARTS, POSITIONS, TABLES, CHUNKS, TABLE_WIDTH, IS_SELECTED = range(6)
SPAN = 2048
_GROUP_TILES = 16  # They share one pass over the keys and values.
# The threads share a count of tasks and then, for each row, the spans merged, its peak and total.
SHARED_START, SHARED_ROW = CACHE_LINE, 16
# The addresses of the queries, the sums, the scores, the panels of keys, a table, and each row's
# first key and end.
_Scratch = tuple[int, ...]
_prefetch = simd.operation(types.void(types.int64), prefetch)


@helper()
def table_of(words: CPointer, chunk: int) -> CPointer:
    return integers_at(words[TABLES] + 8 * words[TABLE_WIDTH] * chunk)


@helper()
def shared_row(cache: np.record, shared: int, token: int) -> int:
    return shared + SHARED_START + SHARED_ROW * cache.heads * token


@helper()
def _row_of(slot: int, head: int, heads: int) -> int:
    """A block has all of one head's rows together, so that they are read in one stream."""
    return slot // BLOCK_TOKENS * (heads - 1) * BLOCK_TOKENS + head * BLOCK_TOKENS + slot


@helper()
def _first_seen(position: int, cache: np.record, words: CPointer) -> int:
    if words[IS_SELECTED] or not cache.window:
        return 0
    if cache.is_chunked:
        return position - position % cache.window
    return max(0, position + 1 - cache.window)


@helper()
def _slot(entries: CPointer, key: int) -> int:
    return entries[key // BLOCK_TOKENS] * BLOCK_TOKENS + key % BLOCK_TOKENS


@helper()
def _attend_segment(cache: np.record, rows: int, start: int, reach: int, scratch: _Scratch) -> None:
    """Prefetches `reach` bytes of keys for each panel, and as many of values."""
    queries, sums, scores, panels, table, bounds = scratch
    keys, values, seen, tiles = cache.keys, cache.values, integers_at(bounds), -(-rows // ROWS)
    lines, pitch, columns = keys.lines, sums_pitch(values.used), -(-values.used // PANEL)
    key_step, value_step = -(-reach // (tiles * lines)), -(-reach // (tiles * columns * PANEL))
    widened, panel_step = 0, 4 * panel_floats(lines) * (tiles > 1)
    for index in range(tiles):
        top, end = team.share(rows, index, tiles)
        # Rows outside these may be another request's stale values, and 0 * NaN is not 0.
        first = max(start, seen[2 * top] - seen[2 * top] % PANEL)
        filled = min(seen[2 * end - 1], start + cache.segment) - first
        if filled <= 0:
            continue
        count, skipped = -(-filled // PANEL), (first - start) // PANEL
        entries, own = table + 8 * (first - start), queries + index * tile_bytes(keys)
        for i in range(count):
            panel, entry = panels + (skipped + i) * panel_step, entries + 8 * PANEL * i
            # A lone tile waits on memory, and prefetches may be dropped, so it asks twice.
            near = keys.rows + integers_at(entry)[PANEL] * keys.row_bytes if reach else panel
            far = keys.rows + integers_at(entry)[UPCOMING] * keys.row_bytes
            if skipped + i >= widened:
                call_routine(keys.transpose, keys, (entry, panel, near, 0, 0, 0, 0))
                widened = skipped + i + 1
            ahead, out = far + index * lines * key_step if tiles > 1 else near, 4 * PANEL * i
            call_routine(
                keys.score, keys, (own, end - top, panel, scores + out, ahead, key_step, 0)
            )
        for row in range(top, end):
            state, weights = floats_at(sums + row * pitch), floats_at(scores + (row - top) * PITCH)
            low, high = seen[2 * row] - first, seen[2 * row + 1] - first
            softmax.find_peak(state, weights, count * PANEL, low, high, cache.soft_cap)
        for row in range(top, end):
            state, weights = floats_at(sums + row * pitch), floats_at(scores + (row - top) * PITCH)
            softmax.weigh(state, weights, count * PANEL)
        lead = index * columns * PANEL * value_step + reach * (keys.rows == values.rows)
        terms = end - top, scores, entries, filled, sums + top * pitch, lead, value_step
        call_routine(values.mix, values, terms)


@helper()
def _attend_span(
    cache: np.record, rows: int, span: int, entries: CPointer, is_selected: int, head: int,
    next_head: int, scratch: _Scratch,
) -> None:  # fmt: skip
    """Each segment prefetches the next, and the last prefetches the first of `next_head`."""
    seen, heads, values = integers_at(scratch[5]), cache.kv_heads, cache.values
    low, high = max(seen[0], span * SPAN), min(seen[2 * rows - 1], (span + 1) * SPAN)
    reach = 0 if is_selected else PANEL * cache.keys.row_bytes
    reach //= 1 + (cache.keys.rows == cache.values.rows)
    first = low - low % cache.segment
    for start in range(first, high, cache.segment):
        for panel in range(-(-min(cache.segment, high - start) // PANEL)):
            key, own = start + panel * PANEL, integers_at(scratch[4] + 8 * PANEL * panel)
            scales = floats_at(scratch[4] + 8 * (PANEL * panel + SCALES))
            if is_selected:
                own[UPCOMING] = 0
                for i in range(PANEL):
                    own[i] = _row_of(entries[min(key + i, high - 1)], head, heads)
                for i in range(PANEL * values.is_paired):
                    scales[i] = floats_at(values.scales)[own[i]]
                continue
            row = _row_of(_slot(entries, key), head, heads)
            for i in range(PANEL):
                own[i] = row + i
            later, whose = key + cache.segment, head
            if later >= high:
                later, whose = key - start + first, next_head
            own[UPCOMING] = _row_of(_slot(entries, later), whose, heads)
            own[PANEL] = integers_at(scratch[4])[UPCOMING]  # In case this panel is the last.
            for i in range(0, PANEL * values.is_paired, LANES):
                stored = simd.load_first(floats_at(values.scales), row + i, high - key - i)
                simd.store(scales, i, stored)  # Later rows' may be stale.
                _prefetch(cache.keys.scales + 4 * (own[UPCOMING] + i))
                _prefetch(values.scales + 4 * (own[UPCOMING] + i))
        _attend_segment(cache, rows, start, reach, scratch)


@helper()
def _finish_row(
    cache: np.record, head: int, span: int, seen: CPointer, state: int, shared: int, out: int
) -> None:
    """A sink is a score that adds only to the sum."""
    first, last, so_far = seen[0] // SPAN, (seen[1] - 1) // SPAN, floats_at(shared + 8)
    if span == first:
        sink = floats_at(cache.sinks)[head] * np.float32(LOG2_E) if cache.sinks else LOWEST
        so_far[0], so_far[1] = max(sink, LOWEST), sink > LOWEST
    if first <= span <= last:
        team.wait_for(shared, span - first)
        softmax.merge(state, so_far, floats_at(out), cache.values.used, span == first, span == last)
        if span < last:
            team.increment(shared)


def _attend(
    cache: np.record, _: int, parts: int, layout: int, query: int, out: int, stride: int,
    shared: int,
) -> int:  # fmt: skip
    """`layout` is the address of `paged.layout_words`. `shared` is as `_store` leaves it."""
    words, size, width = integers_at(layout), cache.keys.width, cache.values.used
    starts, positions = integers_at(words[STARTS]), integers_at(words[POSITIONS])
    heads, group, pitch = cache.kv_heads, cache.heads // cache.kv_heads, sums_pitch(width)
    most = ROWS * min(_GROUP_TILES, -(-starts[words[CHUNKS]] * group // ROWS))
    fixed = ROWS * PITCH + 4 * panel_floats(size) * (cache.segment // PANEL) + TABLE_BYTES
    for_rows = most * (pitch + 16) + most // ROWS * tile_bytes(cache.keys)
    memory, scores = simd.aligned_bytes(fixed + for_rows)
    sums, bounds = scores + fixed, scores + fixed + most * pitch
    queries, seen = bounds + 16 * most, integers_at(bounds)
    scratch = queries, sums, scores, scores + ROWS * PITCH, sums - TABLE_BYTES, bounds
    task, passed = team.increment(shared), 0
    for chunk in range(words[CHUNKS]):
        begin, count = starts[chunk] * group, (starts[chunk + 1] - starts[chunk]) * group
        first_span = _first_seen(positions[starts[chunk]], cache, words) // SPAN
        spans, tiles = positions[starts[chunk + 1] - 1] // SPAN + 1 - first_span, -(-count // ROWS)
        for_all_threads = min(tiles, -(-parts // (words[CHUNKS] * spans * heads)))
        groups, entries = max(for_all_threads, -(-tiles // _GROUP_TILES)), table_of(words, chunk)
        while task < passed + spans * heads * groups:
            span, number = divmod(task - passed, heads * groups)
            span, (head, index) = first_span + span, divmod(number, groups)
            top, end = team.share(count, groups - 1 - index, groups)  # The longest comes first.
            top, rows, source = begin + top, end - top, query + 4 * head * group * size
            set_queries(queries, rows, top, group, source, stride, cache.keys, cache.scale)
            for row in range(rows):
                position = positions[(top + row) // group]
                seen[2 * row], seen[2 * row + 1] = _first_seen(position, cache, words), position + 1
                softmax.begin(floats_at(sums + row * pitch), pitch // 4)
            next_head = min(heads - 1, (number + parts) // groups)
            _attend_span(cache, rows, span, entries, words[IS_SELECTED], head, next_head, scratch)
            for row in range(rows):
                token, member = divmod(top + row, group)
                own, own_seen = head * group + member, integers_at(bounds + 16 * row)
                common = shared_row(cache, shared, token) + SHARED_ROW * own
                target = out + token * stride + 4 * own * width
                _finish_row(cache, own, span, own_seen, sums + row * pitch, common, target)
            task = team.increment(shared)
        passed += spans * heads * groups
    simd.keep(memory)
    return 1


def _store(
    cache: np.record, part: int, parts: int, layout: int, key: int, value: int, stride: int,
    shared: int,
) -> int:  # fmt: skip
    """Store this part's share of the tokens, and clear their share of `shared`."""
    words, size = integers_at(layout), cache.keys.width
    starts, positions = integers_at(words[STARTS]), integers_at(words[POSITIONS])
    first, last = team.share(starts[words[CHUNKS]], part, parts)
    integers_at(shared)[0] = 0
    for i in range((last - first) * cache.heads * SHARED_ROW // 8):
        integers_at(shared_row(cache, shared, first))[i] = 0
    for chunk in range(words[CHUNKS]):
        for token in range(max(first, starts[chunk]), min(last, starts[chunk + 1])):
            slot = _slot(table_of(words, chunk), positions[token])
            for head in range(cache.kv_heads):
                row, offset = _row_of(slot, head, cache.kv_heads), token * stride + 4 * head * size
                store_row(cache.keys, row, key + offset)
                if cache.values.rows != cache.keys.rows:
                    store_row(cache.values, row, value + offset)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_attend, "attention", CACHE)


@compiled_once
def store_routine() -> CFunc:
    return compile_routine(_store, "store", CACHE)

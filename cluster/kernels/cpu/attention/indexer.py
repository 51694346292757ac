"""Sparse attention's index: score a token's whole context, and keep the best keys.

A task is one token over one span. Spans are merged in order, and of equal scores the earliest wins.
"""

import numpy as np
import torch
from numba import types
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention import online_attention
from cluster.kernels.cpu.attention.attention_tile import PITCH, ROWS, set_queries, tile_bytes
from cluster.kernels.cpu.attention.online_attention import (
    CACHE,
    CHUNKS,
    POSITIONS,
    SPAN,
    STARTS,
    shared_row,
    table_of,
)
from cluster.kernels.cpu.attention.paged import layout_words, pages_record, shared_floats
from cluster.kernels.cpu.attention.rows import panel_floats, pointer_to
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import call_routine, compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_at, integers_at
from cluster.kernels.cpu.base.tile import CACHE_LINE, PANEL
from cluster.kernels.pages import Pages, Tables
from cluster.messages import BLOCK_TOKENS, BatchLayout, blocks_for

# `cache` stores the keys, each of which stands for `stride` tokens. `out` has `width` for each
# token: its scores or, with a `budget`, room for more slots, of which the first are picked.
_NUMBERS = "routine stride budget out width"
INDEX = np.dtype([("cache", CACHE)] + [(name, np.int64) for name in _NUMBERS.split()])
_LEAST = -(1 << 31)
_ranks_at = pointer_to(types.int32)


@helper()
def _row(index: np.record, entries: types.CPointer, key: int) -> int:
    block, within = divmod((key + 1) * index.stride - 1, BLOCK_TOKENS)
    return entries[block] * -(-BLOCK_TOKENS // index.stride) + within // index.stride


@helper()
def _score_span(
    index: np.record, entries: types.CPointer, first: int, count: int, weights: types.CPointer,
    scratch: tuple[int, int, int, int, int],
) -> None:  # fmt: skip
    found, products, table, panel, queries = scratch
    keys, heads, zero = index.cache.keys, index.cache.heads, simd.splat(0)
    size, tiles, rows = keys.lines, -(-heads // ROWS), integers_at(table)
    step = -(-PANEL * keys.row_bytes // (tiles * size))
    for start in range(first, first + count, PANEL):
        if index.stride == 1:
            row = _row(index, entries, start)
            for i in range(PANEL):
                rows[i] = row + i
        else:
            for i in range(PANEL):
                rows[i] = _row(index, entries, min(start + i, first + count - 1))
        call_routine(keys.transpose, keys, (table, panel, panel, 0, 0, 0, 0))
        upcoming = _row(index, entries, min(start + PANEL, first + count - 1))
        even = odd = zero
        for tile in range(tiles):
            top, end = team.share(heads, tile, tiles)
            ahead = keys.rows + upcoming * keys.row_bytes + tile * size * step
            terms = queries + tile * tile_bytes(keys), end - top, panel, products, ahead, step, 0
            call_routine(keys.score, keys, terms)
            for head in range(top, end):
                own, weight = floats_at(products + (head - top) * PITCH), simd.splat(weights[head])
                even = even + simd.maximum(simd.load(own, 0), zero) * weight
                odd = odd + simd.maximum(simd.load(own, LANES), zero) * weight
        simd.store(floats_at(found), start - first, even)
        simd.store(floats_at(found), start - first + LANES, odd)


@helper()
def _keep_best(ranks: types.CPointer, slots: types.CPointer, count: int, budget: int) -> int:
    """Move the best to the front, in their order. Returns the last place's rank."""
    least, above = np.int64(_LEAST), np.int32(0)
    for bit in range(31, -1, -1):
        tried, reach = np.int32(least + (1 << bit)), np.int32(0)
        for i in range(count):
            reach = np.int32(reach + (ranks[i] >= tried))
        if reach >= budget:
            least = np.int64(tried)
        else:
            above = reach
    kept, ties = 0, budget - above
    for i in range(count):
        rank = ranks[i]
        ranks[kept], slots[kept] = rank, slots[i]
        kept += (rank > least) | ((rank == least) & (ties > 0))
        ties -= rank == least
    return int(least)


@helper()
def _offer(
    index: np.record, entries: types.CPointer, first: int, count: int, found: int, best: int,
    slots: types.CPointer, is_last: bool,
) -> None:  # fmt: skip
    """`best` has how many are kept and the rank to beat, and then their ranks."""
    state, ranks, budget = integers_at(best), _ranks_at(best + 16), index.budget
    kept, least = (state[0], state[1]) if first else (0, _LEAST - 1)
    for i in range(count):
        bits = _ranks_at(found)[i]
        rank = bits ^ (bits >> 31 & 0x7FFFFFFF)  # Ordered as the floats are.
        if rank > least:
            ranks[kept], slots[kept] = rank, _row(index, entries, first + i)
            kept += 1
        if kept == index.width or (is_last and i == count - 1 and kept > budget):
            kept, least = budget, _keep_best(ranks, slots, kept, budget)
    state[0], state[1] = kept, least


def _pick(
    index: np.record, _: int, __: int, layout: int, query: int, weights: int, stride: int,
    shared: int,
) -> int:  # fmt: skip
    """`shared` has `scratch_floats` for each token, as the cache's `store` leaves them."""
    words, cache, size = integers_at(layout), index.cache, index.cache.keys.width
    starts, positions = integers_at(words[STARTS]), integers_at(words[POSITIONS])
    floats = SPAN + ROWS * PITCH // 4 + 2 * PANEL + panel_floats(size)
    for_queries = -(-cache.heads // ROWS) * tile_bytes(cache.keys)
    memory = np.zeros(CACHE_LINE + 4 * floats + for_queries, np.uint8)
    found = np.int64(memory.ctypes.data) + -np.int64(memory.ctypes.data) % CACHE_LINE
    table = found + 4 * SPAN + ROWS * PITCH
    queries = table + 8 * PANEL + 4 * panel_floats(size)
    scratch = found, found + 4 * SPAN, table, table + 8 * PANEL, queries
    all_best = shared_row(cache, shared, starts[words[CHUNKS]])
    task, passed = team.increment(shared), 0
    for chunk in range(words[CHUNKS]):
        entries, tokens = table_of(words, chunk), starts[chunk + 1] - starts[chunk]
        tasks = tokens * -(-((positions[starts[chunk + 1] - 1] + 1) // index.stride) // SPAN)
        while task < passed + tasks:
            span, token = (task - passed) // tokens, starts[chunk] + (task - passed) % tokens
            first, keys = span * SPAN, (positions[token] + 1) // index.stride
            count, turn = min(SPAN, keys - first), shared_row(cache, shared, token)
            if count > 0 and keys > index.budget:  # Otherwise every key is picked.
                set_queries(
                    queries, cache.heads, 0, cache.heads, query + token * stride, 0, cache.keys, 1
                )
                own_weights = floats_at(weights + token * stride)
                _score_span(index, entries, first, count, own_weights, scratch)
            if not index.budget:
                for i in range(count):
                    floats_at(index.out)[token * index.width + first + i] = floats_at(found)[i]
            elif count > 0:
                best = all_best + token * (16 + 4 * index.width)
                slots = integers_at(index.out + 8 * token * index.width)
                team.wait_for(turn, span)
                _offer(index, entries, first, count, found, best, slots, first + count == keys)
                team.increment(turn)
            task = team.increment(shared)
        passed += tasks
    simd.keep(memory)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_pick, "index", INDEX)


def scratch_floats(heads: int, budget: int) -> int:
    """For each token, with a `width` of twice the budget. It keeps to cache lines."""
    return shared_floats(heads) + (4 + 2 * budget + 15) // 16 * 16


def index_record(keys: Pages, heads: int) -> np.ndarray:
    record = np.zeros(1, INDEX)
    record["routine"], record["stride"] = routine().address, keys.spec.stride
    cache = record["cache"]
    cache["store"], cache["heads"] = online_attention.store_routine().address, heads
    cache["kv_heads"], cache["keys"], cache["values"] = 1, pages_record(keys), pages_record(keys)
    return record


def index_scores(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: Pages,
    tables: Tables,
    counts: torch.Tensor,
    threads: int,
) -> torch.Tensor:
    """See `Backend.index_scores`. Each token is a sequence of its own."""
    record, stride = index_record(keys, query.shape[1]), keys.spec.stride
    out = torch.full((len(query), tables.longest // stride), -torch.inf)
    record["out"], record["width"] = out.data_ptr(), out.shape[1]
    blocks = tables.blocks[tables.starts[:, None] + torch.arange(blocks_for(tables.longest))]
    layout = BatchLayout(np.arange(len(query) + 1), counts.numpy() * stride - 1, blocks.numpy())
    rows = torch.cat([query.flatten(1), weights], 1)
    words, tasks = layout_words(layout), np.zeros(1, np.int64)
    terms = rows.data_ptr(), rows.data_ptr() + query[0].nbytes, rows[0].nbytes, tasks.ctypes.data
    team.run(routine(), record, threads, words.ctypes.data, *terms)
    return out

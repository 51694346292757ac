"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps.

A block holds its keys as `[head size, tokens]` and its values as `[tokens, head size]`. Both then
have the layout of a weight panel (see `tile`), so the matmul inner loop computes scores and
outputs.
"""

from typing import Any

import numpy as np
import torch
from numba import prange

from cluster.kernels.cpu import simd, team
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.memory import lazy_zeros
from cluster.kernels.cpu.simd import LANES, floats_of
from cluster.kernels.cpu.tile import FLOAT32, PANEL, TILE_ROWS, panel_tile
from cluster.messages import BLOCK_TOKENS, AttentionShape, BatchLayout

# A layer's KV cache, as passed to a kernel. `keys`, `values` and `sinks` are addresses or 0.
CACHE = np.dtype(
    [
        (name, np.int64)
        for name in ("keys", "values", "sinks", "heads", "kv_heads", "size", "width", "window")
    ]
    + [("is_chunked", np.int64)]
    + [("scale", np.float32), ("soft_cap", np.float32)]
)
_GROUP_ROWS = 3 * TILE_ROWS  # Queries that share one pass over the keys and values.


class PagedCache:
    """One layer's keys and values."""

    def __init__(
        self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None
    ) -> None:
        self.shape, self._sinks = shape, sinks
        self._keys = lazy_zeros((blocks, shape.kv_heads, shape.head_size, BLOCK_TOKENS))
        self._values = lazy_zeros((blocks, shape.kv_heads, BLOCK_TOKENS, shape.value_width))
        fields = (
            self._keys.ctypes.data, self._values.ctypes.data,
            0 if sinks is None else sinks.data_ptr(), shape.heads, shape.kv_heads,
            shape.head_size, shape.value_width, shape.window, shape.is_chunked,
            shape.scale, shape.soft_cap,
        )  # fmt: skip
        self.record = np.array([fields], CACHE)[0]

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        layout: BatchLayout,
        threads: int,
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        out = torch.empty(query.shape)
        q, k, v, o = (t.flatten(1).contiguous().numpy() for t in (query, key, value, out))
        attend(q, k, v, self.record, layout, o, threads)
        return out

    def read(self, blocks: list[int], heads: slice) -> torch.Tensor:
        """Keys and values, as [2, blocks, heads, tokens, head size]."""
        keys, size = self._keys[:, heads], self.shape.head_size
        out = np.empty((len(blocks), 2, keys.shape[1], BLOCK_TOKENS, size), np.float32)
        for copy, block in zip(out, blocks, strict=True):  # Indexing by a list would copy twice.
            copy[0], copy[1] = keys[block].swapaxes(1, 2), self._values[block, heads, :, :size]
        return torch.from_numpy(out).transpose(0, 1)

    def gather(self, blocks: list[int]) -> list[torch.Tensor]:
        """Keys and values, as [tokens, heads, head size]."""
        return list(self.read(blocks, slice(None)).transpose(2, 3).flatten(1, 2))

    def write(self, blocks: list[int], heads: slice, contents: torch.Tensor) -> None:
        keys, values = contents.float().numpy()
        self._keys[blocks, heads] = keys.swapaxes(2, 3)
        self._values[blocks, heads, :, : self.shape.head_size] = values


@kernel()
def store_rows(key: Any, value: Any, cache: Any, layout: Any, first: int, last: int) -> None:
    keys, values, size = simd.floats_at(cache.keys), simd.floats_at(cache.values), cache.size
    for chunk in range(len(layout.blocks)):
        for row in range(max(first, layout.starts[chunk]), min(last, layout.starts[chunk + 1])):
            index, slot = divmod(layout.positions[row], BLOCK_TOKENS)
            for head in range(cache.kv_heads):
                page = layout.blocks[chunk, index] * cache.kv_heads + head
                key_at = page * size * BLOCK_TOKENS + slot
                value_at = (page * BLOCK_TOKENS + slot) * cache.width
                source = floats_of(key, row, head * size)
                for i in range(size):
                    keys[key_at + i * BLOCK_TOKENS] = source[i]
                source = floats_of(value, row, head * size)
                for i in range(size):
                    values[value_at + i] = source[i]


@kernel()
def _first_seen(position: int, cache: Any) -> int:
    if cache.is_chunked:
        return position - position % cache.window
    return max(0, position + 1 - cache.window) if cache.window else 0


@kernel()
def _exponentiate(
    scores: Any, low: int, high: int, begin: int, end: int, cap: float, sink: float
) -> Any:
    """Exponentiate `scores[low:high]`, zero the rest of `[begin:end]`, and return the sum.

    `sink` is the attention sink's score, which adds only to the sum.
    """
    if cap:
        one, limit = simd.splat(1), simd.splat(cap)
        for i in range(begin, end, LANES):
            exponential = simd.exp(simd.load(scores, i) * simd.splat(2 / cap))
            simd.store(scores, i, (exponential - one) / (exponential + one) * limit)
    for i in range(begin, low):
        scores[i] = -np.inf
    for i in range(high, end):
        scores[i] = -np.inf
    peak = simd.splat(sink)
    for i in range(begin, end, LANES):
        peak = simd.maximum(peak, simd.load(scores, i))
    peak, total = simd.splat(simd.lane_maximum(peak)), simd.splat(0)
    for i in range(begin, end, LANES):
        weights = simd.exp(simd.load(scores, i) - peak)
        simd.store(scores, i, weights)
        total = total + weights
    return simd.lane_sum(total) + simd.lane_maximum(simd.exp(simd.splat(sink) - peak))


@kernel()
def _attend_rows(
    queries: Any,
    positions: Any,
    sinks: Any,
    cache: Any,
    blocks: Any,
    head: int,
    next_head: int,
    scores: Any,
    attended: Any,
) -> None:
    """Attend from `queries`, at ascending `positions` of one sequence, over one KV head.

    Decode is memory-bound, so its pass over the keys prefetches the values, and its pass over the
    values prefetches the keys of `next_head`.
    """
    rows, size, width = len(queries), cache.size, cache.width
    length = positions[rows - 1] + 1
    first, last = _first_seen(positions[0], cache) // BLOCK_TOKENS, -(-length // BLOCK_TOKENS)
    query_at, query_step = np.int64(queries.ctypes.data), queries.strides[0]
    score_at, score_step = np.int64(scores.ctypes.data), scores.strides[0]
    mixed_at, mixed_step = np.int64(attended.ctypes.data), attended.strides[0]

    key_bytes, key_line = 4 * size * BLOCK_TOKENS, 4 * BLOCK_TOKENS
    value_bytes, value_line = 4 * width * BLOCK_TOKENS, 4 * width
    for index in range(first, last):
        page = blocks[index] * cache.kv_heads + head
        following = blocks[min(index + 1, last - 1)] * cache.kv_heads + head
        upcoming = cache.keys + following * key_bytes
        if next_head != head:
            upcoming = cache.values + page * value_bytes
        for row in range(0, rows, TILE_ROWS):
            for slot in range(0, BLOCK_TOKENS, PANEL):
                operands = (
                    query_at + row * query_step, query_step,
                    cache.keys + page * key_bytes + 4 * slot, key_line, size, 1,
                    score_at + row * score_step + 4 * (index * BLOCK_TOKENS + slot), score_step,
                )  # fmt: skip
                ahead = 0, upcoming + 4 * slot * size, 4 * PANEL
                panel_tile(FLOAT32, min(TILE_ROWS, rows - row), 1, operands, ahead)

    totals = np.empty(rows, np.float32)
    for row in range(rows):
        totals[row] = _exponentiate(
            simd.floats_at(score_at + row * score_step), _first_seen(positions[row], cache),
            positions[row] + 1, first * BLOCK_TOKENS, last * BLOCK_TOKENS, cache.soft_cap,
            sinks[row],
        )  # fmt: skip

    for index in range(first, last):
        page = blocks[index] * cache.kv_heads + head
        following = blocks[min(index + 1, last - 1)] * cache.kv_heads + head
        upcoming = cache.values + following * value_bytes
        if next_head != head:
            upcoming = cache.keys + (page + next_head - head) * key_bytes
        # Slots past the end hold another request's stale values, and 0 * NaN is not 0.
        filled = min(BLOCK_TOKENS, length - index * BLOCK_TOKENS)
        for row in range(0, rows, TILE_ROWS):
            for column in range(0, size, PANEL):
                operands = (
                    score_at + row * score_step + 4 * index * BLOCK_TOKENS, score_step,
                    cache.values + page * value_bytes + 4 * column, value_line, filled, 1,
                    mixed_at + row * mixed_step + 4 * column, mixed_step,
                )  # fmt: skip
                ahead = index - first, upcoming + 4 * column * BLOCK_TOKENS, 4 * PANEL
                panel_tile(FLOAT32, min(TILE_ROWS, rows - row), 1, operands, ahead)
    for row in range(rows):
        sums, total = simd.floats_at(mixed_at + row * mixed_step), simd.splat(totals[row])
        for i in range(0, size, LANES):
            simd.store(sums, i, simd.load(sums, i) / total)


@kernel()
def _attend_share(query: Any, cache: Any, layout: Any, out: Any, thread: int, threads: int) -> None:
    """Process every `threads`-th group of queries. A row is one head of one token."""
    size, group, scale = cache.size, cache.heads // cache.kv_heads, cache.scale
    queries = np.empty((_GROUP_ROWS, size), np.float32)
    positions = np.empty(_GROUP_ROWS, np.int64)
    sinks = np.full(_GROUP_ROWS, -np.inf, np.float32)
    scores = np.empty((_GROUP_ROWS, layout.blocks.shape[1] * BLOCK_TOKENS + LANES), np.float32)
    attended = np.empty((_GROUP_ROWS, cache.width), np.float32)
    task = 0
    for chunk in range(len(layout.blocks)):
        begin, end = layout.starts[chunk] * group, layout.starts[chunk + 1] * group
        blocks = layout.blocks[chunk]
        for head in range(cache.kv_heads):
            for top in range(begin, end, _GROUP_ROWS):
                task += 1
                if task % threads != thread:
                    continue
                rows = min(_GROUP_ROWS, end - top)
                for row in range(rows):
                    token, member = divmod(top + row, group)
                    positions[row] = layout.positions[token]
                    if cache.sinks:
                        sinks[row] = simd.floats_at(cache.sinks)[head * group + member]
                    source = floats_of(query, token, (head * group + member) * size)
                    target = floats_of(queries, row, 0)
                    for i in range(size):
                        target[i] = source[i] * scale
                next_head = head + threads * (end - begin <= _GROUP_ROWS)
                _attend_rows(
                    queries[:rows],
                    positions,
                    sinks,
                    cache,
                    blocks,
                    head,
                    next_head,
                    scores,
                    attended,
                )
                for row in range(rows):
                    token, member = divmod(top + row, group)
                    source = floats_of(attended, row, 0)
                    target = floats_of(out, token, (head * group + member) * size)
                    for i in range(size):
                        target[i] = source[i]


@kernel()
def attend_share(
    counters: Any, query: Any, cache: Any, layout: Any, out: Any, thread: int, threads: int
) -> None:
    try:
        _attend_share(query, cache, layout, out, thread, threads)
    except Exception:  # Numba cannot catch a more specific exception.
        team.fail(counters)


@kernel(parallel=True)
def attend(
    query: Any, key: Any, value: Any, cache: Any, layout: Any, out: Any, threads: int
) -> None:
    """Each array has a row for each token, with its heads side by side."""
    store_rows(key, value, cache, layout, np.int64(0), len(key))
    counters = team.new_counters()
    if threads == 1:
        attend_share(counters, query, cache, layout, out, np.int64(0), threads)
    else:
        # Numba can pass arrays into a prange body, but not records or named tuples.
        starts, positions, blocks = layout
        boxed = np.empty(1, CACHE)
        boxed[0] = cache
        for thread in prange(threads):
            shared = BatchLayout(starts, positions, blocks)
            attend_share(counters, query, boxed[0], shared, out, np.int64(thread), threads)
    team.raise_if_failed(counters)

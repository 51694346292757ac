"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps.

A block holds its keys as `[head size, tokens]` and its values as `[tokens, head size]`. Both then
have the layout of a weight panel (see `tile`), so the matmul inner loop computes scores and
outputs.
"""

from functools import cache

import numpy as np
import torch
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.attention import online_attention
from cluster.kernels.cpu.attention.online_attention import CACHE
from cluster.kernels.cpu.base import team
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.memory import lazy_zeros
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import floats_at, floats_of, integers_at, rows_at
from cluster.messages import BLOCK_TOKENS, AttentionShape, BatchLayout


class PagedCache:
    """One layer's keys and values."""

    def __init__(
        self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None
    ) -> None:
        self.shape, self._sinks = shape, sinks
        self._keys = lazy_zeros((blocks, shape.kv_heads, shape.head_size, BLOCK_TOKENS))
        self._values = lazy_zeros((blocks, shape.kv_heads, BLOCK_TOKENS, shape.value_width))
        fields = (
            online_attention.routine().address, self._keys.ctypes.data, self._values.ctypes.data,
            0 if sinks is None else sinks.data_ptr(), shape.heads, shape.kv_heads,
            shape.head_size, shape.value_width, shape.window, shape.is_chunked,
            shape.scale, shape.soft_cap,
        )  # fmt: skip
        self.record = np.array([fields], CACHE)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        layout: BatchLayout,
        threads: int,
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        out, words, rows = torch.empty(query.shape), layout_words(layout), len(query)
        q, k, v = (tensor.contiguous() for tensor in (query, key, value))
        at, step = words.ctypes.data, 4 * self.shape.heads * self.shape.head_size
        team.run(store_routine(), self.record, 1, at, k.data_ptr(), v.data_ptr(), rows, 0)
        terms = at, q.data_ptr(), step, out.data_ptr(), step
        team.run(online_attention.routine(), self.record, threads, *terms)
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


def layout_words(layout: BatchLayout) -> np.ndarray:
    """The addresses of its arrays, and then the shape of its `blocks`."""
    return np.array([*(array.ctypes.data for array in layout), *layout.blocks.shape])


@helper()
def store_rows(
    key: np.ndarray, value: np.ndarray, cache: np.record, layout: int, first: int, last: int
) -> None:
    keys, values, size = floats_at(cache.keys), floats_at(cache.values), cache.size
    words = integers_at(layout)
    starts, positions, blocks = integers_at(words[0]), integers_at(words[1]), integers_at(words[2])
    for chunk in range(words[3]):
        for row in range(max(first, starts[chunk]), min(last, starts[chunk + 1])):
            index, slot = divmod(positions[row], BLOCK_TOKENS)
            for head in range(cache.kv_heads):
                page = blocks[chunk * words[4] + index] * cache.kv_heads + head
                key_at = page * size * BLOCK_TOKENS + slot
                value_at = (page * BLOCK_TOKENS + slot) * cache.width
                source = floats_of(key, row, head * size)
                for i in range(size):
                    keys[key_at + i * BLOCK_TOKENS] = source[i]
                source = floats_of(value, row, head * size)
                for i in range(size):
                    values[value_at + i] = source[i]


def _store(
    cache: np.record, part: int, parts: int, layout: int, key: int, value: int, rows: int, _: int
) -> int:
    width, (first, last) = cache.kv_heads * cache.size, team.share(rows, part, parts)
    keys, values = rows_at(key, rows, width)[0], rows_at(value, rows, width)[0]
    store_rows(keys, values, cache, layout, first, last)
    return 1


@cache
def store_routine() -> CFunc:
    return compile_routine(_store, "store", CACHE)

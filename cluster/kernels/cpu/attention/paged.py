"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps."""

import numpy as np
import torch

from cluster.kernels.cpu.attention import online_attention
from cluster.kernels.cpu.attention.attention_tile import MOST_KEYS, mixer, scorer, transposer
from cluster.kernels.cpu.attention.online_attention import CACHE, SHARED_ROW, SHARED_START
from cluster.kernels.cpu.attention.pairs import PAIRED
from cluster.kernels.cpu.attention.rows import PAGES
from cluster.kernels.cpu.attention.softmax import LOG2_E
from cluster.kernels.cpu.base import team
from cluster.kernels.cpu.base.memory import lazy_zeros
from cluster.kernels.pages import Pages, RowCache, Selection, Tables
from cluster.messages import BLOCK_TOKENS, AttentionShape, BatchLayout

_SEGMENT_VALUES = 1 << 14  # Of keys. With their values and the next segment's, they fit in L2.
_FEWEST_KEYS = 64


class _PagesByHead(Pages):
    """In memory a block is [heads, rows, width], so `rows` has its shape only for one head."""

    @staticmethod
    def _memory(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(lazy_zeros((count * dtype.itemsize // 4,))).view(dtype)

    def _blocks_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1, self.spec.heads, BLOCK_TOKENS, tensor.shape[2])

    def _put(self, tensor: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
        self._blocks_of(tensor)[slots // BLOCK_TOKENS, :, slots % BLOCK_TOKENS] = rows


class PagedCache(RowCache):
    """Kernels reach it through its `record`, which is one `CACHE`."""

    pages_type = _PagesByHead

    def __init__(
        self,
        shape: AttentionShape,
        blocks: int,
        dtype: torch.dtype = torch.float32,
        sinks: torch.Tensor | None = None,
        threads: int = 1,
        rounds: bool = False,
    ) -> None:
        """int16 rows are multiplied as integers. With `rounds`, so are int8 rows."""
        super().__init__(shape, blocks, dtype, torch.device("cpu"), sinks)
        keys = pages_record(self.pages[0], 0, rounds)
        self._threads, fitting = threads, _SEGMENT_VALUES >> (shape.head_size - 1).bit_length()
        fields = (
            online_attention.store_routine().address, online_attention.routine().address,
            0 if sinks is None else sinks.data_ptr(), shape.heads, shape.kv_heads, shape.window,
            shape.is_chunked, min(MOST_KEYS, max(_FEWEST_KEYS, fitting) << keys["is_paired"]),
            keys, pages_record(self.pages[-1], shape.value_size, rounds),
            shape.scale * LOG2_E, shape.soft_cap * LOG2_E,
        )  # fmt: skip
        self.record = np.array([fields], CACHE)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: BatchLayout
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        words, key, value = layout_words(layout), key.contiguous(), value.contiguous()
        shared = self._shared(len(key))
        terms = key.data_ptr(), value.data_ptr(), key[0].nbytes, shared.ctypes.data
        team.run(online_attention.store_routine(), self.record, 1, words.ctypes.data, *terms)
        return self._attend(query, words, shared)

    def attend_selected(self, query: torch.Tensor, selection: Selection) -> torch.Tensor:
        layout = selected_layout(selection)
        return self._attend(query, layout_words(layout, True), self._shared(len(query)))

    def _shared(self, tokens: int) -> np.ndarray:
        return np.zeros(tokens * shared_floats(self.shape.heads), np.float32)

    def _attend(self, query: torch.Tensor, words: np.ndarray, shared: np.ndarray) -> torch.Tensor:
        query, out, shape = query.contiguous(), torch.empty(query.shape), self.shape
        terms = query.data_ptr(), out.data_ptr(), query[0].nbytes, shared.ctypes.data
        team.run(online_attention.routine(), self.record, self._threads, words.ctypes.data, *terms)
        values = out.flatten(1)[:, : shape.heads * shape.value_size]
        return values.unflatten(1, (shape.heads, -1))


def pages_record(pages: Pages, used: int = 0, rounds: bool = False) -> np.void:
    """Only values have `used` columns."""
    itemsize, width = pages.rows.itemsize, pages.spec.width
    is_paired = pages.scales is not None and (rounds or itemsize == 2)
    kind = itemsize + PAIRED * is_paired
    fields = (
        transposer(kind).address, scorer(kind).address, used and mixer(kind).address,
        pages.rows.data_ptr(), 0 if pages.scales is None else pages.scales.data_ptr(),
        width, width + is_paired >> is_paired, used, width * itemsize, is_paired,
    )  # fmt: skip
    return np.void(fields, PAGES)


def shared_floats(heads: int) -> int:
    """For each token, the scratch that a cache's two routines need. It keeps to cache lines."""
    return -(-(SHARED_START + SHARED_ROW * heads) // 64) * 16


def layout_words(layout: BatchLayout, is_selected: bool = False) -> np.ndarray:
    """The addresses of its arrays, the shape of its `blocks`, and whether those are slots."""
    return np.array([*(array.ctypes.data for array in layout), *layout.blocks.shape, is_selected])


def selected_layout(selection: Selection) -> BatchLayout:
    """Each token is a sequence of its own, whose table has slots."""
    slots, counts = (tensor.contiguous().numpy() for tensor in selection)
    return BatchLayout(np.arange(len(slots) + 1), counts - 1, slots)


def tables_of(layout: BatchLayout) -> Tables:
    chunks, width = layout.blocks.shape
    starts = np.repeat(np.arange(chunks) * width, np.diff(layout.starts))
    longest = int(layout.positions.max()) + 1
    return Tables(torch.from_numpy(layout.blocks.ravel()), torch.from_numpy(starts), longest)

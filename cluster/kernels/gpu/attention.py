"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps."""

from typing import NamedTuple

import torch

from cluster.kernels.gpu import attention_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.kernels.pages import Pages, RowCache, Selection, Tables
from cluster.messages import BLOCK_TOKENS

# A decode's context is split to make about this many programs. Even a large batch gets the least
# number of splits, or one long context among short ones would hold up the step.
_PROGRAMS, _LEAST_SPLITS = 2048, 8
_MERGED_COLUMNS = 64
_MOST_SPLIT_TOKENS = 256  # More tokens than this fill a GPU with no split.
_INDEX_KEYS = 64


class _Sequences(NamedTuple):
    """What the kernel reads of a `DeviceLayout`, with the rows in a block."""

    positions: torch.Tensor
    blocks: torch.Tensor
    block: int
    window: int


class DeviceCache(RowCache):
    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: DeviceLayout
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        self.store(layout.slots, key, value)
        return self.attend_stored(layout, query.contiguous())

    def attend_stored(self, layout: DeviceLayout, query: torch.Tensor) -> torch.Tensor:
        out = query.new_empty(*query.shape[:2], self.shape.value_size)
        sequences = _Sequences(layout.positions, layout.blocks, BLOCK_TOKENS, self.shape.window)
        with torch.cuda.device_of(query):  # Triton launches on the current device.
            if len(layout.tiles):
                self._launch(sequences, layout.tiles, layout.longest_tile, query, out)
            if len(layout.decodes):
                self._decode(sequences, layout.decodes, query, out)
        return out

    def attend_selected(self, query: torch.Tensor, selection: Selection) -> torch.Tensor:
        """Each token is a decode of a sequence of its own, with blocks of one row."""
        (tokens, most), query = selection.slots.shape, query.contiguous()
        out = query.new_empty(*query.shape[:2], self.shape.value_size)
        rows = torch.arange(tokens, device=query.device)
        tiles = torch.stack([rows, torch.ones_like(rows), rows * most], 1).flatten()
        sequences = _Sequences(selection.counts - 1, selection.slots.flatten(), 1, 0)
        with torch.cuda.device_of(query):
            if tokens > _MOST_SPLIT_TOKENS:
                self._launch(sequences, tiles, 1, query, out)
            else:
                self._decode(sequences, tiles, query, out)
        return out

    def _decode(
        self, sequences: _Sequences, tiles: torch.Tensor, query: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Launch sizes depend only on the views' lengths, so a CUDA graph suits any context."""
        shape, count, size = self.shape, len(tiles) // 3, self.shape.value_size
        longest = min(len(sequences.blocks) * sequences.block, sequences.window or 1 << 62)
        programs = (
            count * shape.kv_heads * -(-shape.heads // shape.kv_heads // attention_kernel.MIN_SIDE)
        )
        splits = min(
            max(_LEAST_SPLITS, _PROGRAMS // programs),
            attention_kernel.MOST_SPLITS,
            -(-longest // attention_kernel.LEAST_SPLIT),
        )
        log_totals = query.new_empty(count, shape.heads, splits, dtype=torch.float32)
        parts = log_totals.new_empty(*log_totals.shape, size)
        self._launch(sequences, tiles, 1, query, parts, log_totals)
        attention_kernel.merge_splits[count, shape.heads, -(-size // _MERGED_COLUMNS)](
            parts, log_totals, out, sequences.positions, tiles, splits,
            shape.heads, size, sequences.window, shape.is_chunked,
            attention_kernel.LEAST_SPLIT, attention_kernel.MOST_SPLITS, _MERGED_COLUMNS,
        )  # fmt: skip

    def _launch(
        self,
        sequences: _Sequences,
        tiles: torch.Tensor,
        tokens: int,
        query: torch.Tensor,
        out: torch.Tensor,
        log_totals: torch.Tensor | None = None,
    ) -> None:
        """`tokens` is the most in any tile."""
        splits = 1 if log_totals is None else log_totals.shape[2]
        fixed = attention_kernel.constants(
            self.shape, query.itemsize, tokens == 1, self.keys.dtype == torch.int8
        )
        parts = -(-tokens * fixed["GROUP"] // fixed["ROWS"])
        attention_kernel.paged_attention[len(tiles) // 3, self.shape.kv_heads, parts * splits](
            query, self.keys, None if self.shape.latent else self.values,
            self.pages[0].scales, self.pages[-1].scales, self.sinks, out, log_totals,
            sequences.positions, tiles, sequences.blocks, float(self.shape.scale), splits,
            **fixed, WINDOW=sequences.window, BLOCK=sequences.block, WIDEN=must_widen(query.dtype),
        )  # fmt: skip


def index_scores(
    query: torch.Tensor, weights: torch.Tensor, keys: Pages, tables: Tables, counts: torch.Tensor
) -> torch.Tensor:
    """See `Backend.index_scores`."""
    (tokens, heads, size), stride = query.shape, keys.spec.stride
    out = query.new_full((tokens, tables.longest // stride), -torch.inf, dtype=torch.float32)
    with torch.cuda.device_of(query):
        attention_kernel.index_scores[-(-out.shape[1] // _INDEX_KEYS), tokens](
            query.contiguous(), weights.contiguous(), keys.rows, tables.blocks,
            tables.starts.contiguous(), counts.contiguous(), out, out.shape[1],
            heads, size, *map(attention_kernel.side_for, (heads, size)), stride, BLOCK_TOKENS,
            _INDEX_KEYS, must_widen(query.dtype),
        )  # fmt: skip
    return out

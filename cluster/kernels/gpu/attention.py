"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps."""

from typing import NamedTuple

import torch

from cluster.kernels.gpu import attention_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.kernels.pages import Pages, RowCache, Selection, Tables
from cluster.messages import BLOCK_TOKENS

# Even a large batch of decodes is split, or one long context would hold up the short ones.
_LEAST_DECODE_SPLITS = 8
_MERGED_VALUES = 4096  # For each program.
_MOST_SPLIT_TOKENS = 256  # More tokens than this fill a GPU with no split.
_INDEX_KEYS = 64


class _Sequences(NamedTuple):
    """What the kernel reads of a `DeviceLayout`, with the rows in a block."""

    positions: torch.Tensor
    blocks: torch.Tensor
    block: int
    window: int
    longest: int  # No context is longer.


class DeviceCache(RowCache):
    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: DeviceLayout
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        self.store(layout.slots, key, value)
        return self.attend_stored(layout, query.contiguous())

    def attend_stored(self, layout: DeviceLayout, query: torch.Tensor) -> torch.Tensor:
        out = query.new_empty(*query.shape[:2], self.shape.value_size)
        window = self.shape.window
        longest = min(layout.longest, window or layout.longest)
        sequences = _Sequences(layout.positions, layout.blocks, BLOCK_TOKENS, window, longest)
        if len(layout.tiles):
            self._launch(sequences, layout.tiles, layout.longest_tile, 1, query, out)
        if len(layout.decodes):
            self._launch(sequences, layout.decodes, 1, _LEAST_DECODE_SPLITS, query, out)
        return out

    def attend_selected(self, query: torch.Tensor, selection: Selection) -> torch.Tensor:
        """Each token is a decode of a sequence of its own, with blocks of one row."""
        (tokens, most), query = selection.slots.shape, query.contiguous()
        out = query.new_empty(*query.shape[:2], self.shape.value_size)
        rows = torch.arange(tokens, device=query.device)
        tiles = torch.stack([rows, torch.ones_like(rows), rows * most], 1).flatten()
        longest = most if tokens <= _MOST_SPLIT_TOKENS else 1
        sequences = _Sequences(selection.counts - 1, selection.slots.flatten(), 1, 0, longest)
        self._launch(sequences, tiles, 1, 1, query, out)
        return out

    def _launch(
        self,
        sequences: _Sequences,
        tiles: torch.Tensor,
        tokens: int,
        least_splits: int,
        query: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """`tokens` is the most in any tile.

        Launch sizes depend on no value on the device, so a CUDA graph suits any context.
        """
        shape, count, size = self.shape, len(tiles) // 3, self.shape.value_size
        tile = attention_kernel.DECODE if tokens == 1 else attention_kernel.PROMPT
        fixed = attention_kernel.constants(
            shape, query.itemsize, tile, self.keys.dtype == torch.int8
        )
        row_tiles = -(-tokens * fixed["GROUP"] // fixed["ROWS"])
        splits = min(
            max(least_splits, tile.programs // (count * shape.kv_heads * row_tiles)),
            attention_kernel.MOST_SPLITS,
            -(-sequences.longest // tile.least_split),
        )
        part_rows = count * tokens * shape.heads * splits if splits > 1 else 1
        log_totals = query.new_empty(part_rows, dtype=torch.float32)
        parts = log_totals.new_empty(part_rows, size)
        with torch.cuda.device_of(query):  # Triton launches on the current device.
            attention_kernel.paged_attention[count, shape.kv_heads, row_tiles * splits](
                query, self.keys, None if shape.latent else self.values,
                self.pages[0].scales, self.pages[-1].scales, self.sinks, out, parts, log_totals,
                sequences.positions, tiles, sequences.blocks, float(shape.scale), splits, tokens,
                **fixed, WINDOW=sequences.window, BLOCK=sequences.block,
                WIDEN=must_widen(query.dtype),
            )  # fmt: skip
            if splits > 1:
                most, warps = (8, 1) if splits <= 8 else (attention_kernel.MOST_SPLITS, 4)
                columns = min(128, _MERGED_VALUES // most)
                attention_kernel.merge_splits[count * tokens, shape.heads, -(-size // columns)](
                    out, parts, log_totals, tiles, splits, tokens,
                    shape.heads, size, most, columns, num_warps=warps,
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

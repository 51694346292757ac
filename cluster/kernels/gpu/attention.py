"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps."""

import torch

from cluster.kernels.gpu import attention_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.messages import BLOCK_TOKENS, AttentionShape

# A decode's context is split to make about this many programs. Even a large batch gets the least
# number of splits, or one long context among short ones would hold up the step.
_PROGRAMS, _LEAST_SPLITS = 2048, 8
_MERGED_COLUMNS = 64


class DeviceCache:
    """One layer's keys and values, each `[slots, KV heads, head size]`."""

    def __init__(
        self,
        shape: AttentionShape,
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.shape, self.sinks = shape, sinks
        size = blocks * BLOCK_TOKENS, shape.kv_heads, shape.head_size
        self.keys = torch.empty(size, dtype=dtype, device=device)
        self.values = torch.empty(size, dtype=dtype, device=device)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: DeviceLayout
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        dtype = self.keys.dtype
        self.keys.index_copy_(0, layout.slots, key.to(dtype))
        self.values.index_copy_(0, layout.slots, value.to(dtype))
        return self.attend_stored(layout, query.to(dtype).contiguous())

    def attend_stored(self, layout: DeviceLayout, query: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(query)
        with torch.cuda.device_of(query):  # Triton launches on the current device.
            if len(layout.tiles):
                self._launch(layout, query, out)
            if len(layout.decodes):
                self._decode(layout, query, out)
        return out

    def _decode(self, layout: DeviceLayout, query: torch.Tensor, out: torch.Tensor) -> None:
        """Launch sizes depend only on the views' lengths, so a CUDA graph suits any context."""
        shape, count = self.shape, len(layout.decodes) // 3
        longest = min(len(layout.blocks) * BLOCK_TOKENS, shape.window or 1 << 62)
        splits = min(
            max(_LEAST_SPLITS, _PROGRAMS // (count * shape.kv_heads)),
            attention_kernel.MOST_SPLITS,
            -(-longest // attention_kernel.LEAST_SPLIT),
        )
        log_totals = query.new_empty(count, shape.heads, splits, dtype=torch.float32)
        parts = log_totals.new_empty(*log_totals.shape, shape.head_size)
        self._launch(layout, query, parts, log_totals)
        attention_kernel.merge_splits[count, shape.heads, -(-shape.head_size // _MERGED_COLUMNS)](
            parts, log_totals, out, layout.positions, layout.decodes, splits,
            shape.heads, shape.head_size, shape.window,
            attention_kernel.LEAST_SPLIT, attention_kernel.MOST_SPLITS, _MERGED_COLUMNS,
        )  # fmt: skip

    def _launch(
        self,
        layout: DeviceLayout,
        query: torch.Tensor,
        out: torch.Tensor,
        log_totals: torch.Tensor | None = None,
    ) -> None:
        tiles, tokens, splits = layout.tiles, layout.longest_tile, 1
        if log_totals is not None:
            tiles, tokens, splits = layout.decodes, 1, log_totals.shape[2]
        fixed = attention_kernel.constants(self.shape, query.itemsize, tokens == 1)
        parts = -(-tokens * fixed["GROUP"] // fixed["ROWS"])
        attention_kernel.paged_attention[len(tiles) // 3, self.shape.kv_heads, parts * splits](
            query, self.keys, self.values, self.sinks, out, log_totals,
            layout.positions, tiles, layout.blocks, float(self.shape.scale), splits,
            **fixed, WIDEN=must_widen(query.dtype),
        )  # fmt: skip

    def read(self, blocks: list[int], heads: slice) -> torch.Tensor:
        """Keys and values on the host, as [2, blocks, heads, tokens, head size]."""
        parts = [pages[blocks, heads] for pages in self._pages()]
        return torch.stack(parts).cpu().nan_to_num()  # Unwritten slots may hold NaN.

    def write(self, blocks: slice, heads: slice, contents: torch.Tensor) -> None:
        for pages, part in zip(self._pages(), contents, strict=True):
            pages[blocks, heads] = part.to(pages)

    def _pages(self) -> list[torch.Tensor]:
        return [
            t.unflatten(0, (-1, BLOCK_TOKENS)).transpose(1, 2) for t in (self.keys, self.values)
        ]

"""Causal attention over a paged KV cache, for any mix of prompt chunks and decode steps."""

import torch

from cluster.kernels.gpu import attention_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.messages import BLOCK_TOKENS, AttentionShape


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
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        layout: DeviceLayout,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        dtype = self.keys.dtype
        self.keys.index_copy_(0, layout.slots, key.to(dtype))
        self.values.index_copy_(0, layout.slots, value.to(dtype))
        query = query.to(dtype).contiguous()
        out = torch.empty_like(query)
        constants = attention_kernel.constants(self.shape, dtype.itemsize, layout.longest_tile == 1)
        parts = -(-layout.longest_tile * constants["GROUP"] // constants["ROWS"])
        with torch.cuda.device_of(query):  # Triton launches on the current device.
            attention_kernel.paged_attention[len(layout.tiles) // 3, self.shape.kv_heads, parts](
                query, self.keys, self.values, sinks, out,
                layout.positions, layout.tiles, layout.blocks, float(self.shape.scale),
                **constants, WIDEN=must_widen(dtype),
            )  # fmt: skip
        return out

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

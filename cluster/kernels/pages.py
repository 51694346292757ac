"""Caches with a row for each token, in plain torch: where a row goes, and in what precision."""

from typing import NamedTuple, Self

import torch

from cluster.cache_spec import CacheSpec
from cluster.messages import BLOCK_TOKENS, AttentionShape

# An int16 row is scaled to this length, not to this peak, so that its products fit in 32 bits.
SHORT_PEAK = 2**15 - 1
LEAST_SIZE = 1e-30  # Of a peak or a sum that is divided by.
_SLACK = 64  # A CPU's kernels read whole vectors, which may pass the last row's end.


class Tables(NamedTuple):
    """A batch's block tables in one pool, on the device."""

    blocks: torch.Tensor  # Concatenated.
    starts: torch.Tensor  # [tokens]: where each token's table begins in `blocks`.
    longest: int  # No context is longer than this.


class Selection(NamedTuple):
    """The rows of a cache that each token attends to."""

    slots: torch.Tensor  # [tokens, most]. A token's first `counts` are used.
    counts: torch.Tensor

    @classmethod
    def of(cls, slots: torch.Tensor, is_used: torch.Tensor) -> Self:
        order = (~is_used).to(torch.uint8).argsort(dim=1, stable=True)
        return cls(slots.gather(1, order), is_used.sum(1))


class Pages:
    """`rows` is [slots, heads, width]. In integers, each row of each head has one of `scales`."""

    def __init__(
        self, rows: torch.Tensor, scales: torch.Tensor | None, spec: CacheSpec, first: int = 0
    ) -> None:
        """Block 0 begins at slot `first`."""
        self.rows, self.scales, self.spec, self.first = rows, scales, spec, first

    @classmethod
    def empty(cls, spec: CacheSpec, blocks: int, dtype: torch.dtype, device: torch.device) -> Self:
        size = blocks * spec.rows_per_block, spec.heads
        scales = None if dtype.is_floating_point else torch.empty(size, device=device)
        memory = cls._memory(size[0] * size[1] * spec.width + _SLACK, dtype, device)
        return cls(memory[:-_SLACK].view(*size, spec.width), scales, spec)

    @staticmethod
    def _memory(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=device)

    def slots_at(self, tables: Tables, positions: torch.Tensor) -> torch.Tensor:
        """`positions` has a row for each token. A pooled row is where its last token would be."""
        blocks = tables.blocks[tables.starts[:, None] + positions // BLOCK_TOKENS]
        within = positions % BLOCK_TOKENS // self.spec.stride
        return self.first + blocks * self.spec.rows_per_block + within

    def store(self, slots: torch.Tensor, rows: torch.Tensor) -> None:
        if self.scales is not None:
            rows, scales = self._rounded(rows)
            self._put(self.scales[..., None], slots, scales)
        self._put(self.rows, slots, rows.to(self.rows.dtype))

    def gather(self, blocks: list[int]) -> torch.Tensor:
        """In floats, as [rows, heads, width], on their device."""
        rows = self._blocks_of(self.rows)[blocks]
        if self.scales is not None:
            rows = rows * self._blocks_of(self.scales[..., None])[blocks]
        return rows.transpose(1, 2).flatten(0, 1)

    def read(self, blocks: list[int], heads: slice) -> torch.Tensor:
        """On the host, as [1, blocks, heads, rows, width]. A scale's bytes follow its row."""
        parts = [pages[blocks, heads] for pages in self._by_block()]
        return torch.cat(parts, -1).cpu().nan_to_num()[None]  # Unwritten slots may hold NaN.

    def write(self, blocks: list[int], heads: slice, contents: torch.Tensor) -> None:
        """`contents` may be in another precision, since a CPU's and a GPU's differ."""
        parts = contents[0].tensor_split([self.spec.width], -1)
        if contents.dtype != self.rows.dtype:
            rows, scales = parts
            if not rows.is_floating_point():
                aligned = scales.clone(memory_format=torch.contiguous_format)
                rows = (rows * aligned.view(torch.float32)).nan_to_num()
            parts = (rows,)
            if self.scales is not None:
                rows, scales = self._rounded(rows)
                parts = rows, scales.view(self.rows.dtype)
        for pages, part in zip(self._by_block(), parts, strict=False):
            pages[blocks, heads] = part.to(pages)

    def _rounded(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Whole numbers, and their scales."""
        if self.rows.dtype == torch.int8:
            scales = rows.abs().amax(-1).float().clamp_min(LEAST_SIZE) / 127
        else:
            scales = (rows.float().square().sum(-1) + LEAST_SIZE).sqrt() / SHORT_PEAK
        return (rows / scales[..., None]).round(), scales[..., None]

    def _by_block(self) -> list[torch.Tensor]:
        tensors = [self.rows]
        if self.scales is not None:
            tensors.append(self.scales[..., None].view(self.rows.dtype))
        return list(map(self._blocks_of, tensors))

    def _blocks_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the rows or the scales as [blocks, heads, rows, width]."""
        count = self.spec.rows_per_block
        end = self.first + (len(tensor) - self.first) // count * count
        return tensor[self.first : end].unflatten(0, (-1, count)).transpose(1, 2)

    def _put(self, tensor: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
        tensor.index_copy_(0, slots, rows)


class RowCache:
    """One layer's keys and values. In latent attention the two are the same pages."""

    pages_type = Pages

    def __init__(
        self,
        shape: AttentionShape,
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.shape, self.sinks, spec = shape, sinks, CacheSpec.of(shape)
        count = 2 - bool(shape.latent)
        self.pages = [self.pages_type.empty(spec, blocks, dtype, device) for _ in range(count)]
        self.keys, self.values = self.pages[0].rows, self.pages[-1].rows

    def store(self, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """Tensors are [tokens, heads, head size]."""
        for pages, rows in zip(self.pages, (key, value), strict=False):
            pages.store(slots, rows)

    def attend_selected(self, query: torch.Tensor, selection: Selection) -> torch.Tensor:
        raise NotImplementedError

    def gather(self, blocks: list[int]) -> list[torch.Tensor]:
        """Keys and values in floats, as [tokens, heads, head size], on their device."""
        return [pages.gather(blocks) for pages in self.pages]

    def read(self, blocks: list[int], heads: slice) -> torch.Tensor:
        return torch.cat([pages.read(blocks, heads) for pages in self.pages])

    def write(self, blocks: list[int], heads: slice, contents: torch.Tensor) -> None:
        for pages, part in zip(self.pages, contents, strict=True):
            pages.write(blocks, heads, part[None])

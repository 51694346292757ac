"""A rank's caches and recurrent state, apart from its weights, and copies of them.

Giver and taker may differ in device, in pool size and in how their ranks divide the KV heads.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cluster.kv_messages import KVData, KVManifest, KVParts, KVQuery, Pool, overlap
from cluster.messages import BLOCK_TOKENS
from cluster.model.runner import LayerMemory, Runner

_PIECE_BYTES = 4 << 20
MTP_LAYER = -1  # Its key in `KVPools.memory`.

# For each query in turn, the answer of every rank or mirror that has its layer.
Fetch = Callable[[list[KVQuery]], Iterable[Sequence[KVData]]]


class _Part(NamedTuple):
    """One cache or state. Its contents are [keys and values or just 1, blocks, heads, ...]."""

    pool: Pool
    heads: range
    block_bytes: int  # At most.
    read: Callable[[list[int], slice], torch.Tensor]
    write: Callable[[list[int], slice, torch.Tensor], None] | None = None

    def runs(self, count: int) -> Iterator[slice]:
        step = max(1, _PIECE_BYTES // self.block_bytes)
        return (slice(first, first + step) for first in range(0, count, step))

    def data(self, blocks: Sequence[int], heads: range) -> KVData:
        if not (heads := overlap(self.heads, heads)):
            return KVData(heads, "uint8", (), np.empty((0, 0), np.uint8))
        contents = self.read(list(blocks), _within(self.heads, heads)).transpose(0, 1).contiguous()
        dtype, rows = str(contents.dtype).removeprefix("torch."), contents.flatten(1)
        return KVData(heads, dtype, tuple(contents.shape[1:]), rows.view(torch.uint8).numpy())

    def fill(self, blocks: Sequence[int], data: KVData) -> None:
        if self.write and (heads := overlap(self.heads, data.heads)):
            rows = torch.from_numpy(np.require(data.rows, requirements="W"))
            contents = rows.view(getattr(torch, data.dtype)).unflatten(1, data.shape)
            contents = contents[:, :, _within(data.heads, heads)].transpose(0, 1)
            self.write(list(blocks), _within(self.heads, heads), contents)


class KVPools:
    """It holds no weights, so it can outlast its stage. Full blocks can be read during a step."""

    def __init__(
        self, parts: dict[tuple[int, int], _Part], memory: dict[int, LayerMemory], form: Any = None
    ) -> None:
        """Another stage can take over the `memory` of a layer if its pools have the same `form`."""
        self._parts, self.memory, self.form = parts, memory, form

    @classmethod
    def of(cls, runners: Sequence[Runner], rank: int, ranks: int, form: Any) -> "KVPools":
        """A second runner is an MTP layer's, whose caches count as the last layer's."""
        main, parts = runners[0], dict[tuple[int, int], _Part]()
        memory = {layer: main.memory_of(layer) for held in main.ranges for layer in range(*held)}
        for layer, (_, states) in list(memory.items()):
            owners = [main.attention.get(layer)]
            if runners[1:] and main.is_last((layer, layer + 1)):
                owners += runners[1].attention.values()
                memory[MTP_LAYER] = runners[1].memory_of(0)
            own = [part for owner in filter(None, owners) for part in _caches(owner, rank, ranks)]
            own += (_state(pool) for state in states for pool in state.values())
            parts.update(((layer, index), part) for index, part in enumerate(own))
        return cls(parts, memory, form)

    def read(self, query: KVQuery) -> KVData:
        return self._parts[query.layer, query.part].data(query.blocks, query.heads)

    def read_blocks(self, pool: Pool, blocks: Sequence[int]) -> KVParts:
        return {k: p.data(blocks, p.heads) for k, p in self._parts.items() if p.pool == pool}

    def on_host(self, manifest: KVManifest) -> "KVPools":
        """A copy that can only be read, so that the device can be freed."""
        parts, rows = {}, [{block: row for row, block in enumerate(k.old)} for k in manifest]
        for key, part in self._parts.items():
            blocks = list(manifest[part.pool].old)
            pieces = [part.read(blocks[run], slice(None)) for run in part.runs(len(blocks))]
            copy = torch.cat(pieces, 1) if pieces else torch.empty(0)
            parts[key] = part._replace(read=partial(_read_copy, copy, rows[part.pool]), write=None)
        return KVPools(parts, {})

    def take(self, manifest: KVManifest, layers: set[int], fetch: Fetch) -> None:
        """Copy in these layers' blocks. No step may be running."""
        queries, targets = [], []
        for (layer, index), part in self._parts.items():
            old, new, serials = manifest[part.pool]
            for run in part.runs(len(old) * (layer in layers)):
                queries.append(KVQuery(layer, index, part.heads, old[run], serials[run]))
                targets.append((part, new[run]))
        for (part, blocks), answers in zip(targets, fetch(queries), strict=True):
            for data in answers:
                part.fill(blocks, data)


def _caches(owner: Any, rank: int, ranks: int) -> Iterator[_Part]:
    whole, own = owner.spec.shape.kv_heads, owner.shape.kv_heads
    first = rank * whole // ranks if own < whole else 0
    for spec, pages in zip(owner.specs, owner.caches, strict=True):
        pool, heads = Pool.WINDOW if spec.window else Pool.MAIN, range(first, first + spec.heads)
        block_bytes = BLOCK_TOKENS * spec.bytes_per_token("auto", 4, False)
        yield _Part(pool, heads, block_bytes, pages.read, pages.write)


def _state(slots: torch.Tensor) -> _Part:
    def read(ids: list[int], _: slice) -> torch.Tensor:
        return slots[ids].cpu()[None, :, None]

    def write(ids: list[int], _: slice, contents: torch.Tensor) -> None:
        slots[ids] = contents[0, :, 0].to(slots)

    return _Part(Pool.STATES, range(1), slots.itemsize * math.prod(slots.shape[1:]), read, write)


def _read_copy(
    copy: torch.Tensor, row_of: dict[int, int], blocks: list[int], heads: slice
) -> torch.Tensor:
    return copy[:, [row_of[block] for block in blocks], heads]


def _within(own: range, heads: range) -> slice:
    return slice(heads.start - own.start, heads.stop - own.start)

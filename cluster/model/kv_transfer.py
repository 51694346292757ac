"""A rank's caches and recurrent state, apart from its weights, and copies of them.

Giver and taker may differ in device, in pool size and in how their ranks divide the KV heads.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from cluster.kv_messages import KVData, KVForm, KVManifest, KVQuery, KVStore, Part, Pool, overlap
from cluster.messages import BLOCK_TOKENS
from cluster.model.attention_layer import AttentionLayer
from cluster.model.runner import LayerMemory, Runner

_PIECE_BYTES = 4 << 20
MTP_LAYER = -1  # Its key in `KVPools.memory`.

_Source = TypeVar("_Source")
Fetch = Callable[[_Source, list[KVQuery]], Iterable[list[KVData]]]  # Another store's `get` of each.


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

    def data(self, name: Part, blocks: Sequence[int], heads: range) -> KVData:
        if not (heads := overlap(self.heads, heads)):
            return KVData(KVForm(name, heads))
        contents = self.read(list(blocks), _within(self.heads, heads)).transpose(0, 1).contiguous()
        form = KVForm(name, heads, str(contents.dtype).removeprefix("torch."), contents.shape[1:])
        return KVData(form, contents.flatten(1).view(torch.uint8).numpy())


class KVPools(KVStore):
    """It holds no weights, so it can outlast its stage. Full blocks can be read during a step."""

    def __init__(
        self, parts: dict[Part, _Part], memory: dict[int, LayerMemory], form: Hashable = None
    ) -> None:
        """Another stage can take over the `memory` of a layer if its pools have the same `form`."""
        self._parts, self.memory, self.form = parts, memory, form

    @classmethod
    def of(cls, runners: Sequence[Runner], rank: int, ranks: int, form: Hashable) -> "KVPools":
        """A second runner is an MTP layer's, whose caches count as the last layer's."""
        main, parts = runners[0], dict[Part, _Part]()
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

    def get(self, query: KVQuery) -> list[KVData]:
        names = [query.part] if query.part else self._parts
        parts = {name: part for name in names if (part := self._parts[name]).pool == query.pool}
        return [p.data(name, query.blocks, query.heads or p.heads) for name, p in parts.items()]

    def put(self, query: KVQuery, parts: Sequence[KVData]) -> None:
        """No step may be running."""
        for form, rows in parts:
            own = self._parts[form.part]
            if own.write and (heads := overlap(own.heads, form.heads)):
                data = torch.from_numpy(np.require(rows, requirements="W"))
                contents = data.view(getattr(torch, form.dtype)).unflatten(1, form.shape)
                contents = contents[:, :, _within(form.heads, heads)].transpose(0, 1)
                own.write(list(query.blocks), _within(own.heads, heads), contents)

    def on_host(self, manifest: KVManifest) -> "KVPools":
        """A copy that can only be read, so that the device can be freed."""
        parts, rows = {}, [{block: row for row, block in enumerate(k.old)} for k in manifest]
        for key, part in self._parts.items():
            blocks = list(manifest[part.pool].old)
            pieces = [part.read(blocks[run], slice(None)) for run in part.runs(len(blocks))]
            copy = torch.cat(pieces, 1) if pieces else torch.empty(0)
            parts[key] = part._replace(read=partial(_read_copy, copy, rows[part.pool]), write=None)
        return KVPools(parts, {})

    def take(
        self, manifest: KVManifest, sources: Mapping[int, list[_Source]], fetch: Fetch[_Source]
    ) -> None:
        """Put in the blocks of each layer in `sources`, which has a store for each old rank."""
        names = [name for name in self._parts if name[0] in sources]
        # One old stage at a time, since a connection that is left unread times out.
        for ranks, run_of_names in groupby(names, lambda name: sources[name[0]]):
            queries, targets = [], []
            for name in run_of_names:
                old, new, hashes = manifest[(part := self._parts[name]).pool]
                for run in part.runs(len(old)):
                    queries.append(KVQuery(part.pool, hashes[run], old[run], name, part.heads))
                    targets.append(queries[-1]._replace(blocks=new[run]))
            answers = [fetch(rank, queries) for rank in ranks if queries]
            for target, *found in zip(targets, *answers, strict=True):
                self.put(target, list(chain(*found)))


def _caches(owner: AttentionLayer, rank: int, ranks: int) -> Iterator[_Part]:
    whole, own = owner.spec.shape.kv_heads, owner.shape.kv_heads
    first = rank * whole // ranks if own < whole else 0
    for spec, pages in zip(owner.specs, owner.caches, strict=True):
        pool, heads = Pool.WINDOW if spec.window else Pool.MAIN, range(first, first + spec.heads)
        block_bytes = BLOCK_TOKENS * spec.bytes_per_token("auto", 4)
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

"""Copy caches and recurrent state from the stages of one split to those of the next.

The two may differ in device, in pool size and in how their ranks divide the KV heads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cluster.cache_spec import CacheSpec
from cluster.messages import BLOCK_TOKENS
from cluster.model.runner import Runner

_PIECE_BYTES = 16 << 20


class KVQuery(NamedTuple):
    """Some of one layer's memory: `heads` of `blocks` of one of its caches, or state `slots`."""

    layer: int
    heads: range
    blocks: Sequence[int]
    slots: Sequence[int]
    cache: int = 0


class KVData(NamedTuple):
    """What one rank has of a `KVQuery`. Heads are numbered as in the whole model."""

    heads: range
    tensors: list[torch.Tensor]


Fetch = Callable[[KVQuery], Iterable[KVData]]  # Queries every rank that held the layer.


class _Cache(NamedTuple):
    spec: CacheSpec
    pages: Any
    heads: range

    def runs(self, blocks: Sequence[int]) -> Iterator[slice]:
        return _runs(len(blocks), BLOCK_TOKENS * self.spec.bytes_per_token("auto", 4, False))


class KVTransfer:
    """One rank's side of a transfer. No step may be running."""

    def __init__(self, runner: Runner, rank: int, ranks: int, mtp: Runner | None = None) -> None:
        """The caches of an `mtp` layer count as the last layer's."""
        self._runner, self._rank, self._ranks, self._mtp = runner, rank, ranks, mtp

    def read_kv(self, query: KVQuery) -> KVData:
        if query.slots:
            return KVData(range(0), [p[list(query.slots)].cpu() for p in self._pools(query.layer)])
        _, pages, own = self._caches(query.layer)[query.cache]
        heads = _overlap(own, query.heads)
        return KVData(heads, [pages.read(list(query.blocks), _within(own, heads))] if heads else [])

    def offload(
        self, blocks: Sequence[int], slots: Sequence[int], window_blocks: Sequence[int] = ()
    ) -> Callable[[KVQuery], KVData]:
        """A `read_kv` that reads a copy on the host, so that the device can be freed first."""
        kv, states = {}, {}
        rows = [{n: i for i, n in enumerate(ids)} for ids in (blocks, window_blocks, slots)]
        for layer in self._layers():
            for index, cache in enumerate(self._caches(layer)):
                ids = list(window_blocks if cache.spec.window else blocks)
                parts = [cache.pages.read(ids[run], slice(None)) for run in cache.runs(ids)]
                copy = torch.cat(parts, 1) if parts else torch.empty(0)
                kv[layer, index] = cache.heads, copy, rows[bool(cache.spec.window)]
            states[layer] = [pool[list(slots)].cpu() for pool in self._pools(layer)]

        def read_kv(query: KVQuery) -> KVData:
            if query.slots:
                wanted = [rows[2][slot] for slot in query.slots]
                return KVData(range(0), [state[wanted] for state in states[query.layer]])
            own, copy, row_of = kv[query.layer, query.cache]
            heads, wanted = _overlap(own, query.heads), [row_of[block] for block in query.blocks]
            return KVData(heads, [copy[:, wanted, _within(own, heads)]] if heads else [])

        return read_kv

    def take(
        self,
        blocks: Sequence[int],
        slots: Sequence[int],
        window_blocks: Sequence[int],
        fetch: Fetch,
    ) -> None:
        """Copy in each old pool's blocks as blocks 0, 1, 2, ... Slots keep their numbers."""
        for layer in self._layers():
            for index, cache in enumerate(self._caches(layer)):
                ids = window_blocks if cache.spec.window else blocks
                for run in cache.runs(ids):
                    for heads, tensors in fetch(KVQuery(layer, cache.heads, ids[run], [], index)):
                        if heads:
                            cache.pages.write(run, _within(cache.heads, heads), *tensors)
            if pools := self._pools(layer):
                for run in _runs(len(slots), sum(pool[0].nbytes for pool in pools)):
                    [contents] = fetch(KVQuery(layer, range(0), [], slots[run]))
                    for pool, rows in zip(pools, contents.tensors, strict=True):
                        pool[list(slots[run])] = rows.to(pool)

    def _layers(self) -> list[int]:
        return [index for layers in self._runner.ranges for index in range(*layers)]

    def _pools(self, layer: int) -> list[torch.Tensor]:
        mixers = self._runner.traced_model.trace.layers[layer].mixers
        return [pool for mixer in mixers for pool in mixer.pools]

    def _caches(self, layer: int) -> list[_Cache]:
        owners, caches = [self._runner.attention.get(layer)], list[_Cache]()
        if self._mtp and self._runner.is_last((layer, layer + 1)):
            owners += self._mtp.attention.values()
        for owner in filter(None, owners):
            whole, own = owner.spec.shape.kv_heads, owner.shape.kv_heads
            first = self._rank * whole // self._ranks if own < whole else 0
            pairs = zip(owner.specs, owner.caches, strict=True)
            caches += (
                _Cache(spec, pages, range(first, first + spec.heads)) for spec, pages in pairs
            )
        return caches


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(own: range, heads: range) -> slice:
    return slice(heads.start - own.start, heads.stop - own.start)


def _runs(count: int, item_bytes: int) -> Iterator[slice]:
    step = max(1, _PIECE_BYTES // item_bytes)
    return (slice(first, min(count, first + step)) for first in range(0, count, step))

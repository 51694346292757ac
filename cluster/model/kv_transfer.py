"""Copy KV and recurrent state from the stages of one split to those of the next.

The two may differ in device, in pool size and in how their ranks divide the KV heads.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from cluster.messages import BLOCK_TOKENS
from cluster.model.runner import Runner

_PIECE_BYTES = 16 << 20


class KVQuery(NamedTuple):
    """Some of one layer's memory: `heads` of KV `blocks`, or the state in `slots`."""

    layer: int
    heads: range
    blocks: list[int]
    slots: list[int]


class KVData(NamedTuple):
    """What one rank has of a `KVQuery`. Heads are numbered as in the whole model."""

    heads: range
    tensors: list[torch.Tensor]


Fetch = Callable[[KVQuery], Iterable[KVData]]  # Queries every rank that held the layer.


class KVTransfer:
    """One rank's side of a transfer. No step may be running."""

    def __init__(self, runner: Runner, rank: int, ranks: int) -> None:
        self._runner, self._rank, self._ranks = runner, rank, ranks

    def read_kv(self, query: KVQuery) -> KVData:
        if query.slots:
            return KVData(range(0), [pool[query.slots].cpu() for pool in self._pools(query.layer)])
        own = self._heads(query.layer)
        if not (heads := _overlap(own, query.heads)):
            return KVData(heads, [])
        cache = self._runner.caches[query.layer]
        return KVData(heads, [cache.read(query.blocks, _within(own, heads))])

    def offload(self, blocks: list[int], slots: list[int]) -> Callable[[KVQuery], KVData]:
        """A `read_kv` that reads a copy on the host, so that the device can be freed first."""
        kv, states = {}, {}
        for layer, shape in self._runner.shapes.items():
            runs = _runs(len(blocks), BLOCK_TOKENS * shape.kv_bytes_per_token)
            parts = [self._runner.caches[layer].read(blocks[run], slice(None)) for run in runs]
            kv[layer] = self._heads(layer), torch.cat(parts, 1) if parts else torch.empty(0)
        for layer in self._layers():
            states[layer] = [pool[slots].cpu() for pool in self._pools(layer)]
        block_rows, slot_rows = ({n: i for i, n in enumerate(ids)} for ids in (blocks, slots))

        def read_kv(query: KVQuery) -> KVData:
            if query.slots:
                rows = [slot_rows[slot] for slot in query.slots]
                return KVData(range(0), [state[rows] for state in states[query.layer]])
            (own, pages), rows = kv[query.layer], [block_rows[block] for block in query.blocks]
            heads = _overlap(own, query.heads)
            return KVData(heads, [pages[:, rows, _within(own, heads)]] if heads else [])

        return read_kv

    def take(self, blocks: list[int], slots: list[int], fetch: Fetch) -> None:
        """Copy in the old pool's `blocks` as blocks 0, 1, 2, ... Slots keep their numbers."""
        for layer, shape in self._runner.shapes.items():
            own, cache = self._heads(layer), self._runner.caches[layer]
            for run in _runs(len(blocks), BLOCK_TOKENS * shape.kv_bytes_per_token):
                for heads, tensors in fetch(KVQuery(layer, own, blocks[run], [])):
                    if heads:
                        cache.write(run, _within(own, heads), *tensors)
        for layer in self._layers():
            if pools := self._pools(layer):
                for run in _runs(len(slots), sum(pool[0].nbytes for pool in pools)):
                    [contents] = fetch(KVQuery(layer, range(0), [], slots[run]))
                    for pool, rows in zip(pools, contents.tensors, strict=True):
                        pool[slots[run]] = rows.to(pool)

    def _layers(self) -> list[int]:
        return [index for layers in self._runner.ranges for index in range(*layers)]

    def _pools(self, layer: int) -> list[torch.Tensor]:
        mixers = self._runner.traced_model.trace.layers[layer].mixers
        return [pool for mixer in mixers for pool in mixer.pools]

    def _heads(self, layer: int) -> range:
        whole, own = self._runner.traced_model.shapes[layer], self._runner.shapes[layer]
        assert whole
        first = self._rank * whole.kv_heads // self._ranks if own.kv_heads < whole.kv_heads else 0
        return range(first, first + own.kv_heads)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(own: range, heads: range) -> slice:
    return slice(heads.start - own.start, heads.stop - own.start)


def _runs(count: int, item_bytes: int) -> Iterator[slice]:
    step = max(1, _PIECE_BYTES // item_bytes)
    return (slice(first, min(count, first + step)) for first in range(0, count, step))

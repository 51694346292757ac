"""Which blocks of the prefix cache each rank's mirror has, and what it should copy next.

A mirror stores a block under its entry's serial. Nothing writes to a cached block, and an evicted
one's serial is never asked for again. So whatever a mirror returns is right, however old it is.
"""

import itertools
from collections.abc import Iterable, Sequence

from cluster.engine.prefix_cache import PrefixCache
from cluster.kv_messages import MirrorOrder, Pool


class Shard:
    """The copy of one rank's KV. It has every cached block that is not `pending`."""

    def __init__(self, number: int, pending: list[dict[int, bytes]]) -> None:
        self.number, self.pending = number, pending  # By pool, the hash of each serial.
        self.ordered: set[int] = set()  # Even an order that failed may have been carried out.
        self.dropped: list[int] = []


class MirrorIndex:
    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self._caches: Sequence[PrefixCache] = ()
        self._numbers = itertools.count(1)  # For serials, shards and orders alike.

    def follow(self, caches: Sequence[PrefixCache]) -> None:
        """These take the place of the last chain's, and have some of their entries."""
        for old, new in zip(self._caches, caches, strict=False):
            for block_hash in old.entries.keys() - new.entries.keys():
                self._evicted(old.entries[block_hash].serial)
        self._caches = caches
        for cache in caches:
            cache.on_evict = self._evicted

    def new_serial(self, pool: Pool, block_hash: bytes) -> int:
        serial = next(self._numbers)
        for shard in self.shards:
            shard.pending[pool][serial] = block_hash
        return serial

    def new_shard(self) -> Shard:
        """The blocks of running requests will be copied first."""

        def pending(cache: PrefixCache) -> dict[int, bytes]:
            hashes = sorted(cache.entries, key=lambda one: not cache.is_held(one))
            return {cache.entries[block_hash].serial: block_hash for block_hash in hashes}

        self.shards.append(Shard(next(self._numbers), list(map(pending, self._caches))))
        return self.shards[-1]

    def lacks(self, pool: Pool, block_hash: bytes, shards: Iterable[Shard] | None = None) -> bool:
        """Whether it is cached, and one of these shards, or of all, has yet to copy it."""
        entry = self._caches[pool].entries.get(block_hash)
        shards = self.shards if shards is None else shards
        return bool(entry and any(entry.serial in shard.pending[pool] for shard in shards))

    def next_order(self, shard: Shard, most: Sequence[int]) -> MirrorOrder | None:
        """`most` is in blocks, by pool."""
        pool, serials = self._most_urgent(shard)
        serials = list(itertools.islice(serials, most[pool]))
        if not (serials or shard.dropped):
            return None
        shard.ordered.update(serials)
        entries = self._caches[pool].entries
        blocks = [entries[shard.pending[pool][serial]].block for serial in serials]
        return MirrorOrder(
            shard.number, next(self._numbers), pool, blocks, serials, list(shard.dropped)
        )

    def complete(self, shard: Shard, order: MirrorOrder) -> None:
        del shard.dropped[: len(order.dropped)]
        for serial in order.serials:
            shard.pending[order.pool].pop(serial, None)

    def _most_urgent(self, shard: Shard) -> tuple[Pool, Iterable[int]]:
        """Restore points, then whole contexts in order, then the newest windows and snapshots."""
        for pool in Pool.STATES, Pool.WINDOW:
            pins = self._caches[pool].pins
            if pinned := [serial for serial, one in shard.pending[pool].items() if one in pins]:
                return pool, pinned
        for pool in (Pool.STATES, Pool.WINDOW) * (not shard.pending[Pool.MAIN]):
            if shard.pending[pool]:
                return pool, reversed(shard.pending[pool])
        return Pool.MAIN, shard.pending[Pool.MAIN]

    def _evicted(self, serial: int) -> None:
        for shard in self.shards:
            for pending in shard.pending:
                pending.pop(serial, None)
            if serial in shard.ordered:
                shard.ordered.remove(serial)
                shard.dropped.append(serial)

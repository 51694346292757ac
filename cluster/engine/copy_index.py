"""Which blocks of the prefix cache each copy of a rank's KV has, and what it should get next.

Nothing writes to a cached block, but one can be evicted and overwritten while it is being copied.
Only the engine knows, so each order is followed by a receipt that names such blocks.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

from cluster.engine.prefix_cache import PrefixCache
from cluster.kv_messages import CopyOrder, Key, KVQuery, Pool, Receipt


class Shard:
    """One store's copy of one rank's KV. It has every cached block that is not `pending`."""

    def __init__(self, number: int, pending: list[dict[bytes, int]]) -> None:
        self.receipt = Receipt(number)
        self.pending = pending  # By pool: each hash's last order since it was cached, or 0.
        self.dropped: list[Key] = []


class CopyIndex:
    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self._caches: Sequence[PrefixCache] = ()
        self._numbers = itertools.count(1)  # For shards and orders alike.

    def follow(self, caches: Sequence[PrefixCache]) -> None:
        """These take the place of the last chain's, and have some of their entries."""
        for old, new in zip(self._caches, caches, strict=False):
            for block_hash in old.entries.keys() - new.entries.keys():
                old.on_evict(block_hash)
        self._caches = caches
        for pool, cache in zip(Pool, caches, strict=True):
            cache.on_evict = partial(self._evicted, pool)

    def added(self, pool: Pool, block_hash: bytes) -> None:
        for shard in self.shards:
            shard.pending[pool][block_hash] = 0

    def new_shard(self) -> Shard:
        """The blocks of running requests will be copied first."""
        hashes = (sorted(cache.entries, key=cache.is_held, reverse=True) for cache in self._caches)
        self.shards.append(Shard(next(self._numbers), [dict.fromkeys(own, 0) for own in hashes]))
        return self.shards[-1]

    def has(self, shards: Iterable[Shard], pool: Pool, block_hash: bytes) -> bool:
        """Whether it is cached, and all of these have copied it."""
        is_cached = self._caches[pool].has(block_hash)
        return is_cached and not any(block_hash in shard.pending[pool] for shard in shards)

    def next_order(self, shard: Shard, most: Sequence[int]) -> CopyOrder:
        """`most` is in blocks, by pool. The shard's last order must have ended or been given up."""
        pool, hashes = self._most_urgent(shard)
        number, hashes = next(self._numbers), list(itertools.islice(hashes, most[pool]))
        shard.pending[pool].update(dict.fromkeys(hashes, number))
        query = KVQuery(pool, hashes, [self._caches[pool].entries[one] for one in hashes])
        return CopyOrder(number, shard.receipt, list(shard.dropped), query)

    def complete(self, shard: Shard, order: CopyOrder) -> None:
        del shard.dropped[: len(order.dropped)]
        pending, torn = shard.pending[order.query.pool], []
        for row, block_hash in enumerate(order.query.hashes):
            if pending.get(block_hash) == order.number:
                del pending[block_hash]
            else:  # It was evicted, even if it has been cached again since.
                torn.append(row)
        shard.receipt = Receipt(shard.receipt.shard, order.number, torn)

    def _most_urgent(self, shard: Shard) -> tuple[Pool, Iterable[bytes]]:
        """Restore points, then whole contexts in order, then the newest windows and snapshots."""
        for pool in Pool.STATES, Pool.WINDOW:
            if pinned := [one for one in shard.pending[pool] if one in self._caches[pool].pins]:
                return pool, pinned
        for pool in (Pool.STATES, Pool.WINDOW) * (not shard.pending[Pool.MAIN]):
            if shard.pending[pool]:
                return pool, reversed(shard.pending[pool])
        return Pool.MAIN, shard.pending[Pool.MAIN]

    def _evicted(self, pool: Pool, block_hash: bytes) -> None:
        for shard in self.shards:
            if shard.pending[pool].pop(block_hash, None) is None:
                shard.dropped.append((pool, block_hash))

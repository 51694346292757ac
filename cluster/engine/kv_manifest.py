"""Choose the KV that the next chain takes over, and give it ids in that chain's pools."""

from collections.abc import Callable, Sequence

from cluster.engine.kv_cache import Allocation, KVCacheManager
from cluster.engine.prefix_cache import Entry
from cluster.kv_messages import KeptBlocks, KVManifest, Pool

IsAvailable = Callable[[Pool, int], bool]  # Whether a block of the old pool can still be read.


def choose(
    kv: KVCacheManager,
    blocks: int,
    running: Sequence[Allocation],
    waiting: Sequence[Sequence[bytes]],
    most_blocks: int,
    most_idle: int,
    is_available: IsAvailable,
) -> KVManifest:
    """For a main pool of `blocks`, of which `most_blocks` may be filled.

    First come the `running` allocations, then the prefixes from which `waiting` requests resume,
    and then up to `most_idle` blocks of the prefix cache, the most recently used first.
    """
    room, chosen = kv.spec.sizes(min(blocks, most_blocks)), [dict[int, None]() for _ in Pool]

    def take(wanted: Sequence[Sequence[int]]) -> bool:
        """All of them, by pool, or none."""
        new = [[block for block in wanted[pool] if block not in chosen[pool]] for pool in Pool]
        if any(len(chosen[pool]) + len(new[pool]) > room[pool] for pool in Pool):
            return False
        for pool in Pool:
            chosen[pool].update(dict.fromkeys(new[pool]))
        return True

    def has(pool: Pool, block_hash: bytes) -> bool:
        entry = kv.pools[pool].prefixes.entries.get(block_hash)
        return bool(entry and is_available(pool, entry.block))

    for allocation in running:
        is_whole = all(is_available(pool, b) for pool in Pool for b in allocation.held[pool])
        if not (is_whole and take(allocation.held)):
            break
    for hashes in waiting:
        count, wanted = kv.resumable(hashes, has), [list[int]() for _ in Pool]
        main = [(Pool.MAIN, block_hash) for block_hash in hashes[:count]]
        for pool, block_hash in main + kv.restore_point(hashes, count):
            wanted[pool].append(kv.pools[pool].prefixes.entries[block_hash].block)
        take(wanted)
    for pool, own in zip(Pool, kv.pools, strict=True):
        idle = (*own.prefixes.pinned_idle, *reversed(own.prefixes.idle))
        rest = [block for block in idle if block not in chosen[pool] and is_available(pool, block)]
        chosen[pool].update(dict.fromkeys(rest[: min(most_idle, room[pool] - len(chosen[pool]))]))
    sizes = kv.spec.sizes(blocks)
    return tuple(_numbered(kv, pool, chosen[pool], sizes[pool]) for pool in Pool)


def _numbered(kv: KVCacheManager, pool: Pool, old: dict[int, None], size: int) -> KeptBlocks:
    prefixes, free = kv.pools[pool].prefixes, (block for block in range(size) if block not in old)
    return KeptBlocks(
        list(old),
        [block if block < size else next(free) for block in old],
        [prefixes.entries[prefixes.hash_of(b)].serial if b in prefixes else 0 for b in old],
    )


def kept_entries(kv: KVCacheManager, manifest: KVManifest) -> list[dict[bytes, Entry]]:
    """Of the prefix cache, by pool, with their new ids. The least wanted come first."""
    return [
        {
            pool.prefixes.hash_of(old): Entry(new, serial)
            for old, new, serial in reversed(list(zip(*kept, strict=True)))
            if old in pool.prefixes
        }
        for pool, kept in zip(kv.pools, manifest, strict=True)
    ]


def renumber(allocations: Sequence[Allocation], manifest: KVManifest) -> list[bool]:
    """Give the new ids to each allocation that was copied whole, and say which those are."""
    main, window, states = ids = [dict(zip(k.old, k.new, strict=True)) for k in manifest]
    copied = [
        bool(a.blocks) and all(ids[pool].keys() >= set(a.held[pool]) for pool in Pool)
        for a in allocations
    ]
    for allocation in (a for a, is_whole in zip(allocations, copied, strict=True) if is_whole):
        allocation.blocks = [main[block] for block in allocation.blocks]
        allocation.window_blocks = [0] * allocation.passed + [window[b] for b in allocation.window]
        allocation.states = {at: states[slot] for at, slot in allocation.states.items()}
        allocation.offered, allocation.restore_points, allocation.duplicates = 0, [], []
    return copied

"""Choose the KV that the next chain takes over, and give it ids in that chain's pools."""

from collections.abc import Sequence

from cluster.engine.kv_cache import Allocation, Has, KVCacheManager
from cluster.engine.request import Request, rank
from cluster.kv_messages import KeptBlocks, KVManifest, Pool


def choose(
    kv: KVCacheManager,
    running: Sequence[Request],
    waiting: Sequence[Request],
    has: Has,
    blocks: int,
    most_blocks: int,
    most_idle: int,
) -> KVManifest:
    """What a pool of `blocks` should take over, up to `most_blocks`. No batch may be in flight.

    First come the `running` requests' blocks, then the prefixes from which `waiting` ones resume,
    and then up to `most_idle` blocks of the prefix cache, the most recently used first. `has` says
    what the stores can still give, and is asked about a block that is not cached by an empty hash.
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

    def is_available(pool: Pool, block: int) -> bool:
        return has(pool, kv.pools[pool].prefixes.hash_of(block))

    for allocation in (request.allocation for request in sorted(running, key=rank)):
        is_whole = all(is_available(pool, b) for pool in Pool for b in allocation.held[pool])
        if not (is_whole and take(allocation.held)):
            break
    for hashes in (request.reusable() for request in waiting if request.attempt):
        count = kv.resumable(hashes, lambda *key: kv.has(*key) and has(*key))
        wanted = [list[int]() for _ in Pool]
        main = [(Pool.MAIN, block_hash) for block_hash in hashes[:count]]
        for pool, block_hash in main + kv.restore_point(hashes, count):
            wanted[pool].append(kv.pools[pool].prefixes.entries[block_hash])
        take(wanted)
    for pool, own in zip(Pool, kv.pools, strict=True):
        idle = (*own.prefixes.pinned_idle, *reversed(own.prefixes.idle))
        rest = [block for block in idle if block not in chosen[pool] and is_available(pool, block)]
        count = min(most_idle, kv.cached, room[pool] - len(chosen[pool]))
        chosen[pool].update(dict.fromkeys(rest[:count]))
    sizes = kv.spec.sizes(blocks)
    return tuple(_numbered(kv, pool, chosen[pool], sizes[pool]) for pool in Pool)


def _numbered(kv: KVCacheManager, pool: Pool, old: dict[int, None], size: int) -> KeptBlocks:
    prefixes, free = kv.pools[pool].prefixes, (block for block in range(size) if block not in old)
    new = [block if block < size else next(free) for block in old]
    return KeptBlocks(list(old), new, list(map(prefixes.hash_of, old)))


def kept_entries(kv: KVCacheManager, manifest: KVManifest) -> list[dict[bytes, int]]:
    """Of the prefix cache, by pool, with their new ids. The least wanted come first."""
    return [
        {one: at for one, at in zip(hashes[::-1], new[::-1], strict=True) if kv.has(pool, one)}
        for pool, (_, new, hashes) in zip(Pool, manifest, strict=True)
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

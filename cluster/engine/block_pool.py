"""An allocator of blocks or state slots, whose ids mean the same on every stage."""

from collections import Counter
from collections.abc import Iterable, Mapping

from cluster.engine.prefix_cache import PrefixCache


class BlockPool:
    """It counts each block's holders. Nothing may write to a block that `is_shared`."""

    def __init__(
        self, total: int, held: Iterable[int], cached: int, entries: Mapping[bytes, int]
    ) -> None:
        """`held` has a block once for each holder. Up to `cached` free ones stay cached.

        `entries` are cached already, the first to be evicted first.
        """
        self._holders = Counter(held)
        self.total, self.prefixes = total, PrefixCache(cached)
        for block_hash, block in entries.items():
            self.prefixes.add(block_hash, block)
            if block not in self._holders:
                self.prefixes.make_idle(block, True)
        # A stack: reusing the same few blocks leaves the rest of the pool's memory untouched.
        used = self._holders.keys() | self.prefixes.idle.keys()
        self._unused = [block for block in reversed(range(total)) if block not in used]
        self.touched = self.filled  # The most ever in use. On a CPU, only these take memory.

    @property
    def free(self) -> int:
        return len(self._unused) + len(self.prefixes.idle) + len(self.prefixes.pinned_idle)

    @property
    def filled(self) -> int:
        """Blocks that are held or cached."""
        return self.total - len(self._unused)

    def is_shared(self, block: int) -> bool:
        return block in self.prefixes or self._holders[block] > 1

    def take(self) -> int:
        """There must be one `free`."""
        block = self._unused.pop() if self._unused else self.prefixes.evict()
        self._holders[block] = 1
        self.touched = max(self.touched, self.filled)
        return block

    def share(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Hold these cached blocks."""
        blocks = list(map(self.prefixes.claim, block_hashes))
        self._holders.update(blocks)
        return blocks

    def drop(self, block: int, is_promising: bool = True) -> None:
        """A cached block that is not promising is the first to be evicted."""
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block not in self.prefixes:
            self._unused.append(block)
            return
        self.prefixes.make_idle(block, is_promising)
        self.trim()

    def trim(self) -> None:
        idle = self.prefixes.idle
        while len(idle) > self.prefixes.most_idle or next(iter(idle), -1) in self.prefixes.spent:
            self._unused.append(self.prefixes.evict())

"""An allocator of blocks or state slots, whose ids mean the same on every stage."""

from collections import Counter
from collections.abc import Iterable

from cluster.engine.prefix_cache import PrefixCache


class BlockPool:
    """It counts each block's holders. Nothing may write to a block that `is_shared`."""

    def __init__(self, total: int, held: Iterable[int] = (), cached: int = 0) -> None:
        """`held` has a block once for each holder. Up to `cached` free ones stay cached."""
        self._holders = Counter(held)
        self.total, self.prefixes = total, PrefixCache(cached)
        self.touched = len(self._holders)  # The most ever in use. On a CPU, only these take memory.
        # A stack: reusing the same few blocks leaves the rest of the pool's memory untouched.
        self._unused = [block for block in reversed(range(total)) if block not in self._holders]

    @property
    def free(self) -> int:
        return len(self._unused) + len(self.prefixes.idle)

    def is_shared(self, block: int) -> bool:
        return block in self.prefixes or self._holders[block] > 1

    def take(self) -> int:
        """There must be one `free`."""
        block = self._unused.pop() if self._unused else self.prefixes.evict()
        self._holders[block] = 1
        self.touched = max(self.touched, self.total - len(self._unused))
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
        self.prefixes.idle[block] = None
        self.prefixes.idle.move_to_end(block, last=is_promising)
        if len(self.prefixes.idle) > self.prefixes.most_idle:
            self._unused.append(self.prefixes.evict())

"""One allocator, whose block ids mean the same on every stage."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cluster.engine.prefix_cache import PrefixCache


@dataclass(eq=False)
class Allocation:
    """A request's blocks and state slot. They are freed once no batch in flight uses them."""

    blocks: list[int] = field(default_factory=list)
    slot: int | None = None
    offered: int = 0  # How many leading blocks have been added to the prefix cache.
    batches: int = 0
    released: bool = False


class BlockPool:
    """Only full blocks are shared, and nothing writes to a full block."""

    def __init__(
        self, total: int, slots: int = 0, allocations: Sequence[Allocation] = (), cached: int = 0
    ) -> None:
        """`allocations` are taken over. Up to `cached` unused blocks keep their KV."""
        self._holders = Counter(block for allocation in allocations for block in allocation.blocks)
        taken_slots = {allocation.slot for allocation in allocations}
        self.total, self.prefixes = total, PrefixCache(cached)
        self.touched = len(self._holders)  # The most ever in use. On a CPU, only these take memory.
        self.returning = 0  # Blocks that are released, but that a batch in flight still uses.
        # A stack: reusing the same few blocks leaves the rest of the pool's memory untouched.
        self._unused = [block for block in reversed(range(total)) if block not in self._holders]
        self.free_slots = [slot for slot in reversed(range(slots)) if slot not in taken_slots]

    @property
    def free(self) -> int:
        return len(self._unused) + len(self.prefixes.idle)

    def grow(self, allocation: Allocation, blocks: int) -> bool:
        """Grow the allocation to `blocks`. If too few are free, return False and change nothing."""
        missing = blocks - len(allocation.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            allocation.blocks.append(self._unused.pop() if self._unused else self.prefixes.evict())
            self._holders[allocation.blocks[-1]] = 1
            self.touched = max(self.touched, self.total - len(self._unused))
        return True

    def share(self, allocation: Allocation, block_hashes: Sequence[bytes]) -> None:
        """Start an empty allocation with the longest prefix that is cached."""
        allocation.blocks = self.prefixes.claim(block_hashes)
        allocation.offered = len(allocation.blocks)
        self._holders.update(allocation.blocks)

    def offer(self, allocation: Allocation, block_hashes: Sequence[bytes]) -> None:
        """Add the allocation's leading blocks to the prefix cache. Every stage has written them."""
        for index in range(allocation.offered, len(block_hashes)):
            self.prefixes.add(block_hashes[index], allocation.blocks[index])
        allocation.offered = len(block_hashes)

    def batch_sent(self, allocation: Allocation) -> None:
        allocation.batches += 1

    def batch_returned(self, allocation: Allocation) -> None:
        allocation.batches -= 1
        self._reclaim(allocation)

    def release(self, allocation: Allocation) -> None:
        allocation.released = True
        self.returning += len(allocation.blocks)
        self._reclaim(allocation)

    def _reclaim(self, allocation: Allocation) -> None:
        if not allocation.released or allocation.batches:
            return
        self.returning -= len(allocation.blocks)
        for block in reversed(allocation.blocks):  # A prefix is evicted from its end.
            self._holders[block] -= 1
            if not self._holders[block]:
                self._put_back(block)
        if allocation.slot is not None:
            self.free_slots.append(allocation.slot)
        allocation.blocks, allocation.slot = [], None

    def _put_back(self, block: int) -> None:
        if block not in self.prefixes:
            self._unused.append(block)
            return
        self.prefixes.idle[block] = None
        if len(self.prefixes.idle) > self.prefixes.most_idle:
            self._unused.append(self.prefixes.evict())

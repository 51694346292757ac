"""One allocator, whose block ids mean the same on every stage."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cluster.engine.prefix_cache import PrefixCache


@dataclass(eq=False)
class Lease:
    """A request's blocks and state slot. They outlive it until every batch with them is back."""

    blocks: list[int] = field(default_factory=list)
    slot: int | None = None
    offered: int = 0  # Leading blocks that the prefix cache has been told of.
    batches: int = 0
    released: bool = False


class BlockPool:
    """Only full blocks are shared, and nothing writes to a full block."""

    def __init__(
        self, total: int, slots: int = 0, leases: Sequence[Lease] = (), cached: int = 0
    ) -> None:
        """`leases` are taken over. Up to `cached` blocks keep their KV when nobody holds them."""
        self._holders = Counter(block for lease in leases for block in lease.blocks)
        taken_slots = {lease.slot for lease in leases}
        self.total, self.prefixes = total, PrefixCache(cached)
        self.touched = len(self._holders)  # The most ever in use. On a CPU, only these take memory.
        self.returning = 0  # Released, but still under a batch in flight.
        # A stack: reusing the same few blocks leaves the rest of the pool's memory untouched.
        self._blank = [block for block in reversed(range(total)) if block not in self._holders]
        self.free_slots = [slot for slot in reversed(range(slots)) if slot not in taken_slots]

    @property
    def free(self) -> int:
        return len(self._blank) + len(self.prefixes.idle)

    def grow(self, lease: Lease, blocks: int) -> bool:
        """Bring the lease up to `blocks`, or change nothing and say no."""
        missing = blocks - len(lease.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            lease.blocks.append(self._blank.pop() if self._blank else self.prefixes.evict())
            self._holders[lease.blocks[-1]] = 1
            self.touched = max(self.touched, self.total - len(self._blank))
        return True

    def share(self, lease: Lease, digests: Sequence[bytes]) -> None:
        """Begin an empty lease with the blocks that are cached."""
        lease.blocks = self.prefixes.claim(digests)
        lease.offered = len(lease.blocks)
        self._holders.update(lease.blocks)

    def offer(self, lease: Lease, digests: Sequence[bytes]) -> None:
        """Every stage has written the lease's leading blocks, which have these digests."""
        for index in range(lease.offered, len(digests)):
            self.prefixes.add(digests[index], lease.blocks[index])
        lease.offered = len(digests)

    def batch_sent(self, lease: Lease) -> None:
        lease.batches += 1

    def batch_returned(self, lease: Lease) -> None:
        lease.batches -= 1
        self._reclaim(lease)

    def release(self, lease: Lease) -> None:
        lease.released = True
        self.returning += len(lease.blocks)
        self._reclaim(lease)

    def _reclaim(self, lease: Lease) -> None:
        if not lease.released or lease.batches:
            return
        self.returning -= len(lease.blocks)
        for block in reversed(lease.blocks):  # A prefix is evicted from its end.
            self._holders[block] -= 1
            if not self._holders[block]:
                self._put_back(block)
        if lease.slot is not None:
            self.free_slots.append(lease.slot)
        lease.blocks, lease.slot = [], None

    def _put_back(self, block: int) -> None:
        if block not in self.prefixes:
            self._blank.append(block)
            return
        self.prefixes.idle[block] = None
        if len(self.prefixes.idle) > self.prefixes.most_idle:
            self._blank.append(self.prefixes.evict())

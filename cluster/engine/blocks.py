"""One allocator, whose block ids mean the same on every stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Lease:
    """A request's blocks and state slot. They outlive it until every batch with them is back."""

    blocks: list[int] = field(default_factory=list)
    slot: int | None = None
    batches: int = 0
    released: bool = False


class BlockPool:
    def __init__(self, total: int, slots: int = 0, leases: Sequence[Lease] = ()) -> None:
        """`leases` are taken over as they are."""
        blocks = {block for lease in leases for block in lease.blocks}
        taken_slots = {lease.slot for lease in leases}
        self.total = total
        self.touched = len(blocks)  # The most ever in use. On a CPU, only these take memory.
        self.returning = 0  # Released, but still under a batch in flight.
        # A stack: reusing the same few blocks leaves the rest of the pool's memory untouched.
        self._free = [block for block in reversed(range(total)) if block not in blocks]
        self.free_slots = [slot for slot in reversed(range(slots)) if slot not in taken_slots]

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, lease: Lease, blocks: int) -> bool:
        """Bring the lease up to `blocks`, or change nothing and say no."""
        missing = blocks - len(lease.blocks)
        if missing > len(self._free):
            return False
        lease.blocks += (self._free.pop() for _ in range(missing))
        self.touched = max(self.touched, self.total - self.free)
        return True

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
        if lease.released and not lease.batches:
            self.returning -= len(lease.blocks)
            self._free += reversed(lease.blocks)
            if lease.slot is not None:
                self.free_slots.append(lease.slot)
            lease.blocks, lease.slot = [], None

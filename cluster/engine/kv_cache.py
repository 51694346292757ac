"""Each request's blocks and recurrent state, in the three pools of `cache_spec.py`.

A request can resume from a cached prefix only where the window pool still has the blocks before
it, and a snapshot has the state. Keeping those everywhere would cost more than the KV, so they are
kept at checkpoints: the block boundaries from which another request is likely to go on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from cluster.cache_spec import PoolSpec
from cluster.engine.block_pool import BlockPool
from cluster.messages import BLOCK_TOKENS, blocks_for

# Tokens before a prompt's end. It may come again whole, without its generation prompt in the next
# turn, or with another question.
_CHECKPOINT_DISTANCES = 1, 16, 256


@dataclass(eq=False)
class Allocation:
    """What a request holds. Once released, it is freed when no batch in flight uses it."""

    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)  # The first `passed` are not held.
    passed: int = 0
    states: dict[int, int] = field(default_factory=dict)  # Slots, by the position of their state.
    checkpoints: frozenset[int] = frozenset()
    awaited: set[int] = field(default_factory=set)  # Ends of prefixes that others wait to share.
    prompt_end: int | None = None  # From here on, every block boundary gets a snapshot.
    offered: int = 0  # How many leading blocks have been added to the prefix cache.
    batches: int = 0
    released: bool = False

    @property
    def window(self) -> list[int]:
        return self.window_blocks[self.passed :]

    def has_snapshot_at(self, position: int) -> bool:
        is_generated = self.prompt_end is not None and position >= self.prompt_end
        return position in self.checkpoints or (is_generated and not position % BLOCK_TOKENS)


class KVManifest(NamedTuple):
    """What to copy to another chain. Blocks become 0, 1, 2 and so on. Slots keep their numbers."""

    blocks: Sequence[int] = ()
    slots: Sequence[int] = ()
    window_blocks: Sequence[int] = ()

    @classmethod
    def of(cls, allocations: Sequence[Allocation], blocks: int, spec: PoolSpec) -> "KVManifest":
        """The leading allocations that fit beside a main pool of `blocks`."""
        main, slots, window = dict[int, None](), dict[int, None](), dict[int, None]()
        for allocation in allocations:
            if len(main) + sum(block not in main for block in allocation.blocks) > blocks:
                break
            if len(window.keys() | set(allocation.window)) > spec.window_blocks(blocks):
                break
            main |= dict.fromkeys(allocation.blocks)
            slots |= dict.fromkeys(allocation.states.values())
            window |= dict.fromkeys(allocation.window)
        return cls(list(main), list(slots), list(window))

    def renumber(self, allocations: Sequence[Allocation]) -> list[bool]:
        """Give the new ids to each allocation that was copied whole, and say which those are."""
        main, window = (
            {old: new for new, old in enumerate(ids)} for ids in (self.blocks, self.window_blocks)
        )
        copied = [
            bool(allocation.blocks)
            and main.keys() >= set(allocation.blocks)
            and window.keys() >= set(allocation.window)
            and set(self.slots) >= set(allocation.states.values())
            for allocation in allocations
        ]
        for allocation in (a for a, is_whole in zip(allocations, copied, strict=True) if is_whole):
            allocation.blocks, allocation.offered = [main[b] for b in allocation.blocks], 0
            held = [window[block] for block in allocation.window]
            allocation.window_blocks = [0] * allocation.passed + held
        return copied


class KVCacheManager:
    def __init__(
        self, blocks: int, spec: PoolSpec, allocations: Sequence[Allocation] = (), cached: int = 0
    ) -> None:
        """`allocations` are taken over. Up to `cached` unused blocks keep their KV."""
        self.spec, self.cached = spec, cached
        self.main = BlockPool(blocks, (b for a in allocations for b in a.blocks), cached)
        self.window = BlockPool(
            spec.window_blocks(blocks), (b for a in allocations for b in a.window), cached
        )
        slots = (slot for allocation in allocations for slot in allocation.states.values())
        self.states = BlockPool(spec.state_slots, slots, cached and spec.state_slots)
        self.returning = 0  # Allocations that are released, but that a batch in flight still uses.

    def has_room_for(self, tokens: int, block_hashes: Sequence[bytes] = ()) -> bool:
        """Blocks that it would share with a running request take no more room."""
        if blocks_for(min(tokens, self.spec.window)) > self.window.free:
            return False
        if (missing := blocks_for(tokens) - self.main.free) <= 0:
            return True
        is_held = self.main.prefixes.is_held
        # One lookup spares most requests that do not fit a walk over all their blocks.
        if missing > len(block_hashes) or not is_held(block_hashes[missing - 1]):
            return False
        count = self._resumable(block_hashes, self._matched(block_hashes))
        return sum(map(is_held, block_hashes[:count])) >= missing

    def resume(self, allocation: Allocation, block_hashes: Sequence[bytes], tokens: int) -> int:
        """Start an empty allocation with the longest cached prefix of `tokens`. Returns its end."""
        matched = self._matched(block_hashes)
        count = self._resumable(block_hashes, matched)
        position, hashes = count * BLOCK_TOKENS, block_hashes[:count]
        allocation.blocks, allocation.offered = self.main.share(hashes), count
        if self.spec.window:
            allocation.passed = passed = self._passed_at(position)
            allocation.window_blocks = [0] * passed + self.window.share(hashes[passed:])
        if self.spec.state_slots and count:
            [allocation.states[position]] = self.states.share(hashes[-1:])
        # Where this request parts from an earlier one, a third is likely to as well.
        counts = {count, matched, *((tokens - d) // BLOCK_TOKENS for d in _CHECKPOINT_DISTANCES)}
        allocation.checkpoints = frozenset(n * BLOCK_TOKENS for n in counts if n > 0)
        allocation.prompt_end = tokens
        return position

    def grow(self, allocation: Allocation, blocks: int) -> bool:
        """Hold `blocks` of the main pool. If too few are free, return False and change nothing."""
        missing = blocks - len(allocation.blocks)
        if missing > self.main.free:
            return False
        allocation.blocks += (self.main.take() for _ in range(missing))
        return True

    def chunk_end(
        self, allocation: Allocation, start: int, end: int, others: int = 0, is_draft: bool = False
    ) -> int:
        """How far towards `end` the other two pools let a chunk go. `start` means not at all.

        A long chunk leaves a window block for each of `others` requests.
        """
        if self.spec.window:
            spare = max(min(1, self.window.free), self.window.free - others)
            end = min(end, (len(allocation.window_blocks) + spare) * BLOCK_TOKENS)
        if not self.spec.state_slots:
            return end
        if not (self.states.free or self._may_overwrite(allocation, start, is_draft)):
            return start
        return min([end, *(position for position in allocation.checkpoints if position > start)])

    def place(
        self, allocation: Allocation, start: int, end: int, is_draft: bool = False
    ) -> dict[str, Any]:
        """The fields of a `Chunk` that say where its KV and state go. It counts as sent."""
        allocation.batches += 1
        count, table, states = blocks_for(end), allocation.window_blocks, allocation.states
        fields: dict[str, Any] = {"blocks": allocation.blocks[:count]}
        if self.spec.window:
            table += [self.window.take() for _ in range(count - len(table))]
            fields["window_blocks"] = table[:count]
        if self.spec.state_slots and self._may_overwrite(allocation, start, is_draft):
            fields["slot"] = states[end] = states.pop(start)
        elif self.spec.state_slots:
            fields["slot"] = states[end] = self.states.take()
            fields["from_slot"] = states.get(start)
        return fields

    def offer(self, allocation: Allocation, block_hashes: Sequence[bytes]) -> None:
        """Add the allocation's leading blocks to the prefix cache. Every stage has written them."""
        for index in range(allocation.offered, count := len(block_hashes)):
            self.main.prefixes.add(block_hashes[index], allocation.blocks[index])
            if self.spec.window and index >= allocation.passed:
                self.window.prefixes.add(block_hashes[index], allocation.window_blocks[index])
        allocation.offered, position = count, count * BLOCK_TOKENS
        if position in allocation.states and allocation.has_snapshot_at(position):
            self.states.prefixes.add(block_hashes[-1], allocation.states[position])
            # Of an answer's snapshots, only the last is of use to the next turn.
            if count > 1 and position - BLOCK_TOKENS >= (allocation.prompt_end or 0):
                self.states.prefixes.demote(block_hashes[-2])

    def advance(self, allocation: Allocation, position: int) -> None:
        """Every stage has run up to `position`. Free what no later token reads."""
        window = self.spec.window
        while window and allocation.passed < self._passed_at(position):
            start = allocation.passed * BLOCK_TOKENS
            is_kept = any(0 < c - start < window + BLOCK_TOKENS for c in allocation.checkpoints)
            self.window.drop(allocation.window_blocks[allocation.passed], is_kept)
            allocation.passed += 1
        for earlier in [at for at in allocation.states if at < position]:
            self.states.drop(allocation.states.pop(earlier))

    def rewind(self, allocation: Allocation, position: int) -> None:
        """Free the states of rejected draft tokens.

        Their chunks may be in flight, but each stage runs those before any that is sent later.
        """
        for later in [at for at in allocation.states if at > position]:
            self.states.drop(allocation.states.pop(later))

    def batch_returned(self, allocation: Allocation) -> None:
        allocation.batches -= 1
        self._reclaim(allocation)

    def release(self, allocation: Allocation) -> None:
        allocation.released = True
        self.returning += 1
        self._reclaim(allocation)

    def _passed_at(self, position: int) -> int:
        """Enough is kept to resume from the last block boundary."""
        return self.spec.first_needed(position - position % BLOCK_TOKENS) // BLOCK_TOKENS

    def _matched(self, block_hashes: Sequence[bytes]) -> int:
        return len(list(takewhile(self.main.prefixes.has, block_hashes)))

    def _resumable(self, block_hashes: Sequence[bytes], count: int) -> int:
        """The most blocks, up to `count`, after which the window and the state are cached too."""
        while count:
            if self.spec.state_slots and not self.states.prefixes.has(block_hashes[count - 1]):
                count -= 1
                continue
            first = self._passed_at(count * BLOCK_TOKENS) if self.spec.window else count
            lacking = (
                i for i in range(first, count) if not self.window.prefixes.has(block_hashes[i])
            )
            if (missing := next(lacking, None)) is None:
                break
            count = missing
        return count

    def _may_overwrite(self, allocation: Allocation, start: int, is_draft: bool) -> bool:
        """Whether nothing else will read the state at `start`."""
        if is_draft or start not in allocation.states or allocation.has_snapshot_at(start):
            return False
        return not self.states.is_shared(allocation.states[start])

    def _reclaim(self, allocation: Allocation) -> None:
        if not allocation.released or allocation.batches:
            return
        self.returning -= 1
        held = allocation.blocks, allocation.window, list(allocation.states.values())
        for pool, blocks in zip((self.main, self.window, self.states), held, strict=True):
            for block in reversed(blocks):  # A prefix is evicted from its end.
                pool.drop(block)
        allocation.blocks, allocation.window_blocks, allocation.states = [], [], {}

"""Each request's blocks and recurrent state, in the three pools of `cache_spec.py`.

A request can resume from a cached prefix only where the window pool still has the blocks before
it, and a snapshot has the state. Keeping those everywhere would cost more than the KV, so they are
kept at checkpoints: the block boundaries from which another request is likely to go on.

A recovery resumes a request in the same way, from blocks that other stores have too. So a request
pins up to three restore points: the last that was copied, the next, and the newest.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import TypedDict

from cluster.cache_spec import PoolSpec
from cluster.engine.block_pool import BlockPool
from cluster.engine.copy_index import CopyIndex
from cluster.kv_messages import Key, Pool
from cluster.messages import BLOCK_TOKENS, blocks_for

# Tokens before a prompt's end. It may come again whole, without its generation prompt in the next
# turn, or with another question.
_CHECKPOINT_DISTANCES = 1, 16, 256
# The next turn needs only an answer's last snapshot, unless it has rewritten the answer. So others
# are kept this many tokens apart, and the rest give their memory to the next.
_ANSWER_STRIDE = 256

Has = Callable[[Pool, bytes], bool]


class Placement(TypedDict, total=False):
    """The fields of a `Chunk` that say where its KV and state go."""

    blocks: list[int]
    window_blocks: list[int]
    slot: int
    from_slot: int | None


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
    interim: range = range(0)  # Where a long prompt has snapshots that only a recovery needs.
    restore_points: list[list[Key]] = field(default_factory=list)
    duplicates: list[Key] = field(default_factory=list)  # Cached from another request's blocks.
    offered: int = 0  # How many leading blocks have been added to the prefix cache.
    batches: int = 0
    released: bool = False

    @property
    def window(self) -> list[int]:
        return self.window_blocks[self.passed :]

    @property
    def held(self) -> list[list[int]]:
        """By pool."""
        return [self.blocks, self.window, list(self.states.values())]

    def has_snapshot_at(self, position: int) -> bool:
        if position in self.interim:
            return True
        is_generated = self.prompt_end is not None and position >= self.prompt_end
        return position in self.checkpoints or (is_generated and not position % BLOCK_TOKENS)


class KVCacheManager:
    def __init__(
        self,
        blocks: int,
        spec: PoolSpec,
        allocations: Sequence[Allocation] = (),
        cached: int = 0,
        entries: Sequence[Mapping[bytes, int]] = ({},) * len(Pool),
        copies: CopyIndex | None = None,
    ) -> None:
        """It takes over `allocations`, and `entries` by pool. `cached` unused blocks keep KV."""
        self.spec, self.cached, self.copies = spec, cached, copies or CopyIndex()
        most_idle = cached, cached, cached and spec.state_slots
        self.pools = [
            BlockPool(total, (b for a in allocations for b in a.held[pool]), most, entries[pool])
            for pool, total, most in zip(Pool, spec.sizes(blocks), most_idle, strict=True)
        ]
        self.main, self.window, self.states = self.pools
        self.copies.follow([pool.prefixes for pool in self.pools])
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
        return sum(map(is_held, block_hashes[: self.resumable(block_hashes)])) >= missing

    def resume(self, allocation: Allocation, block_hashes: Sequence[bytes], tokens: int) -> int:
        """Start an empty allocation with the longest cached prefix of `tokens`. Returns its end."""
        matched = len(list(takewhile(self.main.prefixes.has, block_hashes)))
        count = self.resumable(block_hashes, matched=matched)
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
        self._pin_restore_point(allocation, hashes)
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
        interim = allocation.interim[start // allocation.interim.step :][:1]
        return min([end, *(at for at in (*allocation.checkpoints, *interim) if at > start)])

    def place(
        self, allocation: Allocation, start: int, end: int, is_draft: bool = False
    ) -> Placement:
        """The chunk counts as sent."""
        allocation.batches += 1
        count, table, states = blocks_for(end), allocation.window_blocks, allocation.states
        fields: Placement = {"blocks": allocation.blocks[:count]}
        if self.spec.window:
            table += [self.window.take() for _ in range(count - len(table))]
            fields["window_blocks"] = table[:count]
        if self.spec.state_slots and self._may_overwrite(allocation, start, is_draft):
            fields["slot"] = states[end] = states.pop(start)
        elif self.spec.state_slots:
            fields["slot"] = states[end] = self._take_slot()
            fields["from_slot"] = states.get(start)
        return fields

    def offer(self, allocation: Allocation, block_hashes: Sequence[bytes]) -> None:
        """Add the allocation's leading blocks to the prefix cache. Every stage has written them."""
        for index in range(allocation.offered, count := len(block_hashes)):
            if not self._add(Pool.MAIN, block_hashes[index], allocation.blocks[index]):
                allocation.duplicates.append((Pool.MAIN, block_hashes[index]))
                self.main.prefixes.pin(block_hashes[index])
            if self.spec.window and index >= allocation.passed:
                self._add(Pool.WINDOW, block_hashes[index], allocation.window_blocks[index])
        allocation.offered, position = count, count * BLOCK_TOKENS
        if position in allocation.states and allocation.has_snapshot_at(position):
            self._add(Pool.STATES, block_hashes[-1], allocation.states[position])
            if count > 1 and (before := position - BLOCK_TOKENS) >= (allocation.prompt_end or 0):
                self.states.prefixes.demote(block_hashes[-2], before % _ANSWER_STRIDE != 0)
                self.states.trim()
        self._pin_restore_point(allocation, block_hashes)

    def restore_point(self, block_hashes: Sequence[bytes], count: int) -> list[Key]:
        """What resuming after `count` blocks needs, besides those blocks of the main pool."""
        first = self._passed_at(count * BLOCK_TOKENS) if self.spec.window else count
        keys = [(Pool.WINDOW, block_hash) for block_hash in block_hashes[first:count]]
        has_state = count and self.spec.state_slots
        return [*keys, (Pool.STATES, block_hashes[count - 1])] if has_state else keys

    def has(self, pool: Pool, block_hash: bytes) -> bool:
        return self.pools[pool].prefixes.has(block_hash)

    def resumable(
        self, block_hashes: Sequence[bytes], has: Has | None = None, matched: int | None = None
    ) -> int:
        """The most leading blocks, of those that it `has`, with the window and state after them."""
        has = has or self.has
        if (count := matched) is None:
            count = len(list(takewhile(partial(has, Pool.MAIN), block_hashes)))
        while count:
            if self.spec.state_slots and not has(Pool.STATES, block_hashes[count - 1]):
                count -= 1
                continue
            first = self._passed_at(count * BLOCK_TOKENS) if self.spec.window else count
            lacking = (i for i in range(first, count) if not has(Pool.WINDOW, block_hashes[i]))
            if (missing := next(lacking, None)) is None:
                break
            count = missing
        return count

    def copied(self, block_hashes: Sequence[bytes], has: Has) -> int:
        """About how many leading blocks a request could resume from, in a store that `has` them."""
        matched = bisect_left(block_hashes, True, key=lambda one: not has(Pool.MAIN, one))
        return self.resumable(block_hashes, has, matched)

    def advance(self, allocation: Allocation, position: int) -> None:
        """Every stage has run up to `position`. Free what no later token reads."""
        window = self.spec.window
        while window and allocation.passed < self._passed_at(position):
            start = allocation.passed * BLOCK_TOKENS
            is_kept = any(0 < c - start < window + BLOCK_TOKENS for c in allocation.checkpoints)
            self.window.drop(allocation.window_blocks[allocation.passed], is_kept)
            allocation.passed += 1
        for earlier in [at for at in allocation.states if at < position]:
            is_kept = earlier in allocation.checkpoints or earlier not in allocation.interim
            self.states.drop(allocation.states.pop(earlier), is_kept)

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

    def _take_slot(self) -> int:
        """A snapshot is of no use without its block, so its slot goes before any new memory."""
        snapshots = self.states.prefixes
        hashes = map(snapshots.hash_of, snapshots.idle)
        if orphan := next((one for one in hashes if not self.main.prefixes.has(one)), None):
            snapshots.demote(orphan, is_spent=True)
            self.states.trim()
        return self.states.take()

    def _passed_at(self, position: int) -> int:
        """Enough is kept to resume from the last block boundary."""
        return self.spec.first_needed(position - position % BLOCK_TOKENS) // BLOCK_TOKENS

    def _add(self, pool: Pool, block_hash: bytes, block: int) -> bool:
        """False if another request computed the same block first. That one's is kept."""
        prefixes = self.pools[pool].prefixes
        if not prefixes.has(block_hash):
            prefixes.add(block_hash, block)
            self.copies.added(pool, block_hash)
        return block in prefixes

    def _pin_restore_point(self, allocation: Allocation, block_hashes: Sequence[bytes]) -> None:
        keys = self.restore_point(block_hashes, len(block_hashes))
        if not (keys and self.has(*keys[-1])):
            return
        points = [*allocation.restore_points, [(Pool.MAIN, block_hashes[-1]), *keys]]
        for pool, block_hash in points[-1]:
            self.pools[pool].prefixes.pin(block_hash)
        whole = [point for point in points if all(self.has(*key) for key in point)]
        copied = [all(self.copies.has(self.copies.shards, *key) for key in keys) for keys in whole]
        first = max((index for index, is_copied in enumerate(copied) if is_copied), default=0)
        allocation.restore_points = whole[first : first + 2] + whole[first + 2 :][-1:]
        for point in points:
            if point not in allocation.restore_points:
                self._unpin(point)

    def _unpin(self, keys: list[Key]) -> None:
        for pool, block_hash in reversed(keys):
            self.pools[pool].prefixes.unpin(block_hash)
            self.pools[pool].trim()

    def _may_overwrite(self, allocation: Allocation, start: int, is_draft: bool) -> bool:
        """Whether nothing else will read the state at `start`."""
        if is_draft or start not in allocation.states or allocation.has_snapshot_at(start):
            return False
        return not self.states.is_shared(allocation.states[start])

    def _reclaim(self, allocation: Allocation) -> None:
        if not allocation.released or allocation.batches:
            return
        self.returning -= 1
        for keys in (*allocation.restore_points, allocation.duplicates):
            self._unpin(keys)
        for pool, blocks in zip(self.pools, allocation.held, strict=True):
            for block in reversed(blocks):  # A prefix is evicted from its end.
                pool.drop(block)
        allocation.blocks, allocation.window_blocks, allocation.states = [], [], {}

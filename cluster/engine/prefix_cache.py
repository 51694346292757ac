"""The prefix cache: which blocks hold the KV of which leading tokens."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence

from cluster.messages import BLOCK_TOKENS


class BlockHashes:
    """A hash for each full block of one request. It covers every token up to the block's end."""

    def __init__(self, salt: str = "", images: Mapping[int, bytes] | None = None) -> None:
        """Requests with different salts share nothing. `images` has digests, by block."""
        self._images = images or {}
        self._chain = [hashlib.sha256(salt.encode(errors="surrogatepass")).digest()]

    def under(self, scope: bytes) -> "BlockHashes":
        """Hashes that are found only in that scope, such as one model's or one request's."""
        own = BlockHashes(images=self._images)
        own._chain = [hashlib.sha256(scope + self._chain[0]).digest()]
        return own

    def within(self, tokens: Sequence[int], position: int) -> list[bytes]:
        """The hashes of the blocks that end by `position`."""
        count = position // BLOCK_TOKENS
        for index in range(len(self._chain) - 1, count):
            block = array("q", tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            hashed = self._chain[-1] + block.tobytes() + self._images.get(index, b"")
            self._chain.append(hashlib.sha256(hashed).digest())
        return self._chain[1 : count + 1]


class PrefixCache:
    """A block that no request holds is idle: it counts as free, and is the last to be taken.

    An idle block that is pinned goes only after all the others.
    """

    def __init__(self, most_idle: float) -> None:
        self.most_idle = most_idle
        self.entries: dict[bytes, int] = {}  # Each block's id, by its hash.
        self.idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.pins = Counter[bytes]()
        self.pinned_idle: dict[int, bool] = {}  # With whether each is promising.
        self.spent = set[int]()  # Not worth their memory once they are idle, unless claimed first.
        self.on_evict: Callable[[bytes], None] = lambda block_hash: None
        self._hashes: dict[int, bytes] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._hashes

    def keep_all(self) -> None:
        """For the next chain, which may need any of them."""
        self.most_idle = math.inf
        self.spent.clear()

    def add(self, block_hash: bytes, block: int) -> None:
        self.entries[block_hash], self._hashes[block] = block, block_hash

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self.entries

    def hash_of(self, block: int) -> bytes:
        """Empty if it is not cached."""
        return self._hashes.get(block, b"")

    def is_held(self, block_hash: bytes) -> bool:
        block = self.entries.get(block_hash)
        return block is not None and block not in self.idle and block not in self.pinned_idle

    def claim(self, block_hash: bytes) -> int:
        self.idle.pop(block := self.entries[block_hash], None)
        self.pinned_idle.pop(block, None)
        self.spent.discard(block)
        return block

    def make_idle(self, block: int, is_promising: bool) -> None:
        """One that is not promising is the first to be evicted."""
        if self._hashes[block] in self.pins:
            self.pinned_idle[block] = is_promising
        else:
            self.idle[block] = None
            self.idle.move_to_end(block, last=is_promising)

    def demote(self, block_hash: bytes, is_spent: bool) -> None:
        if self.has(block_hash) and not self.is_held(block_hash):
            self.make_idle(block := self.claim(block_hash), False)
            if is_spent:
                self.spent.add(block)

    def pin(self, block_hash: bytes) -> None:
        self.pins[block_hash] += 1
        if self.entries.get(block_hash) in self.idle:
            self.make_idle(self.claim(block_hash), True)

    def unpin(self, block_hash: bytes) -> None:
        self.pins[block_hash] -= 1
        if not self.pins[block_hash]:
            del self.pins[block_hash]
            if (block := self.entries.get(block_hash, -1)) in self.pinned_idle:
                self.make_idle(block, self.pinned_idle.pop(block))

    def evict(self) -> int:
        block = self.claim(block_hash := self._hashes[next(iter(self.idle or self.pinned_idle))])
        del self._hashes[block], self.entries[block_hash]
        self.on_evict(block_hash)
        return block

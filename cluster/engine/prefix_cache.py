"""The prefix cache: which blocks hold the KV of which leading tokens."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cluster.messages import BLOCK_TOKENS


class BlockHashes:
    """A hash for each full block of one request. It covers every token up to the block's end."""

    def __init__(self, salt: str = "", images: Mapping[int, bytes] | None = None) -> None:
        """Requests with different salts share nothing. `images` has digests, by block."""
        self._images = images or {}
        self._chain = [hashlib.sha256(salt.encode(errors="surrogatepass")).digest()]

    def private(self, number: int) -> "BlockHashes":
        """Hashes that only the request with this number has."""
        own = BlockHashes(images=self._images)
        own._chain = [number.to_bytes(32)]
        return own

    def within(self, tokens: Sequence[int], position: int) -> list[bytes]:
        """The hashes of the blocks that end by `position`."""
        count = position // BLOCK_TOKENS
        for index in range(len(self._chain) - 1, count):
            block = array("q", tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            hashed = self._chain[-1] + block.tobytes() + self._images.get(index, b"")
            self._chain.append(hashlib.sha256(hashed).digest())
        return self._chain[1 : count + 1]


class Entry(NamedTuple):
    """A cached block. Its serial is never used again, and stays with it from chain to chain."""

    block: int
    serial: int


class PrefixCache:
    """A block that no request holds is idle: it counts as free, and is the last to be taken.

    An idle block that is pinned goes only after all the others.
    """

    def __init__(self, most_idle: float) -> None:
        self.most_idle = most_idle
        self.entries: dict[bytes, Entry] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.pins = Counter[bytes]()
        self.pinned_idle: dict[int, bool] = {}  # With whether each is promising.
        self.on_evict: Callable[[int], None] = lambda serial: None
        self._hashes: dict[int, bytes] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._hashes

    def add(self, block_hash: bytes, entry: Entry) -> None:
        self.entries[block_hash], self._hashes[entry.block] = entry, block_hash

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self.entries

    def hash_of(self, block: int) -> bytes:
        return self._hashes[block]

    def is_held(self, block_hash: bytes) -> bool:
        entry = self.entries.get(block_hash)
        return bool(entry and entry.block not in self.idle and entry.block not in self.pinned_idle)

    def claim(self, block_hash: bytes) -> int:
        self.idle.pop(block := self.entries[block_hash].block, None)
        self.pinned_idle.pop(block, None)
        return block

    def make_idle(self, block: int, is_promising: bool) -> None:
        """One that is not promising is the first to be evicted."""
        if self._hashes[block] in self.pins:
            self.pinned_idle[block] = is_promising
        else:
            self.idle[block] = None
            self.idle.move_to_end(block, last=is_promising)

    def demote(self, block_hash: bytes) -> None:
        if self.has(block_hash) and not self.is_held(block_hash):
            self.make_idle(self.claim(block_hash), False)

    def pin(self, block_hash: bytes) -> None:
        self.pins[block_hash] += 1
        if (entry := self.entries.get(block_hash)) and entry.block in self.idle:
            self.make_idle(self.claim(block_hash), True)

    def unpin(self, block_hash: bytes) -> None:
        self.pins[block_hash] -= 1
        if not self.pins[block_hash]:
            del self.pins[block_hash]
            if (entry := self.entries.get(block_hash)) and entry.block in self.pinned_idle:
                self.make_idle(entry.block, self.pinned_idle.pop(entry.block))

    def evict(self) -> int:
        block = self.claim(block_hash := self._hashes[next(iter(self.idle or self.pinned_idle))])
        del self._hashes[block]
        self.on_evict(self.entries.pop(block_hash).serial)
        return block

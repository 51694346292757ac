"""The prefix cache: which blocks hold the KV of which leading tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from cluster.messages import BLOCK_TOKENS


class BlockHashes:
    """A hash for each full block of one request. It covers every token up to the block's end."""

    def __init__(self, salt: str = "", images: Mapping[int, bytes] | None = None) -> None:
        """Requests with different salts share nothing. `images` has digests, by block."""
        self._images = images or {}
        self._chain = [hashlib.sha256(salt.encode(errors="surrogatepass")).digest()]

    def within(self, tokens: Sequence[int], position: int) -> list[bytes]:
        """The hashes of the blocks that end by `position`."""
        count = position // BLOCK_TOKENS
        for index in range(len(self._chain) - 1, count):
            block = array("q", tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            hashed = self._chain[-1] + block.tobytes() + self._images.get(index, b"")
            self._chain.append(hashlib.sha256(hashed).digest())
        return self._chain[1 : count + 1]


class PrefixCache:
    """A block that no request holds is idle: it counts as free, and is the last to be taken."""

    def __init__(self, most_idle: int) -> None:
        self.most_idle = most_idle
        self.idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._hashes

    def add(self, block_hash: bytes, block: int) -> None:
        """Of two requests that computed the same block, the first one's is kept."""
        if block_hash not in self._blocks:
            self._blocks[block_hash], self._hashes[block] = block, block_hash

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._blocks

    def is_held(self, block_hash: bytes) -> bool:
        return block_hash in self._blocks and self._blocks[block_hash] not in self.idle

    def claim(self, block_hash: bytes) -> int:
        self.idle.pop(block := self._blocks[block_hash], None)
        return block

    def demote(self, block_hash: bytes) -> None:
        """Make it the first to be evicted, if it is idle."""
        if (block := self._blocks.get(block_hash, -1)) in self.idle:
            self.idle.move_to_end(block, last=False)

    def evict(self) -> int:
        block, _ = self.idle.popitem(last=False)
        del self._blocks[self._hashes.pop(block)]
        return block

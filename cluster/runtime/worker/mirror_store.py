"""A mirror's blocks, and the rules that make late or repeated orders harmless."""

import threading
from collections.abc import Collection, Sequence
from typing import Generic, TypeVar

from cluster.errors import PipelineError
from cluster.kv_messages import MirrorOrder

_Block = TypeVar("_Block")


class MirrorStore(Generic[_Block]):
    def __init__(self) -> None:
        self.shards: dict[int, dict[int, _Block]] = {}  # Each one's blocks, by serial.
        self._latest: dict[int, int] = {}  # Each shard's latest order.
        self._newest, self._keep, self._lock = 0, set[int](), threading.Lock()

    def begin(self, order: MirrorOrder) -> list[_Block]:
        """Returns the blocks that it drops."""
        with self._lock:
            if order.shard > self._newest or order.shard in self._keep:
                self.shards.setdefault(order.shard, {})
            if (blocks := self.shards.get(order.shard)) is None:
                return []
            self._latest[order.shard] = max(order.number, self._latest.get(order.shard, 0))
            return [blocks.pop(serial) for serial in order.dropped if serial in blocks]

    def finish(self, order: MirrorOrder, blocks: Sequence[_Block]) -> None:
        """A later order may have dropped these blocks, which would then never be freed."""
        with self._lock:
            if self._latest.get(order.shard) != order.number:
                raise PipelineError("its order was given up")
            self.shards[order.shard].update(zip(order.serials, blocks, strict=True))

    def read(self, shard: int, serials: Sequence[int]) -> list[_Block]:
        try:
            return [self.shards[shard][serial] for serial in serials]
        except KeyError:
            raise PipelineError("its mirror lacks a block") from None

    def end(self, newest: int, keep: Collection[int]) -> None:
        """Free the shards up to `newest`, but for `keep`. None of them can begin again."""
        with self._lock:
            if newest >= self._newest:
                self._newest, self._keep = newest, set(keep)
            for shard in [one for one in self.shards if one <= newest and one not in keep]:
                del self.shards[shard], self._latest[shard]

"""A store for each rank that a process copies, and the rules that keep torn or late copies out."""

import threading
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

import numpy as np

from cluster.errors import PipelineError
from cluster.kv_messages import CopyOrder, Key, KVData, KVQuery, KVStore, Receipt
from cluster.plan.nodes import Node
from cluster.plan.plan import PlannedStage


class CopyStore(KVStore, Protocol):
    """It keeps copies of one rank's cached blocks by their hashes, and is given no torn one."""

    name: ClassVar[str]

    @staticmethod
    def node_for(stage: PlannedStage) -> Node | None:
        """Where this kind of store keeps the stage's KV, if anywhere."""

    def drop(self, keys: Iterable[Key]) -> None:
        """The prefix cache has evicted these."""


class _Shard:
    def __init__(self, store: CopyStore) -> None:
        self.store, self.latest = store, 0  # The number of its latest order.
        self.staged: tuple[KVQuery, Sequence[KVData]] | None = None  # What that order copied.


class ShardTable:
    """A copy is staged until its receipt comes, with the next order or with a reader."""

    def __init__(self, kind: type[CopyStore]) -> None:
        self.shards: dict[int, _Shard] = {}
        self._kind, self._newest, self._lock = kind, 0, threading.RLock()

    def begin(self, order: CopyOrder, shards: list[int]) -> None:
        """The newest order says which `shards` there are. The others are freed."""
        with self._lock:
            if order.number > self._newest:
                self._newest = order.number
                self.shards = {n: self.shards.get(n) or _Shard(self._kind()) for n in shards}
            shard = self.accept(order.receipt)
            if order.number > shard.latest:
                shard.latest, shard.staged = order.number, None
                shard.store.drop(order.dropped)

    def stage(self, order: CopyOrder, parts: Sequence[KVData]) -> None:
        with self._lock:
            if (shard := self.accept(order.receipt)).latest == order.number:
                shard.staged = order.query, parts

    def accept(self, receipt: Receipt) -> _Shard:
        """Returns the shard, whose store now has what the receipt vouches for."""
        with self._lock:
            if not (shard := self.shards.get(receipt.shard)):
                raise PipelineError("its copy was given up")
            if shard.staged and receipt.order == shard.latest:
                (query, parts), shard.staged = shard.staged, None
                if torn := receipt.torn:
                    hashes = [one for row, one in enumerate(query.hashes) if row not in torn]
                    query = KVQuery(query.pool, hashes, ())
                    parts = [KVData(form, np.delete(rows, torn, 0)) for form, rows in parts]
                shard.store.put(query, parts)
            return shard

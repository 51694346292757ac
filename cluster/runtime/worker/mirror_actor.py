"""The Ray actor that keeps copies of other workers' KV. It imports no torch, and so is small."""

import os
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import ray

from cluster.kv_messages import KVData, KVParts, KVQuery, MirrorOrder, overlap
from cluster.runtime.transport import kv_stream
from cluster.runtime.transport.messages import Heartbeat, Progress, WorkerInfo
from cluster.runtime.transport.peer import Peer
from cluster.runtime.transport.tcp import Endpoint
from cluster.runtime.worker.mirror_store import MirrorStore

_idempotent = ray.method(max_task_retries=-1)


class _Block(NamedTuple):
    """One array for all layers, since a mirror may hold a million blocks."""

    data: np.ndarray
    parts: dict[tuple[int, int], tuple[KVData, slice]]  # Each one's form, and its place in `data`.


class MirrorWorker:
    """`executor.base.Mirror` describes the calls."""

    def __init__(self) -> None:
        self._store, self._process = MirrorStore[_Block](), psutil.Process()

    def prepare(self) -> WorkerInfo:
        return WorkerInfo(os.getpid(), None)

    @_idempotent
    def heartbeat(self, wait_s: float) -> Heartbeat:
        time.sleep(wait_s)
        return Heartbeat(Progress(), {}, self._process.memory_info().rss)

    def copy(self, order: MirrorOrder, source: Peer, epoch: int, timeout_s: float) -> None:
        self._store.begin(order)
        if order.blocks:
            parts = ray.get(source.read_blocks(epoch, order.pool, order.blocks), timeout=timeout_s)
            self._store.finish(order, _split(parts, len(order.blocks)))

    def read_kv(self, shard: int, query: KVQuery) -> KVData:
        blocks = self._store.read(shard, query.serials)
        form, place = blocks[0].parts[query.layer, query.part]
        if not overlap(form.heads, query.heads):
            return form
        return form._replace(rows=np.stack([block.data[place] for block in blocks]))

    def offer_kv(self, shard: int, queries: list[KVQuery], timeout_s: float) -> Endpoint:
        host = ray.util.get_node_ip_address()
        return kv_stream.offer(host, partial(self.read_kv, shard), queries, timeout_s)

    @_idempotent
    def end_shards(self, newest: int, keep: list[int]) -> None:
        self._store.end(newest, keep)


def _split(parts: KVParts, count: int) -> list[_Block]:
    """Into copies, since `parts` are in Ray's object store."""
    places, end, nothing = {}, 0, np.empty(0, np.uint8)
    for key, part in parts.items():
        start, end = end, end + part.rows.shape[1]
        places[key] = part._replace(rows=nothing), slice(start, end)
    return [
        _Block(np.concatenate([nothing, *(part.rows[row] for part in parts.values())]), places)
        for row in range(count)
    ]

"""The Ray actor that keeps copies of other workers' KV. It imports no torch, and so is small."""

import os
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import ray

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVQuery, MirrorOrder, overlap
from cluster.runtime.transport import kv_stream, tcp
from cluster.runtime.transport.messages import Heartbeat, OfferedBlocks, Progress, WorkerInfo
from cluster.runtime.transport.peer import Peer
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
        # Dropped blocks' arrays, by size. Filling new memory takes several times as long.
        self._unused = defaultdict[int, list[np.ndarray]](list)
        self._may_use_tcp = True

    def prepare(self) -> WorkerInfo:
        return WorkerInfo(os.getpid(), None)

    @_idempotent
    def heartbeat(self, wait_s: float) -> Heartbeat:
        time.sleep(wait_s)
        return Heartbeat(Progress(), {}, self._process.memory_info().rss)

    def copy(self, order: MirrorOrder, source: Peer, epoch: int, timeout_s: float) -> None:
        for block in self._store.begin(order):
            self._unused[block.data.size].append(block.data)
        if order.blocks:
            call = source.read_blocks(epoch, order.pool, order.blocks, self._may_use_tcp)
            self._keep(order, ray.get(call, timeout=timeout_s), timeout_s)

    def read_kv(self, shard: int, query: KVQuery) -> KVData:
        blocks = self._store.read(shard, query.serials)
        form, place = blocks[0].parts[query.layer, query.part]
        if not overlap(form.heads, query.heads):
            return form
        return form._replace(rows=np.stack([block.data[place] for block in blocks]))

    def offer_kv(self, shard: int, queries: list[KVQuery], timeout_s: float) -> tcp.Endpoint:
        host = ray.util.get_node_ip_address()
        return kv_stream.offer(host, partial(self.read_kv, shard), queries, timeout_s)

    @_idempotent
    def end_shards(self, newest: int, keep: list[int]) -> None:
        self._store.end(newest, keep)
        self._unused.clear()

    def _keep(self, order: MirrorOrder, offered: OfferedBlocks, timeout_s: float) -> None:
        places, end, nothing = {}, 0, np.empty(0, np.uint8)
        for key, part in offered.parts.items():
            start, end = end, end + part.rows.shape[1]
            places[key] = part._replace(rows=nothing), slice(start, end)
        arrays = [self._array(end) for _ in order.blocks]
        if not offered.endpoint:
            for row, array in enumerate(arrays):
                np.concatenate([nothing, *(p.rows[row] for p in offered.parts.values())], out=array)
        elif sock := tcp.connect(offered.endpoint, timeout_s):
            with kv_stream.reading(sock, timeout_s) as read:
                for array in arrays:
                    read(array)
        else:
            self._may_use_tcp = False  # The order will come again.
            raise PipelineError("a firewall is in the way")
        self._store.finish(order, [_Block(array, places) for array in arrays])

    def _array(self, size: int) -> np.ndarray:
        try:
            return self._unused[size].pop()
        except IndexError:
            return np.empty(size, np.uint8)

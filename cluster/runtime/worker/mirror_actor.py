"""The Ray actor that keeps copies of other workers' KV. It imports no torch, and so is small."""

import contextlib
import os
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil

from cluster.kv_messages import KVData, KVQuery, MirrorOrder, overlap
from cluster.runtime.ray_env.actors import Actor
from cluster.runtime.transport import calls, kv_stream
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import Heartbeat, Progress, WorkerInfo
from cluster.runtime.transport.peer import decoder
from cluster.runtime.worker.mirror_store import MirrorStore


class _Block(NamedTuple):
    """One array for all layers, since a mirror may hold a million blocks."""

    data: np.ndarray
    parts: dict[tuple[int, int], tuple[KVData, slice]]  # Each one's form, and its place in `data`.


class MirrorWorker(Actor):
    def __init__(self) -> None:
        super().__init__()
        self._store, self._process = MirrorStore[_Block](), psutil.Process()
        # Dropped blocks' arrays, by size. Filling new memory takes several times as long.
        self._unused = defaultdict[int, list[np.ndarray]](list)
        self._connector: Connector | None = None

    def on_prepare(self, call: calls.Prepare) -> WorkerInfo:
        return WorkerInfo(os.getpid(), None)

    def on_ask_heartbeat(self, call: calls.AskHeartbeat) -> Heartbeat:
        time.sleep(call.wait_s)
        return Heartbeat(Progress(), {}, self._process.memory_info().rss)

    def on_copy_blocks(self, call: calls.CopyBlocks) -> None:
        order, (source, epoch) = call.order, call.source
        for block in self._store.begin(order):
            self._unused[block.data.size].append(block.data)
        if order.blocks:
            self._connector = self._connector or Connector(call.link, call.timeout_s)
            request = calls.ReadBlocks(epoch, order.pool, order.blocks)
            with contextlib.closing(self._connector.open(source, request)) as connection:
                self._keep(order, connection)

    def read_kv(self, shard: int, query: KVQuery) -> KVData:
        blocks = self._store.read(shard, query.serials)
        form, place = blocks[0].parts[query.layer, query.part]
        if not overlap(form.heads, query.heads):
            return form
        return form._replace(rows=np.stack([block.data[place] for block in blocks]))

    def on_read_kv(self, call: calls.ReadKV, connection: Connection) -> None:
        kv_stream.send(connection, map(partial(self.read_kv, call.key), call.queries))

    def on_end_shards(self, call: calls.EndShards) -> None:
        self._store.end(call.newest, call.keep)
        self._unused.clear()

    def _keep(self, order: MirrorOrder, connection: Connection) -> None:
        places, end, nothing = {}, 0, np.empty(0, np.uint8)
        for key, part in connection.receive(
            decoder(list[tuple[tuple[int, int], kv_stream.Header]])
        ):
            start, end = end, end + part.rows[1]
            places[key] = KVData(part.heads, part.dtype, part.shape, nothing), slice(start, end)
        arrays = [self._array(end) for _ in order.blocks]
        for array in arrays:
            connection.read_into(array.data)
        self._store.finish(order, [_Block(array, places) for array in arrays])

    def _array(self, size: int) -> np.ndarray:
        try:
            return self._unused[size].pop()
        except IndexError:
            return np.empty(size, np.uint8)

"""The Ray actor that keeps copies of other workers' KV. It imports no torch, and so is small."""

import os
import time

import psutil

from cluster.kv_messages import Receipt
from cluster.runtime.ray_env.actors import Actor
from cluster.runtime.transport import calls, kv_stream
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import Heartbeat, Progress, WorkerInfo
from cluster.runtime.worker.shard_table import CopyStore, ShardTable


class StoreWorker(Actor):
    def __init__(self, kind: type[CopyStore]) -> None:
        super().__init__()
        self._shards, self._process = ShardTable(kind), psutil.Process()
        self._connector: Connector | None = None

    def on_prepare(self, call: calls.Prepare) -> WorkerInfo:
        return WorkerInfo(os.getpid(), None)

    def on_ask_heartbeat(self, call: calls.AskHeartbeat) -> Heartbeat:
        time.sleep(call.wait_s)
        return Heartbeat(Progress(), {}, self._process.memory_info().rss)

    def on_copy_blocks(self, call: calls.CopyBlocks) -> None:
        self._shards.begin(call.order, call.shards)
        if call.order.query.blocks:
            self._connector = self._connector or Connector(call.link, call.timeout_s)
            [parts] = kv_stream.fetch(self._connector, call.source, [call.order.query])
            self._shards.stage(call.order, parts)

    def on_read_kv(self, call: calls.ReadKV, connection: Connection) -> None:
        assert isinstance(call.key, Receipt)
        kv_stream.send(connection, map(self._shards.accept(call.key).store.get, call.queries))

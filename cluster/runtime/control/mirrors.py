"""Keep a mirror process on each node that the plan names, and each rank's KV copied to one."""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Any

from cluster.config.parts import ClusterSettings
from cluster.engine.mirror_index import MirrorIndex, Shard
from cluster.kv_messages import Pool
from cluster.messages import BLOCK_TOKENS
from cluster.plan.plan import Place, Plan
from cluster.runtime.engine_loop import Spawn
from cluster.runtime.executor.base import Executor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import ProcessHandle
from cluster.runtime.transport.calls import CopyBlocks, EndShards
from cluster.runtime.transport.messages import KVSource
from cluster.runtime.transport.peer import WorkerError

logger = logging.getLogger("stagecoach")

# After an order that catches up, since each costs Ray milliseconds, and after one that fails.
_REST_S, _RETRY_S = 0.5, 1.0
_MOST_REST_S = 5.0  # An order that took longer met a stall, and not a slow link.
# A step's message may wait on a link behind an order, so orders are sized to take this long.
_ORDER_S, _FIRST_BYTES, _MOST_BYTES = 0.05, 1 << 20, 16 << 20


@dataclass(eq=False)
class RankCopy:
    holds: object  # As `Chain.holds` gives it.
    host: ProcessHandle
    shard: Shard


class Mirrors:
    def __init__(
        self, executor: Executor, settings: ClusterSettings, index: MirrorIndex, spawn: Spawn
    ) -> None:
        self._executor, self._settings, self._index, self._spawn = executor, settings, index, spawn
        self.hosts: dict[str, ProcessHandle] = {}  # By node.
        self._copies: dict[Place, RankCopy] = {}  # Of the chain that serves, or last did.
        self._chain: Chain | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._newest = 0  # The number of the latest shard.

    def copy_of(self, place: Place) -> RankCopy | None:
        copy = self._copies.get(place)
        return copy if copy and not copy.host.loss else None

    def start_hosts(self, plan: Plan) -> None:
        """Those that `plan` names and no others."""
        wanted = {stage.mirror.id: stage.mirror for stage in plan.stages if stage.mirror}
        for node_id in [node_id for node_id in self.hosts if node_id not in wanted]:
            self.hosts.pop(node_id).lose("it was no longer needed")
        for node_id, node in wanted.items():
            if (host := self.hosts.get(node_id)) and not host.loss:
                continue
            if host:
                logger.warning("The KV mirror on node %s is lost: %s", node.address, host.loss)
            client = self._executor.start_mirror(node)
            self.hosts[node_id] = ProcessHandle(client, node, self._settings)

    def follow(self, chain: Chain) -> None:
        """Mirror this chain. A rank that has the same KV as one before it keeps that one's copy."""
        if chain is self._chain and not any(host.loss for host in self.hosts.values()):
            return
        self.start_hosts(chain.plan)
        for task in self._tasks:
            task.cancel()
        old, self._chain, self._copies = list(self._copies.values()), chain, {}
        for place in chain.plan.places:
            if node := chain.plan.stages[place[0]].mirror:
                holds, host = chain.holds(place), self.hosts[node.id]
                same = next((c for c in old if (c.holds, c.host) == (holds, host)), None)
                self._copies[place] = same or RankCopy(holds, host, self._index.new_shard())
        self._index.shards = [copy.shard for copy in self._copies.values()]
        numbers = [shard.number for shard in self._index.shards]
        self._newest = max([self._newest, *numbers])
        for host in self.hosts.values():
            host.client.tell(EndShards(self._newest, numbers))
        self._tasks = [self._spawn(self._copy(chain, *pair)) for pair in self._copies.items()]

    def leave(self, node_id: str, why: str) -> None:
        if host := self.hosts.get(node_id):
            host.lose(why)

    def close(self) -> None:
        for host in self.hosts.values():
            host.lose("the pipeline was closed")

    @property
    def is_whole(self) -> bool:
        return bool(self._copies) and all(map(self.copy_of, self._copies))

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"node_id": host.node_id, "address": host.node.address, "pid": host.pid}
            | {"resident_bytes": host.heartbeat.resident_bytes}
            for host in self.hosts.values()
            if not host.loss
        ]

    async def _copy(self, chain: Chain, place: Place, copy: RankCopy) -> None:
        """One order at a time, and for at most half of the time. No step waits for any."""
        load, link = chain.plan.stages[place[0]].load, self._settings.link
        source = KVSource(chain.workers[place].client, chain.epoch)
        state_bytes = load.state_bytes // max(1, chain.plan.pools.state_slots)
        sizes = [
            max(1, size) for size in (*(BLOCK_TOKENS * b for b in load.token_bytes), state_bytes)
        ]
        is_local = copy.host.node_id == chain.workers[place].node_id
        least_bytes: float = _MOST_BYTES if is_local else _FIRST_BYTES
        clock, most_bytes = self._executor.clock, least_bytes
        await asyncio.wait([copy.host.prepared])
        while not (chain.fault.done() or copy.host.loss):
            most = [math.ceil(most_bytes / sizes[pool]) for pool in Pool]
            rest_s = _RETRY_S if (order := self._index.next_order(copy.shard, most)) else _REST_S
            with contextlib.suppress(WorkerError):  # Heartbeats find out who is lost, if anyone.
                if order:
                    began, timeout_s = clock.monotonic(), self._settings.stage_timeout
                    is_behind = sum(map(len, copy.shard.pending)) > len(order.blocks)
                    await copy.host.client.call(CopyBlocks(order, source, link, timeout_s))
                    self._index.complete(copy.shard, order)
                    took_s = clock.monotonic() - began
                    rest_s = took_s if is_behind else max(took_s, _REST_S)
                    if len(order.blocks) == most[order.pool]:
                        rate = len(order.blocks) * sizes[order.pool] / max(took_s, 1e-3)
                        most_bytes = min(_MOST_BYTES, max(least_bytes, rate * _ORDER_S))
            await asyncio.sleep(min(rest_s, _MOST_REST_S))

"""Keep each rank's KV copied to each kind of store, in a process on each node that needs one."""

import asyncio
import contextlib
import logging
import math
from functools import partial
from itertools import product
from typing import NamedTuple

from cluster.config.parts import ClusterSettings
from cluster.engine.copy_index import Shard
from cluster.engine.kv_cache import Has
from cluster.engine.scheduler import Scheduler
from cluster.kv_messages import Pool
from cluster.messages import BLOCK_TOKENS
from cluster.plan.plan import Place, Plan
from cluster.runtime.engine_loop import Spawn
from cluster.runtime.executor.base import Executor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import ProcessHandle
from cluster.runtime.transport.calls import CopyBlocks
from cluster.runtime.transport.messages import KVSource
from cluster.runtime.transport.peer import WorkerError
from cluster.runtime.worker.mirror_store import MirrorStore
from cluster.runtime.worker.shard_table import CopyStore

logger = logging.getLogger("stagecoach")

Kind = type[CopyStore]
STORES: list[Kind] = [MirrorStore]  # A handover asks them in this order, after the workers' pools.
# After an order that catches up, since each costs Ray milliseconds, and after one that fails.
_REST_S, _RETRY_S = 0.5, 1.0
_MOST_REST_S = 5.0  # An order that took longer met a stall, and not a slow link.
# A step's message may wait on a link behind an order, so orders are sized to take this long.
_ORDER_S, _FIRST_BYTES, _MOST_BYTES = 0.05, 1 << 20, 16 << 20


class Holding(NamedTuple):
    """A store of any kind that has one rank's KV, and which of the blocks it has."""

    process: ProcessHandle
    source: KVSource
    has: Has


class _Copy(NamedTuple):
    host: ProcessHandle
    shard: Shard


class Copies:
    def __init__(
        self, executor: Executor, settings: ClusterSettings, scheduler: Scheduler, spawn: Spawn
    ) -> None:
        self._executor, self._settings, self._spawn = executor, settings, spawn
        self._scheduler, self._index = scheduler, scheduler.kv.copies
        self._hosts: dict[tuple[Kind, str], ProcessHandle] = {}  # By kind and node.
        self._copies: dict[tuple[Kind, Place], _Copy] = {}  # Of the chain that serves, or last did.
        self._chain: Chain | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def hosts(self, kind: Kind | None = None) -> list[ProcessHandle]:
        return [h for (own, _), h in self._hosts.items() if kind in (None, own) and not h.loss]

    def find(self, place: Place) -> Holding | None:
        for (_, own), (host, shard) in self._copies.items():
            if own == place and not host.loss:
                has = partial(self._index.has, [shard])
                return Holding(host, KVSource(host.client, shard.receipt), has)
        return None

    def start_hosts(self, plan: Plan) -> None:
        """Those that `plan` needs and no others."""
        pairs = ((kind, kind.node_for(stage)) for kind, stage in product(STORES, plan.stages))
        wanted = {(kind, node.id): node for kind, node in pairs if node}
        for key in [key for key in self._hosts if key not in wanted]:
            self._hosts.pop(key).lose("it was no longer needed")
        for (kind, node_id), node in wanted.items():
            if (host := self._hosts.get((kind, node_id))) and not host.loss:
                continue
            if host:
                logger.warning("The %s on node %s is lost: %s", kind.name, node.address, host.loss)
            client = self._executor.start_store(node, kind)
            self._hosts[kind, node_id] = ProcessHandle(client, node, self._settings)

    def follow(self, chain: Chain) -> None:
        """Copy this chain's KV. A rank that has the same as one before it keeps that one's copy."""
        if chain is self._chain and not any(host.loss for host in self._hosts.values()):
            return
        self.start_hosts(chain.plan)
        for task in self._tasks:
            task.cancel()
        last, self._chain = self._chain, chain
        old = [(last.holds(place), copy) for (_, place), copy in self._copies.items() if last]
        self._copies = {}
        for kind, place in product(STORES, chain.plan.places):
            if node := kind.node_for(chain.plan.stages[place[0]]):
                host = self._hosts[kind, node.id]
                same = (c for holds, c in old if holds == chain.holds(place) and c.host is host)
                self._copies[kind, place] = next(same, None) or _Copy(host, self._index.new_shard())
        self._index.shards = [copy.shard for copy in self._copies.values()]
        self._tasks = [self._spawn(self._copy(chain, at, c)) for (_, at), c in self._copies.items()]

    def end_hosts(self, why: str, node_id: str | None = None) -> None:
        for host in self.hosts():
            if node_id in (None, host.node_id):
                host.lose(why)

    def progress(self, kind: Kind) -> tuple[int, int]:
        """The running requests' tokens that all its copies have, and the most that one lacks."""
        copies = [copy for (own, _), copy in self._copies.items() if own is kind]
        has, covered = partial(self._index.has, [copy.shard for copy in copies]), 0
        if copies and not any(copy.host.loss for copy in copies):
            hashes = (r.block_hashes.within(r.tokens, r.sent) for r in self._scheduler.running)
            covered = sum(self._scheduler.kv.copied(own, has) for own in hashes)
        behind = max((len(copy.shard.pending[Pool.MAIN]) for copy in copies), default=0)
        return BLOCK_TOKENS * covered, BLOCK_TOKENS * behind

    async def _copy(self, chain: Chain, place: Place, copy: _Copy) -> None:
        """One order at a time, and for at most half of the time. No step waits for any."""
        load, worker = chain.plan.stages[place[0]].load, chain.workers[place]
        link, timeout_s = self._settings.link, self._settings.stage_timeout
        source = KVSource(worker.client, chain.epoch)
        shards = [c.shard.receipt.shard for c in self._copies.values() if c.host is copy.host]
        state_bytes = load.state_bytes // max(1, chain.plan.pools.state_slots)
        sizes = [
            max(1, size) for size in (*(BLOCK_TOKENS * b for b in load.token_bytes), state_bytes)
        ]
        least_bytes: float = _MOST_BYTES if copy.host.node_id == worker.node_id else _FIRST_BYTES
        clock, most_bytes, has_shards = self._executor.clock, least_bytes, False
        await asyncio.wait([copy.host.prepared])
        while not (chain.fault.done() or copy.host.loss):
            most = [math.ceil(most_bytes / sizes[pool]) for pool in Pool]
            order = self._index.next_order(copy.shard, most)
            pool, count, rest_s = order.query.pool, len(order.query.blocks), _REST_S
            with contextlib.suppress(WorkerError):  # Heartbeats find out who is lost, if anyone.
                if count or order.dropped or not has_shards:
                    began, rest_s = clock.monotonic(), _RETRY_S
                    is_behind = sum(map(len, copy.shard.pending)) > count
                    await copy.host.client.call(CopyBlocks(order, shards, source, link, timeout_s))
                    self._index.complete(copy.shard, order)
                    took_s, has_shards = clock.monotonic() - began, True
                    rest_s = took_s if is_behind else max(took_s, _REST_S)
                    if count == most[pool]:
                        rate = count * sizes[pool] / max(took_s, 1e-3)
                        most_bytes = min(_MOST_BYTES, max(least_bytes, rate * _ORDER_S))
            await asyncio.sleep(min(rest_s, _MOST_REST_S))

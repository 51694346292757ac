"""Give a new chain the old one's KV: from workers that are alive, and from the others' mirrors."""

import asyncio
from functools import cached_property, partial
from operator import attrgetter

from cluster.engine.mirror_index import Shard
from cluster.engine.scheduler import Scheduler
from cluster.kv_messages import NO_KV, KVManifest, Pool
from cluster.plan.plan import Place
from cluster.plan.running.move_memory import blocks_beside
from cluster.runtime.control import helpers
from cluster.runtime.control.mirrors import Mirrors
from cluster.runtime.executor.base import StageError
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import ProcessHandle
from cluster.runtime.transport.messages import KVSource

_IDLE_S = 5  # Streams wait about this long, at most, for blocks that only the prefix cache holds.
_LOCAL_BYTES_PER_S = 1e9
_Sources = dict[Place, tuple[KVSource, Shard | None]]


class Handover:
    """Once it is made, the old chain must have no batch in flight."""

    def __init__(self, old: Chain, new: Chain, scheduler: Scheduler, mirrors: Mirrors) -> None:
        self._old, self._new, self._scheduler, self._mirrors = old, new, scheduler, mirrors

    def drop_what_has_no_room(self) -> None:
        """Before any session opens. Without the old pools, only the mirrors are left."""
        if self._room() <= 0:
            self._old.kv_holders.clear()

    async def free_changed_gpus(self) -> None:
        """They need the room for new weights, or for a pool of other layers."""
        keepers = self._keepers()
        ranks = [r for r in self._new.gpus_with_pools_of(self._old) if r.place not in keepers]
        if ranks:
            await self._new.offload_kv(self._old, ranks, self._everything)

    async def load(self) -> None:
        """Load the new chain. Any helper that stays silent for all that time is given up."""
        is_loading = True

        async def activity() -> object:
            return object() if is_loading else None

        checking = asyncio.create_task(helpers.check(self._helpers(), activity))
        try:
            await self._new.load()
            is_loading = False
            await self._new.unless_it_fails(checking)
        finally:
            checking.cancel()

    async def finish(self, has_room: bool = False) -> KVManifest:
        """Open the new chain, which has loaded. Returns what it has taken over."""
        old, new = self._old, self._new
        await self.free_changed_gpus()
        await new.size_pool(old)
        if new.plan.kv_blocks != old.plan.kv_blocks and (ranks := new.gpus_with_pools_of(old)):
            await new.offload_kv(old, ranks, self._everything)
        await new.open(old)
        sources, most_blocks = self._sources(), None if has_room else max(0, self._room())
        manifest = self._manifest(sources, new.plan.kv_blocks, most_blocks)
        if sources:
            by_layer = [
                [source for (stage, _), (source, _) in sources.items() if stage == part.stage]
                for part in old.plan.ranges
                for _ in range(part.start, part.end)
            ]
            await self._import(manifest, by_layer)
        return manifest

    async def _import(self, manifest: KVManifest, sources: list[list[KVSource]]) -> None:
        new, givers = self._new, self._helpers()

        def halt_if_one_is_lost() -> None:
            for giver in filter(attrgetter("loss"), givers):
                why = f"the process that had it on node {giver.node.address} is lost: {giver.loss}"
                new.halt(StageError(why, giver.node_id))

        for giver in givers:
            giver.listeners.append(halt_if_one_is_lost)
        try:
            with helpers.watching(givers, partial(helpers.kv_moved_by, new.workers.values())):
                await new.import_kv(manifest, sources)
        finally:
            for giver in givers:
                giver.listeners.remove(halt_if_one_is_lost)

    def _helpers(self) -> list[ProcessHandle]:
        """The processes that are needed only for their KV. A chain that serves needs its own."""
        old, holders = self._old, self._holders()
        if not old.fault.done() or not self._sources():
            return []
        copies = [self._mirrors.copy_of(place) for place in old.workers if place not in holders]
        givers: list[ProcessHandle] = [old.workers[place] for place in holders]
        givers += [copy.host for copy in copies if copy]
        return [one for one in dict.fromkeys(givers) if one not in self._new.workers.values()]

    @cached_property
    def _everything(self) -> KVManifest:
        return self._manifest(self._sources(), self._old.plan.kv_blocks, None)

    def _manifest(self, sources: _Sources, blocks: int, most_blocks: int | None) -> KVManifest:
        if not sources:
            return NO_KV
        shards, kv = [shard for _, shard in sources.values() if shard], self._scheduler.kv
        offloaded = self._old.offloaded and [set(kept.old) for kept in self._old.offloaded]

        def is_available(pool: Pool, block: int) -> bool:
            if offloaded and block not in offloaded[pool]:
                return False
            if block not in (prefixes := kv.pools[pool].prefixes):
                return not shards
            return not kv.mirrors.lacks(pool, prefixes.hash_of(block), shards)

        return self._scheduler.kv_manifest(blocks, is_available, most_blocks, self._most_idle())

    def _sources(self) -> _Sources:
        """For each old rank. If any has none, the others' KV is of no use."""
        sources, holders = _Sources(), self._holders()
        for place, worker in self._old.workers.items():
            if place in holders:
                sources[place] = KVSource(worker.client, self._old.epoch), None
            elif copy := self._mirrors.copy_of(place):
                sources[place] = KVSource(copy.host.client, copy.shard.number), copy.shard
            else:
                return {}
        return sources

    def _holders(self) -> list[Place]:
        return [place for place, worker in self._old.kv_holders.items() if not worker.loss]

    def _keepers(self) -> list[Place]:
        """The new ranks whose workers have just their KV already, and on the device."""
        old, new = self._old, self._new
        held = {old.workers[place]: old.holds(place) for place in self._holders()}
        return [
            place
            for place, worker in new.workers.items()
            if held.get(worker) == new.holds(place) and worker not in old.on_host
        ]

    def _staying(self) -> list[Place]:
        """Those that copy nothing."""
        return self._keepers() if self._new.plan.kv_blocks == self._old.plan.kv_blocks else []

    def _room(self) -> int:
        plans, touched = (self._old.plan, self._new.plan), self._scheduler.kv.main.touched
        return blocks_beside(*plans, self._holders(), self._staying(), touched)

    def _most_idle(self) -> int:
        plan, staying = self._new.plan, self._staying()
        is_local = len(plan.node_ids | self._old.plan.node_ids) == 1
        seconds = [
            plan.kv_bytes(stage, 1)
            / (_LOCAL_BYTES_PER_S if is_local else plan.stages[stage].device.node.link.bytes_per_s)
            for stage, rank in plan.places
            if (stage, rank) not in staying
        ]
        return int(_IDLE_S / max([*seconds, 1e-9]))

"""Give a new chain the old one's KV: each rank's from the first store that has it."""

import asyncio
from functools import partial

from cluster.engine.kv_manifest import choose
from cluster.engine.scheduler import Scheduler
from cluster.kv_messages import NO_KV, KVManifest, Pool
from cluster.plan.plan import Place
from cluster.plan.running.move_memory import blocks_beside
from cluster.runtime.control import helpers
from cluster.runtime.control.copies import Copies, Holding
from cluster.runtime.executor.base import StageError
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import ProcessHandle
from cluster.runtime.transport.messages import KVSource

_IDLE_S = 5  # Streams wait about this long, at most, for blocks that only the prefix cache holds.
_LOCAL_BYTES_PER_S = 1e9
_Holdings = dict[Place, Holding]


class Handover:
    """Once it is made, the old chain must have no batch in flight."""

    def __init__(self, old: Chain, new: Chain, scheduler: Scheduler, copies: Copies) -> None:
        self._old, self._new, self._scheduler, self._copies = old, new, scheduler, copies

    def drop_what_has_no_room(self) -> None:
        """Before any session opens. Without the old pools, only the copies are left."""
        if self._room() <= 0:
            self._old.kv_holders.clear()

    async def free_changed_gpus(self) -> None:
        """They need the room for new weights, or for a pool of other layers."""
        await self._offload(but_for=self._keepers())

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
        await self._offload(but_for=self._staying())
        await new.open(old)
        holdings, blocks = self._holdings(), new.plan.kv_blocks
        manifest = self._manifest(holdings, blocks, blocks if has_room else max(0, self._room()))
        by_layer = [
            [holding.source for (stage, _), holding in holdings.items() if stage == part.stage]
            for part in old.plan.ranges
            for _ in range(part.start, part.end)
        ]
        await self._import(manifest, by_layer)
        return manifest

    async def _import(self, manifest: KVManifest, sources: list[list[KVSource]]) -> None:
        new, givers = self._new, self._helpers()

        def halt_if_one_is_lost() -> None:
            if giver := next((one for one in givers if one.loss), None):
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
        givers = {holding.process: None for holding in self._holdings().values()}
        needed = self._new.workers.values() if self._old.fault.done() else givers
        return [giver for giver in givers if giver not in needed]

    async def _offload(self, but_for: list[Place]) -> None:
        old, new, blocks = self._old, self._new, self._old.plan.kv_blocks
        if ranks := [rank for rank in new.gpus_with_pools_of(old) if rank.place not in but_for]:
            await new.offload_kv(old, ranks, self._manifest(self._holdings(), blocks, blocks))

    def _manifest(self, holdings: _Holdings, blocks: int, most_blocks: int) -> KVManifest:
        def has(pool: Pool, block_hash: bytes) -> bool:
            return all(holding.has(pool, block_hash) for holding in holdings.values())

        own, sizes = self._scheduler, (blocks, most_blocks, self._most_idle())
        return choose(own.kv, own.running, own.waiting, has, *sizes) if holdings else NO_KV

    def _holdings(self) -> _Holdings:
        """For each old rank. If any has none, the others' KV is of no use."""
        found = {p: self._in_pool(p) or self._copies.find(p) for p in self._old.workers}
        holdings = {place: holding for place, holding in found.items() if holding}
        return holdings if len(holdings) == len(found) else {}

    def _in_pool(self, place: Place) -> Holding | None:
        if place not in self._holders():
            return None
        worker, kept = self._old.workers[place], self._old.offloaded
        source = KVSource(worker.client, self._old.epoch)
        return Holding(worker, source, lambda pool, one: not kept or one in kept[pool])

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

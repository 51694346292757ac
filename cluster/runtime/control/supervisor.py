"""Which chain serves, and the steps of replacing it that recoveries and moves share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from cluster.config import PipelineSettings
from cluster.errors import CapacityError, PipelineError
from cluster.kv_messages import NO_KV, KVManifest
from cluster.plan.nodes import Node, allowed
from cluster.plan.plan import Plan
from cluster.plan.running.degraded import best_effort, labelled
from cluster.plan.running.replan import replan
from cluster.runtime.control import helpers, node_memory
from cluster.runtime.control.copies import Copies
from cluster.runtime.control.handover import Handover
from cluster.runtime.control.silence import Silence
from cluster.runtime.control.status import Status
from cluster.runtime.engine_loop import EngineLoop, Spawn
from cluster.runtime.executor.base import Executor, StageError
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.chain_config import NodePair
from cluster.runtime.executor.worker_pool import WorkerPool
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes.registry import NodeRegistry
from cluster.runtime.nodes.shard_map import ShardMap
from cluster.runtime.transport.calls import EndSessions

# A new spare takes a core for seconds, so streams that have paused, and their replays, go first.
_SETTLE_S, _REPLAY_S = 1, 10


class HandoverError(PipelineError):
    """A chain started, but could not copy in the KV. That need not be its nodes' fault."""


class Supervisor:
    def __init__(
        self,
        executor: Executor,
        model: ModelInfo,
        settings: PipelineSettings,
        nodes: Sequence[Node],
        engine_loop: EngineLoop,
        status: Status,
        spawn: Spawn,
    ) -> None:
        self.executor, self.clock, self.model = executor, executor.clock, model
        self.settings = settings  # A repartition changes their split.
        self.engine_loop, self.status = engine_loop, status
        self.registry = NodeRegistry(executor.cluster, self.clock, settings.cluster, nodes)
        self.pool = WorkerPool(executor, settings.cluster, model.trace, self.registry.upgraded)
        self.copies = Copies(executor, settings.cluster, engine_loop.scheduler, spawn)
        self.silence = Silence(executor.cluster, self.registry)
        self.usual: Plan | None = None  # The latest plan that served and was not degraded.
        self.chosen: Plan  # The latest that no loss or drain forced on it.
        self._active_since = 0.0
        self.chain: Chain | None = None  # The one that serves, or last did.
        self.next: Chain | None = None  # The one that is starting.
        self.down_since: float | None = None
        self.changing = asyncio.Lock()  # One recovery or move at a time.
        self._epoch = 0
        self._without_nccl: set[NodePair] = set()  # So that no recovery waits for that trial again.

    @property
    def serving(self) -> Chain:
        assert self.chain
        return self.chain

    async def watch_machines(self) -> None:
        """Those for which streams wait. A first start or a move can sit out a longer silence."""

        def needed() -> set[str]:
            if self.down_since is not None:
                return self.pool.node_ids | self.registry.offered
            return self.chain.plan.node_ids if self.chain else set()

        await self.silence.watch(needed, lambda: [*self.pool.workers, *self.copies.hosts()])

    def size_for(self, plan: Plan, settings: PipelineSettings) -> None:
        """The first plan sets how many requests may run, and the pools. Later ones keep both."""
        self.settings = settings.updated(max_num_seqs=plan.max_seqs)
        scheduler = self.engine_loop.scheduler
        scheduler.max_running, scheduler.pools = plan.max_seqs, plan.pools

    async def start(
        self, plan: Plan, report: Callable[[str], None], also: Callable[[Chain], Awaitable[None]]
    ) -> None:
        """`also` loads whatever else runs on the chain's nodes, at the same time."""
        report("placing the stages")
        chain = await self.new_chain(plan, exclusive=True)
        self.pool.retain(plan, chain.workers)  # So that spares start while the stages do.
        self.copies.start_hosts(plan)
        report("loading the stages")
        await asyncio.gather(_load(chain), also(chain))
        report("warming up")
        await self._open_first(chain)

    async def _open_first(self, chain: Chain) -> None:
        await chain.size_pool()
        await chain.open()
        self.chosen = chain.plan
        self.activate(chain)

    async def rebuild(self, plan: Plan, keeps_kv: bool = True) -> KVManifest:
        """Start a chain while none is serving. Returns the KV that it has taken over."""
        new = await self.new_chain(plan, exclusive=True)
        if not (old := self.chain):
            await _load(new)
            await self._open_first(new)
            return NO_KV
        handover = self.handover(new)
        if not keeps_kv:
            old.kv_holders.clear()
            self.copies.end_hosts("its KV was given up")
        handover.drop_what_has_no_room()
        await new.open_sessions(old if old.kv_holders else None)
        await handover.free_changed_gpus()
        await handover.load()
        try:
            manifest = await handover.finish()
        except StageError as error:
            if not new.is_open:
                raise
            await helpers.check(self.copies.hosts())
            raise HandoverError(f"the KV could not be restored: {error}") from error
        self.activate(new, manifest)
        return manifest

    def handover(self, new: Chain) -> Handover:
        return Handover(self.serving, new, self.engine_loop.scheduler, self.copies)

    async def new_chain(self, plan: Plan, exclusive: bool) -> Chain:
        assert plan.pools == self.engine_loop.scheduler.pools, "the pools' ids must stay valid"
        workers = await self.pool.assign(plan, exclusive)
        self._epoch += 1
        source = self.model.source
        self.next = Chain(
            self.executor, self._epoch, source, plan, self.settings, workers, self._without_nccl
        )
        return self.next

    def activate(self, chain: Chain, moved: KVManifest = NO_KV) -> None:
        self.silence.give_up()
        is_resuming = not self.chain and self.down_since is not None
        self.chain, self.next, self.down_since = chain, None, None
        self._active_since = self.clock.monotonic()
        self.engine_loop.attach(chain, moved)
        if not is_resuming:  # There the stores would all be new, so they wait with the spares.
            self.copies.follow(chain)
        self.usual = self.usual if chain.plan.degraded else chain.plan
        for pair, detail in chain.fallbacks.items():
            self._without_nccl.add(pair)
            self.status.record("link_fallback", detail)
        self.clean_up()

    def set_ready(self) -> None:
        if why := self.serving.plan.degraded:
            self.status.record("degraded", why)
        self.status.set("ready", why and f"degraded until a node returns: {why}")

    def abandon_next(self) -> Chain | None:
        """Halt and return the chain that was starting, if there is one."""
        chain, self.next = self.next, None
        if chain:
            chain.halt(PipelineError("its start was given up"))
        return chain

    def clean_up(self) -> None:
        """End every worker and session, but for the serving chain's and the spares."""
        self.pool.retain(self.serving.plan, self.serving.workers, refill=False)
        for worker in self.pool.workers:
            worker.client.tell(EndSessions(self._epoch, keep=self.serving.epoch))

    def replace_spares_and_stores(self) -> None:
        is_replaying = any(request.unsent > 1 for request in self.engine_loop.scheduler.running)
        wait_s = _REPLAY_S if is_replaying else _SETTLE_S
        has_settled = self.clock.monotonic() - self._active_since >= wait_s
        if has_settled and not self.changing.locked() and not self.serving.fault.done():
            self.pool.retain(self.serving.plan, self.serving.workers)
            self.copies.follow(self.serving)

    def labelled(self, plan: Plan) -> Plan:
        needs_gpus = self.settings.cluster.device == "cuda"
        return labelled(plan, self.usual or (None if needs_gpus else plan))

    async def usable_nodes(self, settings: PipelineSettings | None = None) -> list[Node]:
        nodes = allowed(await self.registry.usable(self.pool.node_ids), settings or self.settings)
        ours = self.pool.workers, self.copies.hosts(), self.model.description.draft_bytes
        return await node_memory.as_now(nodes, *ours)

    async def shard_map(self, nodes: Sequence[Node]) -> ShardMap | None:
        """Looked up afresh each time, since someone may copy a missing folder to a node."""
        if not (self.model.has_local_shards and nodes):
            return None
        timeout_s = self.settings.cluster.stage_timeout
        ranks = await self.executor.cluster.rank_folders(self.model.source, nodes, timeout_s)
        return ShardMap.unless_complete(self.model, ranks)

    async def fallback_plans(self, plan: Plan, may_degrade: bool = True) -> list[Plan]:
        """`plan` itself, or the smallest changes to it that avoid the unavailable nodes."""
        suspects = self.registry.suspects
        if not (plan.node_ids & set(suspects) or await self.registry.unavailable(plan.node_ids)):
            return [plan]
        planner = best_effort if may_degrade else replan
        propose = partial(planner, self.model.description, plan, settings=self.settings)
        return await self.plans_on(await self.usable_nodes(), propose, self.settings)

    async def plans_on(
        self,
        nodes: Sequence[Node],
        propose: Callable[[Sequence[Node]], Plan],
        settings: PipelineSettings,
    ) -> list[Plan]:
        """Those that avoid suspect nodes come first, unless degraded. With none, it raises."""
        suspects, shard_map = self.registry.suspects, await self.shard_map(nodes)

        def without(avoided: Sequence[str]) -> Plan:
            rest = [node for node in nodes if node.id not in avoided]
            found = shard_map.plan(propose, rest, settings) if shard_map else propose(rest)
            return self.labelled(found)

        plans = [await self.executor.run_blocking(without, ())]
        for avoided in [suspects, *([node_id] for node_id in suspects)] if suspects else ():
            with contextlib.suppress(CapacityError):
                plans.insert(-1, await self.executor.run_blocking(without, avoided))
        return sorted(plans, key=lambda found: bool(found.degraded))

    def close(self) -> None:
        for chain in filter(None, (self.chain, self.next)):
            chain.halt(PipelineError("the pipeline was closed"))
        self.pool.close()
        self.silence.give_up()
        self.copies.end_hosts("the pipeline was closed")
        self.registry.close()


async def _load(chain: Chain) -> None:
    await chain.open_sessions()
    await chain.load()

"""Which chain serves, and the steps of replacing it that recoveries and moves share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from cluster.config import PipelineSettings
from cluster.engine.kv_cache import KVManifest
from cluster.errors import CapacityError, PipelineError
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import allowed
from cluster.plan.replan import replan
from cluster.runtime.control.status import Status
from cluster.runtime.engine_loop import EngineLoop
from cluster.runtime.executor.base import Executor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.chain_config import NodePair
from cluster.runtime.executor.worker_pool import WorkerPool
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes.registry import NodeRegistry
from cluster.runtime.nodes.shard_map import ShardMap


class Supervisor:
    def __init__(
        self,
        executor: Executor,
        model: ModelInfo,
        settings: PipelineSettings,
        nodes: Sequence[Node],
        engine_loop: EngineLoop,
        status: Status,
    ) -> None:
        self.executor, self.clock, self.model = executor, executor.clock, model
        self.settings = settings  # A repartition changes their split.
        self.engine_loop, self.status = engine_loop, status
        self.registry = NodeRegistry(executor.cluster, self.clock, settings.cluster, nodes)
        self.pool = WorkerPool(executor, settings.cluster)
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

    async def start(
        self, plan: Plan, report: Callable[[str], None], also: Callable[[Chain], Awaitable[None]]
    ) -> None:
        """`also` loads whatever else runs on the chain's nodes, at the same time."""
        report("placing the stages")
        chain = await self.new_chain(plan, exclusive=True)
        self.pool.retain(plan, chain.workers)  # So that spares start while the stages do.
        report("loading the stages")
        await asyncio.gather(chain.load(), also(chain))
        report("warming up")
        await chain.open()
        self.activate(chain)

    async def rebuild(self, plan: Plan) -> None:
        """Start a chain while none is serving."""
        chain = await self.new_chain(plan, exclusive=True)
        await chain.load()
        await chain.open()
        self.activate(chain)

    async def new_chain(self, plan: Plan, exclusive: bool) -> Chain:
        workers = await self.pool.assign(plan, exclusive)
        self._epoch += 1
        source = self.model.source
        self.next = Chain(
            self.executor, self._epoch, source, plan, self.settings, workers, self._without_nccl
        )
        return self.next

    def activate(self, chain: Chain, moved: KVManifest | None = None) -> None:
        self.chain, self.next, self.down_since = chain, None, None
        self.engine_loop.attach(chain, moved)
        for pair, detail in chain.fallbacks.items():
            self._without_nccl.add(pair)
            self.status.record("link_fallback", detail)
        self.clean_up()

    def abandon_next(self) -> Chain | None:
        """Halt and return the chain that was starting, if there is one."""
        chain, self.next = self.next, None
        if chain:
            chain.halt(PipelineError("its start was given up"))
        return chain

    def clean_up(self) -> None:
        """End every worker and session, but for the serving chain's and the spares."""
        self.pool.retain(self.serving.plan, self.serving.workers)
        for worker in self.pool.workers:
            worker.client.end_sessions(self._epoch, keep=self.serving.epoch)

    def replace_lost_spares(self) -> None:
        if not self.changing.locked() and not self.serving.fault.done():
            self.pool.retain(self.serving.plan, self.serving.workers)

    async def usable_nodes(self, timed: bool = False) -> list[Node]:
        return allowed(await self.registry.usable(self.pool.node_ids, timed), self.settings)

    async def shard_map(self, nodes: Sequence[Node]) -> ShardMap | None:
        """Looked up afresh each time, since someone may copy a missing folder to a node."""
        if not (self.model.has_local_shards and nodes):
            return None
        timeout_s = self.settings.cluster.stage_timeout
        ranks = await self.executor.cluster.rank_folders(self.model.source, nodes, timeout_s)
        return ShardMap.unless_complete(self.model, ranks)

    async def fallback_plans(self, plan: Plan) -> list[Plan]:
        """`plan` itself, or the smallest changes to it that avoid the unavailable nodes.

        Plans that avoid suspect nodes too come first. If there is no plan at all, it raises.
        """
        suspects = self.registry.suspects
        if not (plan.node_ids & set(suspects) or await self.registry.unavailable(plan.node_ids)):
            return [plan]
        nodes = await self.usable_nodes()
        shard_map = await self.shard_map(nodes)
        propose = partial(replan, self.model.description, plan, settings=self.settings)

        def without(avoided: Sequence[str]) -> Plan:
            rest = [node for node in nodes if node.id not in avoided]
            return shard_map.plan(propose, rest, self.settings) if shard_map else propose(rest)

        plans = [await self.executor.run_blocking(without, ())]
        for avoided in [suspects, *([node_id] for node_id in suspects)] if suspects else ():
            with contextlib.suppress(CapacityError):
                plans.insert(-1, await self.executor.run_blocking(without, avoided))
        return plans

    def close(self) -> None:
        for chain in filter(None, (self.chain, self.next)):
            chain.halt(PipelineError("the pipeline was closed"))
        self.pool.close()
        self.registry.close()

"""Which chain serves, and the steps of replacing it that recoveries and moves share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from cluster.config import Settings
from cluster.errors import CapacityError, PipelineError
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import allowed
from cluster.plan.replan import replan
from cluster.runtime.control.status import Status
from cluster.runtime.engine_loop import EngineLoop
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_pool import WorkerPool
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes.registry import NodeRegistry
from cluster.runtime.nodes.shard_map import ShardMap


class Supervisor:
    """`terms` are the settings that the split should meet."""

    def __init__(
        self,
        model: ModelInfo,
        terms: Settings,
        registry: NodeRegistry,
        engine_loop: EngineLoop,
        status: Status,
    ) -> None:
        self.model, self.terms, self.registry = model, terms, registry
        self.engine_loop, self.status, self.pool = engine_loop, status, WorkerPool(terms)
        self.chain: Chain | None = None  # The one that serves, or last did.
        self.next: Chain | None = None  # The one that is starting.
        self.down_since: float | None = None
        self.changing = asyncio.Lock()  # One recovery or move at a time.
        self._epoch = 0

    @property
    def serving(self) -> Chain:
        assert self.chain
        return self.chain

    async def start(
        self, plan: Plan, report: Callable[[str], None], beside: Callable[[Chain], Awaitable[None]]
    ) -> None:
        """`beside` is whatever else loads on the chain's nodes."""
        report("placing the stages")
        chain = await self.hire(plan, alone=True)
        self.pool.settle(plan, chain.staff)  # Spares get ready while the stages do.
        report("loading the stages")
        await asyncio.gather(chain.load(), beside(chain))
        report("warming up")
        await chain.open()
        self.adopt(chain)

    async def rebuild(self, plan: Plan) -> None:
        """With no chain serving."""
        chain = await self.hire(plan, alone=True)
        await chain.load()
        await chain.open()
        self.adopt(chain)

    async def hire(self, plan: Plan, alone: bool) -> Chain:
        staff = await self.pool.hire(plan, alone)
        self._epoch += 1
        self.next = Chain(self._epoch, self.model.source, plan, self.terms, staff)
        return self.next

    def adopt(self, chain: Chain, moved: Sequence[int] = ()) -> None:
        self.chain, self.next, self.down_since = chain, None, None
        self.engine_loop.attach(chain, moved)
        self.clear_away()

    def abandon(self) -> Chain | None:
        """Give up on the chain that was starting, if there is one."""
        chain, self.next = self.next, None
        if chain:
            chain.halt(PipelineError("its start was given up"))
        return chain

    def clear_away(self) -> None:
        """Leave nothing but the chain that serves, and spares."""
        self.pool.settle(self.serving.plan, self.serving.staff)
        for worker in self.pool.workers:
            worker.actor.end.remote(self._epoch, self.serving.epoch)

    def replace_lost_spares(self) -> None:
        if not self.changing.locked() and not self.serving.fault.done():
            self.pool.settle(self.serving.plan, self.serving.staff)

    async def nodes(self, timed: bool = False) -> list[Node]:
        return allowed(await self.registry.usable(self.pool.node_ids, timed), self.terms)

    async def shard_map(self, nodes: Sequence[Node]) -> ShardMap | None:
        """Looked up afresh each time, since someone may copy a missing folder to a node."""
        patience_s = self.terms.stage_timeout
        return await asyncio.to_thread(ShardMap.scattered, self.model, nodes, patience_s)

    async def plans_around(self, plan: Plan) -> list[Plan]:
        """`plan`, or the least changes to it that avoid the nodes that cannot be used.

        Those that avoid shunned nodes too come first. With no plan at all, it raises.
        """
        shunned = self.registry.shunned
        if not (plan.node_ids & set(shunned) or await self.registry.absences(plan.node_ids)):
            return [plan]
        nodes = await self.nodes()
        shard_map = await self.shard_map(nodes)
        propose = partial(replan, self.model.description, plan, settings=self.terms)

        def without(avoided: Sequence[str]) -> Plan:
            rest = [node for node in nodes if node.id not in avoided]
            return shard_map.plan(propose, rest, self.terms) if shard_map else propose(rest)

        plans = [await asyncio.to_thread(without, ())]
        for avoided in [shunned, *([node_id] for node_id in shunned)] if shunned else ():
            with contextlib.suppress(CapacityError):
                plans.insert(-1, await asyncio.to_thread(without, avoided))
        return plans

    def close(self) -> None:
        for chain in filter(None, (self.chain, self.next)):
            chain.halt(PipelineError("the pipeline was closed"))
        self.pool.close()

"""Move layers when asked, off a node that is draining, and out of a degraded split."""

import asyncio
import contextlib
from collections.abc import Mapping

from cluster.errors import CapacityError, PipelineError, StagecoachError, one_line
from cluster.plan.choosing.planner import check_settings
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.running import replan
from cluster.plan.running.degraded import layers_on_cpus
from cluster.runtime.control import choices
from cluster.runtime.control.migration import Proposal, move
from cluster.runtime.control.ratings import Ratings
from cluster.runtime.control.supervisor import Supervisor

_WATCH_S, _RETRY_S = 2.0, 5.0


class Rebalancer:
    def __init__(self, supervisor: Supervisor, ratings: Ratings) -> None:
        self._supervisor, self._status, self._ratings = supervisor, supervisor.status, ratings
        self._registry, self._executor = supervisor.registry, supervisor.executor
        self._model = supervisor.model.description
        self._in_vain: tuple[list[Node], Plan] | None = None  # So as not to plan that again.

    async def repartition(self, split: Mapping[str, object]) -> None:
        """`split` has settings such as `layers`. They also bind later automatic moves."""
        supervisor, settings = self._supervisor, None

        async def propose() -> Proposal | None:
            nonlocal settings
            current = supervisor.serving.plan
            settings = replan.with_split(supervisor.settings, current, split)
            check_settings(self._model, settings)
            nodes = await supervisor.usable_nodes(settings)
            if len(nodes) > 1 and not settings.split.has_cuts:
                await self._ratings.time(nodes)
                nodes = await supervisor.usable_nodes(settings)
            nodes, stay = self._ratings.rated(nodes), "nodes" not in split
            plan = await self._executor.run_blocking(
                replan.resplit, self._model, current, nodes, settings, stay
            )
            return None if plan.is_like(current) else Proposal(plan, "repartition")

        await move(supervisor, propose)
        supervisor.settings = settings or supervisor.settings
        supervisor.chosen = supervisor.serving.plan

    async def drain(self, selector: str, undo: bool = False) -> None:
        drained = self._registry.drained
        nodes = {node.id: node.address for node in await self._registry.find(selector)}
        to_forget = nodes.keys() if undo else nodes.keys() - drained.keys()
        try:
            if not undo:
                drained |= nodes
                # Unlike a node that is being taken away, this one can stay if it is needed.
                await move(self._supervisor, lambda: self._avoid_unavailable_nodes(False))
                to_forget = set()
        finally:
            for node_id in to_forget:
                drained.pop(node_id, None)

    async def watch_nodes(self) -> None:
        """Leave any node that the cluster is draining, and end a degraded split when it can.

        Also replace lost spares and stores, and list idle nodes.
        """
        while True:
            await asyncio.sleep(_WATCH_S)
            self._supervisor.replace_spares_and_stores()
            await self._registry.find_idle()
            try:
                await self._leave_draining_nodes()
                if self._status.state == "ready" and self._supervisor.serving.plan.degraded:
                    await move(self._supervisor, self._less_degraded_plan)
            except StagecoachError as error:
                self._status.record("move_failed", one_line(error))
                await asyncio.sleep(_RETRY_S)

    async def _leave_draining_nodes(self) -> None:
        cluster = self._executor.cluster
        draining = await cluster.draining()
        if self._status.state == "ready" and (
            ours := self._supervisor.serving.plan.node_ids & draining
        ):
            try:
                await move(self._supervisor, self._avoid_unavailable_nodes)
            except CapacityError as error:
                await cluster.refuse_drain(ours, one_line(error))
                raise

    async def _avoid_unavailable_nodes(self, may_degrade: bool = True) -> Proposal | None:
        current = self._supervisor.serving.plan
        if not (reason := ", ".join(await self._registry.unavailable_in(current))):
            return None
        try:
            plans = await self._supervisor.fallback_plans(current, may_degrade)
        except CapacityError as error:
            raise CapacityError(f"{reason}, but its layers have nowhere to go: {error}") from error
        return Proposal(plans[0], reason)

    async def _less_degraded_plan(self) -> Proposal | None:
        current, ratings = self._supervisor.serving.plan, self._ratings
        with contextlib.suppress(PipelineError):  # The cluster is asked again soon.
            await ratings.refresh(await ratings.nodes())
            nodes = await ratings.nodes()
            if not current.degraded or (nodes, current) == self._in_vain:
                return None
            pages = any(stage.paged_bytes for stage in current.stages)
            for plan in await choices.best_plans(self._supervisor, nodes):
                if pages or layers_on_cpus(plan) < layers_on_cpus(current):
                    return Proposal(self._supervisor.labelled(plan), "there is room again")
            self._in_vain = None if self._supervisor.model.has_local_shards else (nodes, current)
        return None

"""Decide where layers should go: when asked, when a node is draining, or for a lasting gain."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from cluster.errors import CapacityError, ConfigError, StagecoachError, one_line
from cluster.plan import replan
from cluster.plan.balance import DecodeWindow, NodeSlowdowns, gain
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import allowed, check_settings, nodes_of_replica
from cluster.runtime.control.migration import move
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.nodes import survey

_WATCH_S, _RETRY_S = 2.0, 5.0
_SETBACKS = StagecoachError, ray.exceptions.RayError
_LARGE_GAIN = 1.3
_LOOKS = 4  # A gain must be seen this many times more, over `rebalance_after`.


class Rebalancer:
    def __init__(self, supervisor: Supervisor, replica: int) -> None:
        self._supervisor, self._status, self._replica = supervisor, supervisor.status, replica
        self._model = supervisor.model.description
        self._slowdowns = NodeSlowdowns(self._model, supervisor.terms)

    async def repartition(self, split: Mapping[str, Any]) -> None:
        """`split` has settings such as `layers`. They also bind later automatic moves."""
        supervisor, terms = self._supervisor, None

        async def propose() -> tuple[Plan, str] | None:
            nonlocal terms
            current = supervisor.serving.plan
            terms = replan.with_split(supervisor.terms, current, split)
            check_settings(self._model, terms)
            nodes = allowed(await supervisor.registry.usable(supervisor.pool.node_ids), terms)
            nodes, keep = self._slowdowns.slowed(nodes), "nodes" not in split
            plan = await asyncio.to_thread(replan.resplit, self._model, current, nodes, terms, keep)
            return None if plan.is_like(current) else (plan, "repartition")

        await move(supervisor, propose)
        supervisor.terms = terms or supervisor.terms

    async def drain(self, selector: str, undo: bool = False) -> None:
        registry = self._supervisor.registry
        nodes = {node.id: node.address for node in await registry.find(selector)}
        added = nodes.keys() - registry.drained.keys()
        try:
            if not undo:
                registry.drained |= nodes
                await move(self._supervisor, self._way_out)
                added = set()
        finally:
            for node_id in nodes if undo else added:
                registry.drained.pop(node_id, None)

    async def watch_nodes(self) -> None:
        """Leave a node that Ray is draining, and keep the spares up to strength."""
        while True:
            await asyncio.sleep(_WATCH_S)
            self._supervisor.replace_lost_spares()
            plan = self._supervisor.serving.plan
            try:
                draining = await asyncio.to_thread(survey.draining)
                if self._status.state == "ready" and plan.node_ids & draining:
                    await move(self._supervisor, self._way_out)
            except _SETBACKS as error:
                self._status.record("move_failed", one_line(error))
                await asyncio.sleep(_RETRY_S)

    async def rebalance(self) -> None:
        looks = 0
        while True:
            chain = self._supervisor.serving
            await asyncio.sleep(self._supervisor.terms.rebalance_after / _LOOKS)
            window, self._supervisor.engine_loop.window = (
                self._supervisor.engine_loop.window,
                DecodeWindow(),
            )
            if chain is not self._supervisor.serving or self._status.state != "ready":
                looks = 0
                continue
            self._slowdowns.observe(chain.plan, window, time.monotonic())
            with contextlib.suppress(*_SETBACKS):  # A move that fails is in the journal.
                looks = looks + 1 if await self._better_plan() else 0
                if looks > _LOOKS:
                    looks = 0
                    await move(self._supervisor, self._better_plan)

    async def _way_out(self) -> tuple[Plan, str] | None:
        current = self._supervisor.serving.plan
        if not (why := ", ".join(await self._supervisor.registry.absent_from(current))):
            return None
        try:
            return (await self._supervisor.plans_around(current))[0], why
        except CapacityError as error:
            raise CapacityError(f"{why}, but its layers have nowhere to go: {error}") from error

    async def _better_plan(self) -> tuple[Plan, str] | None:
        supervisor, current = self._supervisor, self._supervisor.serving.plan
        everything = await asyncio.to_thread(survey.all_nodes, supervisor.terms.device != "cpu")
        if len(everything) == 1:
            return None
        ours = {node.id for node in nodes_of_replica(everything, supervisor.terms, self._replica)}
        ours = (ours - set(supervisor.registry.shunned)) | current.node_ids
        nodes = self._slowdowns.slowed(
            [n for n in await supervisor.nodes(timed=True) if n.id in ours]
        )
        try:
            plan = await asyncio.to_thread(replan.as_asked, self._model, nodes, supervisor.terms)
        except (CapacityError, ConfigError):
            return None
        if not (why := self._merit_of(plan, nodes)):
            return None
        shard_map = await supervisor.shard_map(nodes)
        return None if shard_map and not shard_map.can_load(plan) else (plan, why)

    def _merit_of(self, plan: Plan, nodes: Sequence[Node]) -> str | None:
        current, terms = self._supervisor.serving.plan, self._supervisor.terms
        if replan.falls_short(current, terms) and not replan.falls_short(plan, terms):
            return "the split that was asked for fits again"
        if plan.is_like(current) or not current.node_ids <= {node.id for node in nodes}:
            return None
        ratio = gain(self._model, terms, current, plan, nodes)
        return f"steps should be {ratio:.1f} times as fast" if ratio >= _LARGE_GAIN else None

"""Decide where layers should go: when asked, when a node is draining, or for a lasting gain."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from cluster.errors import CapacityError, ConfigError, StagecoachError, one_line
from cluster.plan import replan
from cluster.plan.balance import Pace, Window, gain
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


class Dispatcher:
    def __init__(self, boss: Supervisor, replica: int) -> None:
        self._boss, self._journal, self._replica = boss, boss.journal, replica
        self._model = boss.model.description
        self._pace = Pace(self._model, boss.terms)

    async def repartition(self, split: Mapping[str, Any]) -> None:
        """`split` has settings such as `layers`. They also bind later automatic moves."""
        boss, terms = self._boss, None

        async def propose() -> tuple[Plan, str] | None:
            nonlocal terms
            current = boss.serving.plan
            terms = replan.with_split(boss.terms, current, split)
            check_settings(self._model, terms)
            nodes = allowed(await boss.roster.usable(boss.crew.node_ids), terms)
            nodes, keep = self._pace.slowed(nodes), "nodes" not in split
            plan = await asyncio.to_thread(replan.resplit, self._model, current, nodes, terms, keep)
            return None if plan.is_like(current) else (plan, "repartition")

        await move(boss, propose)
        boss.terms = terms or boss.terms

    async def drain(self, selector: str, undo: bool = False) -> None:
        roster = self._boss.roster
        nodes = {node.id: node.address for node in await roster.find(selector)}
        added = nodes.keys() - roster.drained.keys()
        try:
            if not undo:
                roster.drained |= nodes
                await move(self._boss, self._way_out)
                added = set()
        finally:
            for node_id in nodes if undo else added:
                roster.drained.pop(node_id, None)

    async def watch_nodes(self) -> None:
        """Leave a node that Ray is draining, and keep the spares up to strength."""
        while True:
            await asyncio.sleep(_WATCH_S)
            self._boss.replace_lost_spares()
            plan = self._boss.serving.plan
            try:
                draining = await asyncio.to_thread(survey.draining)
                if self._journal.state == "ready" and plan.node_ids & draining:
                    await move(self._boss, self._way_out)
            except _SETBACKS as error:
                self._journal.record("move_failed", one_line(error))
                await asyncio.sleep(_RETRY_S)

    async def rebalance(self) -> None:
        looks = 0
        while True:
            chain = self._boss.serving
            await asyncio.sleep(self._boss.terms.rebalance_after / _LOOKS)
            window, self._boss.driver.window = self._boss.driver.window, Window()
            if chain is not self._boss.serving or self._journal.state != "ready":
                looks = 0
                continue
            self._pace.observe(chain.plan, window, time.monotonic())
            with contextlib.suppress(*_SETBACKS):  # A move that fails is in the journal.
                looks = looks + 1 if await self._better_plan() else 0
                if looks > _LOOKS:
                    looks = 0
                    await move(self._boss, self._better_plan)

    async def _way_out(self) -> tuple[Plan, str] | None:
        current = self._boss.serving.plan
        if not (why := ", ".join(await self._boss.roster.absent_from(current))):
            return None
        try:
            return (await self._boss.plans_around(current))[0], why
        except CapacityError as error:
            raise CapacityError(f"{why}, but its layers have nowhere to go: {error}") from error

    async def _better_plan(self) -> tuple[Plan, str] | None:
        boss, current = self._boss, self._boss.serving.plan
        everything = await asyncio.to_thread(survey.all_nodes, boss.terms.device != "cpu")
        if len(everything) == 1:
            return None
        ours = {node.id for node in nodes_of_replica(everything, boss.terms, self._replica)}
        ours = (ours - set(boss.roster.shunned)) | current.node_ids
        nodes = self._pace.slowed([n for n in await boss.nodes(timed=True) if n.id in ours])
        try:
            plan = await asyncio.to_thread(replan.as_asked, self._model, nodes, boss.terms)
        except (CapacityError, ConfigError):
            return None
        if not (why := self._merit_of(plan, nodes)):
            return None
        shard_map = await boss.shard_map(nodes)
        return None if shard_map and not shard_map.can_load(plan) else (plan, why)

    def _merit_of(self, plan: Plan, nodes: Sequence[Node]) -> str | None:
        current, terms = self._boss.serving.plan, self._boss.terms
        if replan.falls_short(current, terms) and not replan.falls_short(plan, terms):
            return "the split that was asked for fits again"
        if plan.is_like(current) or not current.node_ids <= {node.id for node in nodes}:
            return None
        ratio = gain(self._model, terms, current, plan, nodes)
        return f"steps should be {ratio:.1f} times as fast" if ratio >= _LARGE_GAIN else None

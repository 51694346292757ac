"""After a fault, try one plan after another until a chain serves again."""

import asyncio
import time
from collections import Counter

import ray

from cluster.errors import StagecoachError, one_line
from cluster.plan.plan import Plan
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_pool import StageError
from cluster.runtime.nodes.registry import DEAD, SILENT

_TICK_S = 1.0
_MOST_TICKS = 30  # Between two starts. Each may cost every node a new process.
_DEATHS_TO_SHUN = 3  # On one node, in one recovery.


async def supervise(boss: Supervisor) -> None:
    while True:
        chain = boss.serving
        await asyncio.wait([chain.fault])
        async with boss.changing:
            if chain is boss.chain:  # Otherwise a move replaced it.
                await _Recovery(boss, chain).run()


class _Recovery:
    def __init__(self, boss: Supervisor, old: Chain) -> None:
        self._boss, self._old, self._journal = boss, old, boss.journal
        self._began = boss.down_since = boss.down_since or time.monotonic()
        self._cause = one_line(old.fault.result())
        self._deaths, self._starts = Counter[str](), 0
        self._tried: list[Plan] = []

    async def run(self) -> None:
        boss, journal, missing = self._boss, self._journal, ""
        boss.driver.detach(
            self._cause if isinstance(self._old.fault.result(), StageError) else None
        )
        journal.set("recovering", self._cause)
        self._cause = "; ".join(map(one_line, await self._roll_call(self._old))) or self._cause
        journal.record("lost", self._cause)
        while boss.chain is self._old:
            starts = self._starts
            try:
                plan = await self._next_plan()
                earlier = f" (the last try failed: {missing})" * bool(missing)
                journal.set("recovering", f"{self._cause}; loading {plan.summary()}{earlier}")
                await boss.rebuild(plan)
            except (StagecoachError, ray.exceptions.RayError) as error:
                missing = await self._learn_from(error)
                await self._wait(missing, 1 if starts == self._starts else 2**starts - 1)
        engine, took_s = boss.driver.engine, time.monotonic() - self._began
        requests = f"{len(engine.running) + len(engine.waiting)} open requests"
        journal.record("recovered", f"{plan.summary()} in {took_s:.1f} s, with {requests}")
        journal.set("ready")

    async def _next_plan(self) -> Plan:
        """Each in turn, since the node that was blamed may not be the one at fault."""
        plans = await self._boss.plans_around(self._old.plan)
        if not (fresh := [plan for plan in plans if not any(map(plan.is_like, self._tried))]):
            fresh, self._tried = plans, []
        self._tried.append(fresh[0])
        self._starts += 1
        return fresh[0]

    async def _wait(self, missing: str, ticks: int) -> None:
        self._journal.record("waiting", missing)
        detail = f"{self._cause}; cannot recover yet: {missing}"
        for _ in range(min(ticks, _MOST_TICKS)):
            self._journal.set("recovering", detail, is_stuck=True)  # Waiting requests look again.
            if time.monotonic() - self._began >= self._boss.terms.recovery_wait:
                self._boss.driver.fail_all(f"the pipeline is down: {detail}")
            await asyncio.sleep(_TICK_S)

    async def _roll_call(self, chain: Chain) -> list[StageError]:
        """Find who else is lost, and whether their nodes are."""
        crew, roster = self._boss.crew, self._boss.roster
        prepared = [worker for worker in crew.workers if worker.facts]
        await asyncio.gather(*(worker.answers() for worker in prepared))
        losses = chain.losses()
        heard = {worker.node_id for worker in prepared if not worker.loss}
        await asyncio.gather(*map(roster.knock, {loss.node_id for loss in losses} - heard))
        for node_id, reason in (await roster.absences(crew.node_ids)).items():
            if reason in (DEAD, SILENT):
                crew.leave(node_id, f"its node {reason}")
        return losses

    async def _learn_from(self, error: Exception) -> str:
        """Note which node is to blame for a failed try, and say what is missing."""
        roster, chain = self._boss.roster, self._boss.abandon()
        losses = await self._roll_call(chain) if chain else []
        for loss in losses:
            self._deaths[loss.node_id] += 1
            if self._deaths[loss.node_id] >= _DEATHS_TO_SHUN:
                roster.shun(loss.node_id)
        if isinstance(error, StageError) and not losses:
            roster.shun(error.node_id)
        absent = await roster.absent_from(self._old.plan)
        return ", and ".join([*absent, one_line(losses[0] if losses else error)])

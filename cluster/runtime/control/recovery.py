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


async def supervise(supervisor: Supervisor) -> None:
    while True:
        chain = supervisor.serving
        await asyncio.wait([chain.fault])
        async with supervisor.changing:
            if chain is supervisor.chain:  # Otherwise a move replaced it.
                await _Recovery(supervisor, chain).run()


class _Recovery:
    def __init__(self, supervisor: Supervisor, old: Chain) -> None:
        self._supervisor, self._old, self._status = supervisor, old, supervisor.status
        self._began = supervisor.down_since = supervisor.down_since or time.monotonic()
        self._cause = one_line(old.fault.result())
        self._deaths, self._starts = Counter[str](), 0
        self._tried: list[Plan] = []

    async def run(self) -> None:
        supervisor, status, missing = self._supervisor, self._status, ""
        supervisor.engine_loop.detach(
            self._cause if isinstance(self._old.fault.result(), StageError) else None
        )
        status.set("recovering", self._cause)
        self._cause = "; ".join(map(one_line, await self._roll_call(self._old))) or self._cause
        status.record("lost", self._cause)
        while supervisor.chain is self._old:
            starts = self._starts
            try:
                plan = await self._next_plan()
                earlier = f" (the last try failed: {missing})" * bool(missing)
                status.set("recovering", f"{self._cause}; loading {plan.summary()}{earlier}")
                await supervisor.rebuild(plan)
            except (StagecoachError, ray.exceptions.RayError) as error:
                missing = await self._learn_from(error)
                await self._wait(missing, 1 if starts == self._starts else 2**starts - 1)
        scheduler, took_s = supervisor.engine_loop.scheduler, time.monotonic() - self._began
        requests = f"{len(scheduler.running) + len(scheduler.waiting)} open requests"
        status.record("recovered", f"{plan.summary()} in {took_s:.1f} s, with {requests}")
        status.set("ready")

    async def _next_plan(self) -> Plan:
        """Each in turn, since the node that was blamed may not be the one at fault."""
        plans = await self._supervisor.plans_around(self._old.plan)
        if not (fresh := [plan for plan in plans if not any(map(plan.is_like, self._tried))]):
            fresh, self._tried = plans, []
        self._tried.append(fresh[0])
        self._starts += 1
        return fresh[0]

    async def _wait(self, missing: str, ticks: int) -> None:
        self._status.record("waiting", missing)
        detail = f"{self._cause}; cannot recover yet: {missing}"
        for _ in range(min(ticks, _MOST_TICKS)):
            self._status.set("recovering", detail, is_stuck=True)  # Waiting requests look again.
            if time.monotonic() - self._began >= self._supervisor.terms.recovery_wait:
                self._supervisor.engine_loop.fail_all(f"the pipeline is down: {detail}")
            await asyncio.sleep(_TICK_S)

    async def _roll_call(self, chain: Chain) -> list[StageError]:
        """Find who else is lost, and whether their nodes are."""
        pool, registry = self._supervisor.pool, self._supervisor.registry
        prepared = [worker for worker in pool.workers if worker.facts]
        await asyncio.gather(*(worker.answers() for worker in prepared))
        losses = chain.losses()
        heard = {worker.node_id for worker in prepared if not worker.loss}
        await asyncio.gather(*map(registry.knock, {loss.node_id for loss in losses} - heard))
        for node_id, reason in (await registry.absences(pool.node_ids)).items():
            if reason in (DEAD, SILENT):
                pool.leave(node_id, f"its node {reason}")
        return losses

    async def _learn_from(self, error: Exception) -> str:
        """Note which node is to blame for a failed try, and say what is missing."""
        registry, chain = self._supervisor.registry, self._supervisor.abandon()
        losses = await self._roll_call(chain) if chain else []
        for loss in losses:
            self._deaths[loss.node_id] += 1
            if self._deaths[loss.node_id] >= _DEATHS_TO_SHUN:
                registry.shun(loss.node_id)
        if isinstance(error, StageError) and not losses:
            registry.shun(error.node_id)
        absent = await registry.absent_from(self._old.plan)
        return ", and ".join([*absent, one_line(losses[0] if losses else error)])

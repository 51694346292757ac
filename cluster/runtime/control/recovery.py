"""After a fault, try one plan after another until a chain serves again."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import Counter

from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.kv_messages import KVManifest, Pool
from cluster.plan.plan import Plan
from cluster.runtime.control import helpers
from cluster.runtime.control.attempt import Attempt, Overtaken, worth_waiting_s
from cluster.runtime.control.supervisor import HandoverError, Supervisor
from cluster.runtime.executor.base import StageError
from cluster.runtime.executor.chain import Chain
from cluster.runtime.nodes.registry import DEAD, SILENT

_MAX_BACKOFF_S = 30  # Between two starts, each of which may cost every node a new process.
_DEATHS_TO_SUSPECT = 3  # On one node, in one recovery.
_HANDOVER_TRIES = 2  # After so many fail, the KV is replayed.
_STARTS_WITH_KV = 5  # The memory that it takes may be why they fail.
_MOST_RETURNS = 3  # Or a link that comes and goes would let no load finish.


async def recover_forever(supervisor: Supervisor) -> None:
    while True:
        chain = supervisor.serving
        await asyncio.wait([chain.fault])
        async with supervisor.changing:
            if chain is supervisor.chain:  # Otherwise a move replaced it.
                await _AfterFault(supervisor).run()


class Recovery(ABC):
    def __init__(self, supervisor: Supervisor, cause: str) -> None:
        self._supervisor, self._status, self._cause = supervisor, supervisor.status, cause
        if supervisor.down_since is None:  # A move that reloads has set it already.
            supervisor.down_since = supervisor.clock.monotonic()
        self._began, self._old = supervisor.down_since, supervisor.chain
        self._deaths, self._starts = Counter[str](), 0
        self._failed_handovers = self._returns = 0
        self._tried: list[Plan] = []

    @property
    def _elapsed_s(self) -> float:
        return self._supervisor.clock.monotonic() - self._began

    @abstractmethod
    async def _plans(self) -> list[Plan]:
        """The best first. It raises if there is none."""

    async def run(self) -> None:
        """Returns once a new chain is serving."""
        supervisor, status, obstacle = self._supervisor, self._status, ""
        while supervisor.chain is self._old:
            starts, attempt = self._starts, Attempt(supervisor, self._returns < _MOST_RETURNS)
            try:
                kept = await attempt.run(self._try(attempt, obstacle))
            except Overtaken as news:
                supervisor.abandon_next()
                self._starts, self._tried = starts, []
                self._returns += news.is_return
                status.record("returned" if news.is_return else "waiting", str(news))
            except StagecoachError as error:
                self._failed_handovers += isinstance(error, HandoverError)
                obstacle = await self._diagnose(error)
                # Finding no plan costs nothing, so only failed starts back off.
                await self._wait(obstacle, 1 if starts == self._starts else 2**starts - 1)
        plan = supervisor.serving.plan
        scheduler = supervisor.engine_loop.scheduler
        count = len(scheduler.running) + len(scheduler.waiting)
        requests = f"{count} open request{'s' * (count != 1)}"
        held = f", with {requests} and {len(kept[Pool.MAIN].old)} blocks of KV" if self._old else ""
        status.record("recovered", f"{plan.summary()} in {self._elapsed_s:.1f} s{held}")

    async def _try(self, attempt: Attempt, obstacle: str) -> KVManifest:
        keeps_kv = self._failed_handovers < _HANDOVER_TRIES and self._starts < _STARTS_WITH_KV
        attempt.follow(plan := await self._next_plan())
        if (wait_s := worth_waiting_s(self._supervisor, plan) - self._elapsed_s) > 0:
            self._status.set("recovering", f"{self._cause}; waiting for it to answer again")
            await asyncio.sleep(wait_s)
        earlier = f" (the last try failed: {obstacle})" * bool(obstacle)
        self._status.set("recovering", f"{self._cause}; loading {plan.summary()}{earlier}")
        return await self._supervisor.rebuild(plan, keeps_kv)

    async def _next_plan(self) -> Plan:
        """Takes the plans in turn, since the node that was blamed may not be the one at fault."""
        plans = await self._plans()
        if not (untried := [plan for plan in plans if not any(map(plan.is_like, self._tried))]):
            untried, self._tried = plans, []
        self._tried.append(untried[0])
        self._starts += 1
        return untried[0]

    async def _wait(self, obstacle: str, seconds: int) -> None:
        self._status.record("waiting", obstacle)
        detail = f"{self._cause}; cannot recover yet: {obstacle}"
        cut_off = (registry := self._supervisor.registry).cut_off
        for _ in range(min(seconds, _MAX_BACKOFF_S)):
            if cut_off - registry.cut_off:
                return
            # This also wakes the requests in `Pipeline.available`, to check their deadlines.
            self._status.set("recovering", detail, is_stuck=True)
            if self._elapsed_s >= self._supervisor.settings.cluster.recovery_wait:
                self._supervisor.engine_loop.fail_all(f"the pipeline is down: {detail}")
            await asyncio.sleep(1)

    async def _find_losses(self, chain: Chain) -> list[StageError]:
        """Find which of the chain's workers are lost, and leave any node that is lost too."""
        pool, registry = self._supervisor.pool, self._supervisor.registry
        prepared = [worker for worker in pool.workers if worker.info]
        stages = [worker.check() for worker in prepared if worker.layers]
        await asyncio.gather(*stages, helpers.check(pool.spares))
        losses = chain.losses()
        answering = {worker.node_id for worker in prepared if not worker.loss}
        unheard = sorted({loss.node_id for loss in losses} - answering - registry.cut_off)
        with contextlib.suppress(PipelineError):  # The next try asks the cluster again.
            await asyncio.gather(*map(registry.ping, unheard))
            for node_id, reason in (await registry.unavailable(pool.node_ids)).items():
                if reason == DEAD or (reason == SILENT and node_id not in registry.cut_off):
                    pool.leave(node_id, f"its node {reason}")
                    self._supervisor.copies.end_hosts(f"its node {reason}", node_id)
        return losses

    async def _diagnose(self, error: Exception) -> str:
        """Note which node is to blame for a failed try, and say what stands in the way."""
        registry, chain = self._supervisor.registry, self._supervisor.abandon_next()
        losses = await self._find_losses(chain) if chain else []
        for loss in losses:
            self._deaths[loss.node_id] += 1
            if self._deaths[loss.node_id] >= _DEATHS_TO_SUSPECT:
                registry.suspect(loss.node_id)
        if isinstance(error, StageError) and not losses:
            registry.suspect(error.node_id)
        unavailable = []
        with contextlib.suppress(PipelineError):
            unavailable = await registry.unavailable_in(self._old.plan) if self._old else []
        return ", and ".join([*unavailable, one_line(losses[0] if losses else error)])


class _AfterFault(Recovery):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor, one_line(supervisor.serving.fault.result()))

    async def run(self) -> None:
        supervisor, old = self._supervisor, self._supervisor.serving
        is_crash = isinstance(old.fault.result(), StageError) and not supervisor.silence.away
        supervisor.engine_loop.detach(self._cause if is_crash else None)
        self._status.set("recovering", self._cause)
        self._cause = "; ".join(map(one_line, await self._find_losses(old))) or self._cause
        self._status.record("lost", self._cause)
        await super().run()
        supervisor.set_ready()

    async def _plans(self) -> list[Plan]:
        return await self._supervisor.fallback_plans(self._supervisor.serving.plan)

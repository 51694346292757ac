"""Replace the chain that serves: after a fault, or to move layers."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from cluster.config import Settings
from cluster.errors import CapacityError, PipelineError, StagecoachError, one_line
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.replan import allowed, replan
from cluster.plan.room import has_room
from cluster.runtime.chain import Chain
from cluster.runtime.crew import Crew, StageError
from cluster.runtime.driver import Driver
from cluster.runtime.journal import Journal
from cluster.runtime.model import Model
from cluster.runtime.roster import Roster

_RETRY_S = 1.0
_DEATHS_TO_SHUN = 3  # On one node, in one recovery.

# Gives the plan to move to and the reason, or None to stay.
Proposal = Callable[[], Awaitable[tuple[Plan, str] | None]]


class Supervisor:
    """One change at a time. `terms` are the settings that the split should meet."""

    def __init__(
        self, model: Model, terms: Settings, roster: Roster, driver: Driver, journal: Journal
    ) -> None:
        self.model, self.terms, self.roster = model, terms, roster
        self.crew = Crew(terms)
        self.chain: Chain | None = None  # The one that serves, or last did.
        self.next: Chain | None = None  # The one that is starting.
        self.down_since: float | None = None
        self._driver, self._journal = driver, journal
        self._changing, self._epoch = asyncio.Lock(), 0

    @property
    def serving(self) -> Chain:
        assert self.chain
        return self.chain

    async def start(self, plan: Plan, report: Callable[[str], None]) -> None:
        report("placing the stages")
        chain = await self._hire(plan, alone=True)
        self.crew.settle(plan, chain.staff)  # Spares get ready while the stages do.
        report("loading the stages")
        await chain.load()
        report("warming up")
        await chain.open()
        self._adopt(chain)

    async def supervise(self) -> None:
        while True:
            chain = self.serving
            await asyncio.wait([chain.fault])
            async with self._changing:
                if chain is self.chain:
                    await self._recover(chain)

    async def move(self, propose: Proposal) -> None:
        """If it raises, the old split serves on, or is being brought back."""
        if self._journal.state == "recovering":
            raise PipelineError(f"layers cannot move during a recovery: {self._journal.detail}")
        async with self._changing:
            old = self.serving
            if not (proposal := await old.unless_it_fails(propose())):
                return
            plan, why = proposal
            began, split = time.monotonic(), plan.summary()
            self._journal.record("moving", f"{why}: from {old.plan.summary()} to {split}")
            try:
                if self._has_room(old, plan):
                    self._journal.set("ready", f"{why}: loading {split} in the background")
                    how = await self._hand_over(old, plan)
                else:
                    self._journal.set("moving", f"{why}: no room for both splits, so reloading")
                    how = await self._reload(old, plan)
            except BaseException as error:
                self._undo(old, error)
                raise
            self._journal.record("moved", f"{split} in {time.monotonic() - began:.1f} s, {how}")
            self._journal.set("ready")

    def tidy(self) -> None:
        """Replace any spare that was lost."""
        if not self._changing.locked() and not self.serving.fault.done():
            self.crew.settle(self.serving.plan, self.serving.staff)

    async def nodes(self, timed: bool = False) -> list[Node]:
        return allowed(await self.roster.usable(self.crew.node_ids, timed), self.terms)

    async def plan_around(self, plan: Plan) -> Plan:
        """`plan`, or the least change to it that avoids the nodes that cannot be used."""
        shunned = set(self.roster.shunned)
        if not (plan.node_ids & shunned or await self.roster.absences(plan.node_ids)):
            return plan
        nodes = await self.nodes()

        def without(avoided: set[str]) -> Plan:
            rest = [node for node in nodes if node.id not in avoided]
            return replan(self.model.description, plan, rest, self.terms)

        for avoided in (shunned, *({node_id} for node_id in self.roster.shunned)):
            with contextlib.suppress(CapacityError):
                return await asyncio.to_thread(without, avoided)
        return await asyncio.to_thread(without, set())

    def close(self) -> None:
        for chain in filter(None, (self.chain, self.next)):
            chain.halt(PipelineError("the pipeline was closed"))
        self.crew.close()

    async def _hire(self, plan: Plan, alone: bool) -> Chain:
        staff = await self.crew.hire(plan, alone)
        self._epoch += 1
        self.next = Chain(self._epoch, self.model.source, plan, self.terms, staff)
        return self.next

    async def _build(self, plan: Plan) -> None:
        chain = await self._hire(plan, alone=True)
        await chain.load()
        await chain.open()
        self._adopt(chain)

    def _adopt(self, chain: Chain, moved: list[int] | None = None) -> None:
        self.chain, self.next, self.down_since = chain, None, None
        self._driver.attach(chain, moved or ())
        self._clear_away()

    def _clear_away(self) -> None:
        """Leave nothing but the chain that serves, and spares."""
        self.crew.settle(self.serving.plan, self.serving.staff)
        for worker in self.crew.workers:
            worker.actor.end.remote(self._epoch, self.serving.epoch)

    async def _recover(self, old: Chain) -> None:
        began = self.down_since = self.down_since or time.monotonic()
        cause = one_line(old.fault.result())
        self._driver.detach(cause if isinstance(old.fault.result(), StageError) else None)
        self._journal.set("recovering", cause)
        cause = "; ".join(map(one_line, await self._roll_call(old))) or cause
        self._journal.record("lost", cause)
        deaths, obstacle = Counter[str](), ""
        while self.chain is old:
            try:
                plan = await self.plan_around(old.plan)
                self._journal.set("recovering", f"{cause}; loading {plan.summary()}{obstacle}")
                await self._build(plan)
            except StagecoachError as error:
                missing = await self._learn_from(error, old.plan, deaths)
                obstacle = f" (the last try failed: {missing})"
                self._journal.record("waiting", missing)
                self._journal.set("recovering", f"{cause}; cannot recover yet: {missing}", True)
                if time.monotonic() - began >= self.terms.recovery_wait:
                    self._driver.fail_all(f"the pipeline is down: {self._journal.detail}")
                await asyncio.sleep(_RETRY_S if not deaths or max(deaths.values()) > 1 else 0)
        replayed = len(self._driver.engine.running) + len(self._driver.engine.waiting)
        self._journal.record(
            "recovered",
            f"{self.serving.plan.summary()} in {time.monotonic() - began:.1f} s, "
            f"with {replayed} open requests",
        )
        self._journal.set("ready")

    async def _roll_call(self, chain: Chain) -> list[StageError]:
        """Find who else is lost, and whether their nodes are."""
        prepared = [worker for worker in self.crew.workers if worker.facts]
        await asyncio.gather(*(worker.answers() for worker in prepared))
        losses = chain.losses()
        heard = {worker.node_id for worker in prepared if not worker.loss}
        unheard = {loss.node_id for loss in losses} - heard
        await asyncio.gather(*map(self.roster.knock, unheard))
        for node_id, reason in (await self.roster.absences(self.crew.node_ids)).items():
            if reason in ("has died", "does not answer"):
                self.crew.leave(node_id, f"its node {reason}")
        return losses

    async def _learn_from(self, error: StagecoachError, plan: Plan, deaths: Counter[str]) -> str:
        """Note which node is to blame for a failed try, and say what is missing."""
        chain, self.next = self.next, None
        if chain:
            chain.halt(PipelineError(one_line(error)))
        losses = await self._roll_call(chain) if chain else []
        for loss in losses:
            deaths[loss.node_id] += 1
            if deaths[loss.node_id] >= _DEATHS_TO_SHUN:
                self.roster.shun(loss.node_id)
        if isinstance(error, StageError) and not losses:
            self.roster.shun(error.node_id)
        absent = await self.roster.absences(plan.node_ids)
        nodes = {stage.device.node.id: stage.device.node for stage in plan.stages}
        reasons = [f"node {nodes[node_id].address} {reason}" for node_id, reason in absent.items()]
        return ", and ".join([*reasons, one_line(losses[0] if losses else error)])

    def _has_room(self, old: Chain, plan: Plan) -> bool:
        stages = {worker: stage for (stage, _), worker in old.staff.items()}
        heirs = {place: stages.get(worker) for place, worker in self.crew.match(plan).items()}
        pool = self._driver.engine.pool
        blocks = pool.touched, pool.total - pool.free
        return has_room(self.model.description, self.terms, old.plan, plan, heirs, *blocks)

    async def _hand_over(self, old: Chain, plan: Plan) -> str:
        new = await old.unless_it_fails(self._hire(plan, alone=False))
        await old.unless_it_fails(new.load(beside=old))
        await old.unless_it_fails(self._driver.pause())
        paused, engine = time.monotonic(), self._driver.engine
        try:
            await old.make_way(engine.cargo(engine.pool.total))
            await old.unless_it_fails(new.open())
            cargo = engine.cargo(new.plan.kv_blocks)
            await old.unless_it_fails(new.take_over(old, cargo))
        except BaseException as error:
            if any(member.job.device != "cpu" for member in old.members):
                old.halt(PipelineError(f"a move failed after freeing the GPUs: {one_line(error)}"))
            raise
        old.halt(PipelineError("it was replaced"))
        self._adopt(new, cargo.blocks)
        pause_s = time.monotonic() - paused
        return f"pausing for {pause_s:.2f} s to hand over {len(cargo.blocks)} blocks of KV"

    async def _reload(self, old: Chain, plan: Plan) -> str:
        self.down_since = time.monotonic()
        self._driver.detach(None)
        old.halt(PipelineError("its layers were unloaded for a move that failed"))
        await self._build(plan)
        return "pausing to reload and replay"

    def _undo(self, old: Chain, error: BaseException) -> None:
        new, self.next = self.next, None
        if new:
            new.halt(PipelineError("the move failed"))
        if self._journal.has_ended:
            return
        self._journal.record("move_failed", one_line(error))
        if isinstance(error, StageError) and error.node_id not in old.plan.node_ids:
            self.roster.shun(error.node_id)
        if not old.fault.done():  # Otherwise recovery brings the old split back.
            self._clear_away()
            self._driver.resume()
            self._journal.set("ready")

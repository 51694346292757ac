"""Go from the split that serves to another."""

import time
from collections.abc import Awaitable, Callable

from cluster.errors import PipelineError, one_line
from cluster.plan.move_memory import has_room
from cluster.plan.plan import Plan
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_pool import StageError

# Gives the plan to move to and the reason, or None to stay.
Proposal = Callable[[], Awaitable[tuple[Plan, str] | None]]


async def move(boss: Supervisor, propose: Proposal) -> None:
    """If it raises, the old split serves on, or is being brought back."""
    journal = boss.journal
    if journal.state == "recovering":
        raise PipelineError(f"layers cannot move during a recovery: {journal.detail}")
    async with boss.changing:
        old = boss.serving
        if not (proposal := await old.unless_it_fails(propose())):
            return
        plan, why = proposal
        began, split = time.monotonic(), plan.summary()
        journal.record("moving", f"{why}: from {old.plan.summary()} to {split}")
        try:
            if _both_fit(boss, old, plan):
                journal.set("ready", f"{why}: loading {split} in the background")
                how = await _hand_over(boss, old, plan)
            else:
                journal.set("moving", f"{why}: no room for both splits, so reloading")
                how = await _reload(boss, old, plan)
        except BaseException as error:
            _undo(boss, old, error)
            raise
        journal.record("moved", f"{split} in {time.monotonic() - began:.1f} s, {how}")
        journal.set("ready")


def _both_fit(boss: Supervisor, old: Chain, plan: Plan) -> bool:
    stages = {worker: stage for (stage, _), worker in old.staff.items()}
    heirs = {place: stages.get(worker) for place, worker in boss.crew.match(plan).items()}
    pool = boss.driver.engine.pool
    blocks = pool.touched, pool.total - pool.free
    return has_room(boss.model.description, boss.terms, old.plan, plan, heirs, *blocks)


async def _hand_over(boss: Supervisor, old: Chain, plan: Plan) -> str:
    new = await old.unless_it_fails(boss.hire(plan, alone=False))
    await old.unless_it_fails(new.load(beside=old))
    await old.unless_it_fails(boss.driver.pause())
    paused, engine = time.monotonic(), boss.driver.engine
    try:
        await old.make_way(engine.cargo(engine.pool.total))
        await old.unless_it_fails(new.open())
        cargo = engine.cargo(new.plan.kv_blocks)
        await old.unless_it_fails(new.take_over(old, cargo))
    except BaseException as error:
        if isinstance(error, StageError):  # Perhaps for want of a worker that only `old` has.
            await old.unless_it_fails(old.roll_call())
        if any(member.job.device != "cpu" for member in old.members):
            old.halt(PipelineError(f"a move failed after freeing the GPUs: {one_line(error)}"))
        raise
    old.halt(PipelineError("it was replaced"))
    boss.adopt(new, cargo.blocks)
    pause_s = time.monotonic() - paused
    return f"pausing for {pause_s:.2f} s to hand over {len(cargo.blocks)} blocks of KV"


async def _reload(boss: Supervisor, old: Chain, plan: Plan) -> str:
    boss.down_since = time.monotonic()
    boss.driver.detach(None)
    old.halt(PipelineError("its layers were unloaded for a move that failed"))
    await boss.rebuild(plan)
    return "pausing to reload and replay"


def _undo(boss: Supervisor, old: Chain, error: BaseException) -> None:
    boss.abandon()
    if boss.journal.has_ended:
        return
    boss.journal.record("move_failed", one_line(error))
    if isinstance(error, StageError) and error.node_id not in old.plan.node_ids:
        boss.roster.shun(error.node_id)
    if not old.fault.done():  # Otherwise recovery brings the old split back.
        boss.clear_away()
        boss.driver.resume()
        boss.journal.set("ready")

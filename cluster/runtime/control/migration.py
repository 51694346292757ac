"""Go from the split that serves to another."""

import time
from collections.abc import Awaitable, Callable

from cluster.errors import PipelineError, one_line
from cluster.plan.move_memory import fits_beside
from cluster.plan.plan import Plan
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_pool import StageError

# Gives the plan to move to and the reason, or None to stay.
Proposal = Callable[[], Awaitable[tuple[Plan, str] | None]]


async def move(supervisor: Supervisor, propose: Proposal) -> None:
    """If it raises, the old split serves on, or is being brought back."""
    status = supervisor.status
    if status.state == "recovering":
        raise PipelineError(f"layers cannot move during a recovery: {status.detail}")
    async with supervisor.changing:
        old = supervisor.serving
        if not (proposal := await old.unless_it_fails(propose())):
            return
        plan, why = proposal
        began, split = time.monotonic(), plan.summary()
        status.record("moving", f"{why}: from {old.plan.summary()} to {split}")
        try:
            if _both_fit(supervisor, old, plan):
                status.set("ready", f"{why}: loading {split} in the background")
                how = await _hand_over(supervisor, old, plan)
            else:
                status.set("moving", f"{why}: no room for both splits, so reloading")
                how = await _reload(supervisor, old, plan)
        except BaseException as error:
            _undo(supervisor, old, error)
            raise
        status.record("moved", f"{split} in {time.monotonic() - began:.1f} s, {how}")
        status.set("ready")


def _both_fit(supervisor: Supervisor, old: Chain, plan: Plan) -> bool:
    stages = {worker: stage for (stage, _), worker in old.staff.items()}
    reused = {place: stages.get(worker) for place, worker in supervisor.pool.match(plan).items()}
    pool = supervisor.engine_loop.scheduler.pool
    blocks = pool.touched, pool.total - pool.free
    return fits_beside(
        supervisor.model.description, supervisor.terms, old.plan, plan, reused, *blocks
    )


async def _hand_over(supervisor: Supervisor, old: Chain, plan: Plan) -> str:
    new = await old.unless_it_fails(supervisor.hire(plan, alone=False))
    await old.unless_it_fails(new.load(beside=old))
    await old.unless_it_fails(supervisor.engine_loop.pause())
    paused, scheduler = time.monotonic(), supervisor.engine_loop.scheduler
    try:
        await old.make_way(scheduler.kv_manifest(scheduler.pool.total))
        await old.unless_it_fails(new.open())
        kv_manifest = scheduler.kv_manifest(new.plan.kv_blocks)
        await old.unless_it_fails(new.take_over(old, kv_manifest))
    except BaseException as error:
        if isinstance(error, StageError):  # Perhaps for want of a worker that only `old` has.
            await old.unless_it_fails(old.roll_call())
        if any(member.job.device != "cpu" for member in old.members):
            old.halt(PipelineError(f"a move failed after freeing the GPUs: {one_line(error)}"))
        raise
    old.halt(PipelineError("it was replaced"))
    supervisor.adopt(new, kv_manifest.blocks)
    pause_s = time.monotonic() - paused
    return f"pausing for {pause_s:.2f} s to hand over {len(kv_manifest.blocks)} blocks of KV"


async def _reload(supervisor: Supervisor, old: Chain, plan: Plan) -> str:
    supervisor.down_since = time.monotonic()
    supervisor.engine_loop.detach(None)
    old.halt(PipelineError("its layers were unloaded for a move that failed"))
    await supervisor.rebuild(plan)
    return "pausing to reload and replay"


def _undo(supervisor: Supervisor, old: Chain, error: BaseException) -> None:
    supervisor.abandon()
    if supervisor.status.has_ended:
        return
    supervisor.status.record("move_failed", one_line(error))
    if isinstance(error, StageError) and error.node_id not in old.plan.node_ids:
        supervisor.registry.shun(error.node_id)
    if not old.fault.done():  # Otherwise recovery brings the old split back.
        supervisor.clear_away()
        supervisor.engine_loop.resume()
        supervisor.status.set("ready")

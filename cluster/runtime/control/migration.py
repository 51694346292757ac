"""A move: go from the split that is serving to another, without a fault."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from cluster.errors import PipelineError, one_line
from cluster.kv_messages import Pool
from cluster.plan.plan import Plan
from cluster.plan.running.move_memory import fits_beside
from cluster.runtime.control import helpers
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.executor.base import StageError
from cluster.runtime.executor.chain import Chain


class Proposal(NamedTuple):
    plan: Plan
    reason: str


async def move(supervisor: Supervisor, propose: Callable[[], Awaitable[Proposal | None]]) -> None:
    """`propose` runs once no other change is under way, and returns None to stay.

    If this raises, the old split is still serving or is being recovered.
    """
    status, clock = supervisor.status, supervisor.clock
    if status.state == "recovering":
        raise PipelineError(f"layers cannot move during a recovery: {status.detail}")
    async with supervisor.changing:
        old = supervisor.serving
        if not (proposal := await old.unless_it_fails(propose())):
            return
        await old.unless_it_fails(helpers.check(supervisor.pool.spares))
        plan, reason = proposal
        began, split = clock.monotonic(), plan.summary()
        status.record("moving", f"{reason}: from {old.plan.summary()} to {split}")
        try:
            if _both_fit(supervisor, old, plan):
                status.set("ready", f"{reason}: loading {split} in the background")
                how = await _transfer_kv(supervisor, old, plan)
            else:
                status.set("moving", f"{reason}: no room for both splits, so reloading")
                how = await _reload(supervisor, old, plan)
        except BaseException as error:
            _roll_back(supervisor, old, error)
            raise
        status.record("moved", f"{split} in {clock.monotonic() - began:.1f} s, {how}")
        supervisor.set_ready()


def _both_fit(supervisor: Supervisor, old: Chain, plan: Plan) -> bool:
    stages = {worker: stage for (stage, _), worker in old.workers.items()}
    reused = {place: stages.get(worker) for place, worker in supervisor.pool.match(plan).items()}
    kv = supervisor.engine_loop.scheduler.kv.main
    model, blocks = supervisor.model.description, (kv.touched, kv.filled)
    return fits_beside(model, supervisor.settings, old.plan, plan, reused, *blocks)


async def _transfer_kv(supervisor: Supervisor, old: Chain, plan: Plan) -> str:
    """Load the new chain while the old one serves, then pause and copy the KV across."""
    new = await old.unless_it_fails(supervisor.new_chain(plan, exclusive=False))
    await old.unless_it_fails(new.open_sessions(old, beside=True))
    await old.unless_it_fails(new.load())
    await old.unless_it_fails(supervisor.engine_loop.pause())
    paused = supervisor.clock.monotonic()
    # Streams wait for the newcomers, but need none of them. Losing one wastes its load.
    newcomers = [worker for worker in new.workers.values() if worker not in old.workers.values()]
    kv_given = partial(helpers.kv_moved_by, old.workers.values())
    try:
        with helpers.watching(newcomers, kv_given, patience=3):
            manifest = await old.unless_it_fails(supervisor.handover(new).finish(has_room=True))
    except BaseException as error:
        if isinstance(error, StageError):  # The cause may be a dead worker that only `old` has.
            await old.unless_it_fails(old.check_workers())
        if any(rank.spec.stage_spec.device != "cpu" for rank in old.ranks):
            old.halt(PipelineError(f"a move failed after freeing the GPUs: {one_line(error)}"))
        raise
    old.halt(PipelineError("it was replaced"))
    supervisor.activate(new, manifest)
    pause_s = supervisor.clock.monotonic() - paused
    return f"pausing for {pause_s:.2f} s to hand over {len(manifest[Pool.MAIN].old)} blocks of KV"


async def _reload(supervisor: Supervisor, old: Chain, plan: Plan) -> str:
    """Unload the old weights first, as in a recovery."""
    supervisor.down_since = supervisor.clock.monotonic()
    supervisor.engine_loop.detach(None)
    # Only a recovery shows this reason, and one follows only if the move fails.
    old.halt(PipelineError("its layers were unloaded for a move that failed"))
    kept = await supervisor.rebuild(plan)
    return f"pausing to reload, with {len(kept[Pool.MAIN].old)} blocks of KV"


def _roll_back(supervisor: Supervisor, old: Chain, error: BaseException) -> None:
    supervisor.abandon_next()
    if supervisor.status.has_ended:
        return
    supervisor.status.record("move_failed", one_line(error))
    if isinstance(error, StageError) and error.node_id not in old.plan.node_ids:
        supervisor.registry.suspect(error.node_id)
    if not old.fault.done():  # Otherwise a recovery brings the old split back.
        supervisor.clean_up()
        supervisor.engine_loop.resume()
        supervisor.set_ready()

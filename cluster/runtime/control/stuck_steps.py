"""Kill a worker whose step will never return, and none whose step is only slow."""

import asyncio

from cluster.messages import Batch
from cluster.plan.costs import Costs
from cluster.plan.plan import Plan
from cluster.runtime.control.supervisor import Supervisor

_WATCH_S = 1
_LEAST_S = 60  # A step may have to compile a kernel.
_MARGIN = 20  # Times the prediction, which assumes our own kernels, and may be of an untimed node.
_IMAGE_PATCHES = 16_384


async def watch_forever(supervisor: Supervisor) -> None:
    """A worker counts only the time in which its step had the cores and read nothing from disk."""
    while True:
        await asyncio.sleep(_WATCH_S)
        least_s = max(_LEAST_S, 2 * supervisor.settings.cluster.stage_timeout)
        for worker in supervisor.pool.workers:
            if (stalled_s := worker.heartbeat.stalled_s) <= least_s:
                continue
            predicted_s = _predicted_s(supervisor)
            if stalled_s > _patience(supervisor) * (least_s + _MARGIN * predicted_s):
                worker.lose(
                    f"a step that should take {predicted_s:.2g} s "
                    f"has made no progress for {stalled_s:.0f} s"
                )


def _patience(supervisor: Supervisor) -> int:
    """Work that has been cut short before gets longer, in case it was only slow."""
    scheduler = supervisor.engine_loop.scheduler
    return 1 + max((one.crashes for one in scheduler.running), default=0)


def _predicted_s(supervisor: Supervisor) -> float:
    """For the largest batch that any worker may be running to pass through a whole chain."""
    plans = [chain.plan for chain in (supervisor.chain, supervisor.next) if chain]
    batches = supervisor.engine_loop.unfinished
    trips = (_trip_s(supervisor, plan, batch) for plan in plans for batch in batches)
    return max(trips, default=max((plan.latency_s for plan in plans), default=0))


def _trip_s(supervisor: Supervisor, plan: Plan, batch: Batch) -> float:
    """At most: each token is counted as a request of its own."""
    model = supervisor.model.description
    tokens = sum(len(chunk.token_ids) for chunk in batch.chunks)
    context = sum(len(chunk.token_ids) * chunk.end for chunk in batch.chunks) / tokens
    costs = Costs(model, supervisor.settings.model.dtype, 1, tokens, context, 0)
    patches = _IMAGE_PATCHES * sum(len(chunk.images) for chunk in batch.chunks)
    encoder_flops = 2 * patches * model.encoder.parameters if model.encoder else 0
    encoder_s = encoder_flops / plan.stages[plan.ranges[0].stage].device.speed.flops
    return encoder_s + sum(load.step_s for load in plan.loads(costs))

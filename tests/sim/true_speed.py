"""What a split really does, which the control plane can only estimate."""

import asyncio

_MOST_MOVES, _NEAR_BEST, _NO_WORSE = 3, 1.75, 1.1


def slowest_stage_s(world, plan):
    return max(
        _step_s(world, world.machines[stage.device.node.id], len(plan.layer_set(index)))
        for index, stage in enumerate(plan.stages)
    )


def _step_s(world, machine, layers):
    slowdown = machine.slowdown * machine.hidden_slowdown / machine.speed
    return (layers * world.model.layer_s + machine.fixed_s) * slowdown


def _best_s(world):
    """Each layer goes where it would be done first."""
    counts = range(1, world.model.layers + 1)
    times = sorted(_step_s(world, machine, count) for machine in world.powered for count in counts)
    return times[world.model.layers - 1]


async def check_settles(world, pipeline):
    """With no more changes, a few moves leave it no slower and near the best, and then none."""
    after_s, counts = pipeline.settings.cluster.rebalance_after, pipeline._status.counts
    first_s, moves = slowest_stage_s(world, pipeline.chain.plan), counts["moved"]
    await asyncio.sleep(15 * after_s)
    last_s = slowest_stage_s(world, (settled := pipeline.chain).plan)
    assert counts["moved"] - moves <= _MOST_MOVES, "layers move too often"
    assert last_s <= _NO_WORSE * first_s, "moves have made it slower"
    assert last_s <= _NEAR_BEST * _best_s(world), "it stays far from the best split"
    await asyncio.sleep(10 * after_s)
    assert pipeline.chain is settled, "layers move though nothing has changed"

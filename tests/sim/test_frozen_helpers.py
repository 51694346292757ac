"""A recovery or a move does not wait for a frozen process that it can do without."""

import asyncio

import pytest

from cluster.errors import PipelineError
from tests.sim.test_kv_recovery import LARGE, node_of, replayed, started
from tests.sim.test_scenarios import events, in_virtual_time

WHOLE, TAIL = 79, 79 - 64  # The tokens replayed without the mirror, and with it.


async def two_stages(count=2, **given):
    world, pipeline = await started([LARGE] * count, stages=2, stage_timeout=30, **given)
    await asyncio.sleep(5)
    return world, pipeline


def mirror_of_first_stage(pipeline):
    return pipeline._supervisor.copies.find((0, 0)).process.client


def pause_s(pipeline):
    return float(pipeline.describe()["events"][-1]["detail"].partition(" in ")[2].split()[0])


def during_the_transfer(world, strike):
    def on_call(name):
        if name == "import_kv":
            world.on_call = lambda _: None
            world.network.loop.call_later(1, strike)

    world.on_call, world.kv_pieces = on_call, 50


@pytest.mark.parametrize(("helper", "tokens"), [("mirror", WHOLE), ("spare", TAIL)])
@in_virtual_time
async def test_a_stage_dies_while_a_helper_is_frozen(helper, tokens):
    world, pipeline = await two_stages()
    first = pipeline.chain.first.client
    [spare] = (
        w.client for w in pipeline._supervisor.pool.spares if w.client.machine is first.machine
    )

    def strike():
        (spare if helper == "spare" else mirror_of_first_stage(pipeline)).gate.close()
        first.die()

    assert await replayed(world, pipeline, {10: strike}) == tokens
    assert pause_s(pipeline) < (4.5 if helper == "spare" else 2.7)  # A start takes 1.5, a load 0.6.


@pytest.mark.parametrize("fault", ["freezes", "dies"])
@in_virtual_time
async def test_a_mirror_fails_in_the_middle_of_a_transfer(fault):
    world, pipeline = await two_stages()
    mirror = mirror_of_first_stage(pipeline)
    during_the_transfer(world, mirror.gate.close if fault == "freezes" else mirror.die)
    assert await replayed(world, pipeline, {10: pipeline.chain.first.client.die}) == WHOLE
    assert 1 < pause_s(pipeline) < 4.5


@in_virtual_time
async def test_a_long_transfer_goes_on_though_it_delays_the_mirrors_heartbeats():
    world, pipeline = await two_stages()
    mirror = mirror_of_first_stage(pipeline)

    async def late(call, heartbeat=mirror.on_ask_heartbeat):
        await asyncio.sleep(5)
        return await heartbeat(call)

    during_the_transfer(world, lambda: setattr(mirror, "on_ask_heartbeat", late))
    assert await replayed(world, pipeline, {10: pipeline.chain.first.client.die}) == TAIL
    assert pause_s(pipeline) > 10


@pytest.mark.parametrize("is_frozen", [True, False])
@in_virtual_time
async def test_streams_do_not_wait_for_a_newcomer_that_freezes_in_a_move(is_frozen):
    world, pipeline = await two_stages(3, spares=0)
    await replayed(world, pipeline, {})
    old, struck = pipeline.chain, []

    def strike():
        [newcomer] = set(pipeline._supervisor.next.workers.values()) - set(old.workers.values())
        struck.append(world.clock.monotonic())
        return is_frozen and newcomer.client.gate.close()

    during_the_transfer(world, strike)
    drain = pipeline.drain(str(node_of(world, pipeline, 1)))
    if is_frozen:
        with pytest.raises(PipelineError, match="stopped answering"):
            await drain
        assert world.clock.monotonic() - struck[0] < 4 and pipeline.chain is old
    else:
        await drain
        assert world.clock.monotonic() - struck[0] > 8 and events(pipeline) == ["moving", "moved"]
    assert await replayed(world, pipeline, {}) <= 0

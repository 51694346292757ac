"""What a recovery replays, and how it serves when too little is left, in virtual time."""

import asyncio
import random

import pytest

from cluster.config import load_settings
from cluster.engine.request import Request
from cluster.errors import CapacityError
from cluster.messages import Sampling
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from tests.sim.clients import Clients
from tests.sim.test_scenarios import TIMEOUT_S, events, in_virtual_time
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.world import World

PROMPT, NEW_TOKENS = list(range(70)), 58
LARGE, SMALL, GPU = {"memory_gb": 8}, {"memory_gb": 2.6}, {"memory_gb": 3.7, "gpus": 1}


async def started(machines, model=(False, False), **given):
    world = World(random.Random(0), ToyModel(1000, *model), TIMEOUT_S)
    for traits in machines:
        world.add(**traits)
    given = {"stage_timeout": TIMEOUT_S, "rebalance": "never"} | given
    settings = load_settings("toy", **given).pipeline
    pipeline = Pipeline(ModelInfo(SOURCE, world.model.description), settings, world)
    await pipeline.start()
    return world, pipeline


async def replayed(world, pipeline, faults):
    """Run one stream, with each fault after its number of tokens. Returns the tokens run twice."""
    request, outputs = Request(list(PROMPT), len(PROMPT) + NEW_TOKENS, Sampling()), asyncio.Queue()
    pipeline.timeline.clear()
    pipeline.submit(request, outputs.put_nowait)
    for count in range(1, NEW_TOKENS + 1):
        await outputs.get()
        faults.get(count, lambda: None)()
    assert request.tokens[len(PROMPT) :] == world.model.answer(PROMPT, NEW_TOKENS, 0)
    return sum(trip.tokens for trip in pipeline.timeline) - (len(request.tokens) - 1)


def node_of(world, pipeline, stage):
    return world.machines[pipeline.chain.plan.stages[stage].device.node.id]


@pytest.mark.parametrize("cache", [None, 0])
@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("model", [(False, False), (True, False), (False, True)])
@in_virtual_time
async def test_two_lost_nodes_cost_only_the_unfinished_blocks(model, gpus, cache):
    world, pipeline = await started(
        [LARGE | {"gpus": gpus}] * 3, model, stages=3, prefix_cache_tokens=cache
    )

    def lose():
        world.power_off(node_of(world, pipeline, 1), 0)

    assert await replayed(world, pipeline, {10: lose, 40: lose}) == (79 - 64) + (109 - 96)
    assert len(pipeline.chain.plan.stages) == 1


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("gpus", [0, 2])
@in_virtual_time
async def test_a_lost_rank_costs_only_the_unfinished_blocks(gpus, rank):
    world, pipeline = await started([LARGE | {"gpus": gpus}], stages=1, tp=2)
    assert await replayed(world, pipeline, {10: pipeline.chain.ranks[rank].client.die}) == 79 - 64


@in_virtual_time
async def test_a_slow_mirror_delays_no_step_and_more_is_replayed():
    seconds = {}
    for delay_s in 0, 2.5:
        world, pipeline = await started([LARGE] * 2, stages=2)
        for machine in world.powered:
            machine.mirror_delay_s = delay_s
        began = world.clock.monotonic()
        await replayed(world, pipeline, {})
        seconds[delay_s] = world.clock.monotonic() - began
        pipeline.close()
    assert seconds[2.5] == pytest.approx(seconds[0], rel=0.01)
    world, pipeline = await started([LARGE] * 2, stages=2)
    await asyncio.sleep(3)
    for machine in world.powered:
        machine.mirror_delay_s = 2.5
    assert await replayed(world, pipeline, {30: pipeline.chain.first.client.die}) == 99 - 64


@in_virtual_time
async def test_a_mirror_catches_up_soon_after_a_stall():
    world, pipeline = await started([LARGE] * 2, stages=2, stage_timeout=200)
    await asyncio.sleep(3)
    for machine in world.powered:
        machine.mirror_delay_s = 100
    await replayed(world, pipeline, {})
    for machine in world.powered:
        machine.mirror_delay_s = 0
    assert pipeline.describe()["kv_mirror"]["pending_tokens"]
    await asyncio.sleep(100)
    assert not pipeline.describe()["kv_mirror"]["pending_tokens"]


@pytest.mark.parametrize(("fault", "tokens"), [("link", 79 - 64), ("stage", 79)])
@in_virtual_time
async def test_with_no_mirror_kv_outlasts_only_a_fault_that_kills_no_stage(fault, tokens):
    world, pipeline = await started([LARGE] * 2, stages=2, kv_mirror="off")
    strike = pipeline.chain._channel.connections[0].cut
    strike = strike if fault == "link" else pipeline.chain.first.client.die
    assert await replayed(world, pipeline, {10: strike}) == tokens and not world.mirrors


@pytest.mark.parametrize(
    ("machines", "given", "words"),
    [
        ([SMALL, SMALL], {}, "of weights from disk"),
        ([GPU, GPU, LARGE], {"device": "cuda"}, "layers for lack of a GPU"),
        ([GPU, GPU], {}, "layers for lack of a GPU"),  # On the other GPU's own host.
    ],
)
@in_virtual_time
async def test_too_few_nodes_serve_degraded_until_one_returns(machines, given, words):
    world, pipeline = await started(machines, **given)
    usual = [stage.device.is_gpu for stage in pipeline.chain.plan.stages]
    await replayed(world, pipeline, {5: lambda: world.power_off(node_of(world, pipeline, 1), 0)})
    await asyncio.sleep(60)
    state = pipeline.describe()
    assert state["state"] == "ready" and words in state["degraded"] in state["detail"]
    assert events(pipeline) == ["lost", "recovered", "degraded"]
    world.add(**machines[0])
    await asyncio.sleep(15)
    assert not (pipeline.describe()["degraded"] or pipeline.detail)
    assert [stage.device.is_gpu for stage in pipeline.chain.plan.stages] == usual
    assert await Clients(world, pipeline).ask()


@in_virtual_time
async def test_a_degraded_split_has_as_many_state_slots_as_the_scheduler_uses():
    world, pipeline = await started([{"memory_gb": 3.7}] * 2, (True, False), prefix_cache_tokens=0)
    await replayed(world, pipeline, {5: lambda: world.power_off(node_of(world, pipeline, 1), 0)})
    assert pipeline.chain.plan.degraded and pipeline.chain.plan.pools == pipeline.scheduler.pools


@in_virtual_time
async def test_neither_a_start_nor_a_drain_is_degraded():
    with pytest.raises(CapacityError, match="does not fit"):
        await started([SMALL])
    _, pipeline = await started([SMALL, SMALL])
    with pytest.raises(CapacityError, match="nowhere to go"):
        await pipeline.drain("node-1")


@in_virtual_time
async def test_a_recovery_plans_with_the_memory_that_is_free_now_and_later_with_more():
    world, pipeline = await started([LARGE] * 2, stages=2)
    (survivor := node_of(world, pipeline, 0)).taken = 5_400_000_000
    world.power_off(node_of(world, pipeline, 1), 0)
    await asyncio.sleep(30)
    assert "of weights from disk" in pipeline.describe()["degraded"]
    survivor.taken = 0
    await asyncio.sleep(30)
    assert not pipeline.describe()["degraded"]


@in_virtual_time
async def test_a_node_that_returns_short_of_memory_is_surveyed_again():
    world, pipeline = await started([SMALL, SMALL])
    world.power_off(node_of(world, pipeline, 1), 0)
    await asyncio.sleep(30)
    (back := world.add(**SMALL)).taken = 1_500_000_000
    await asyncio.sleep(30)
    assert pipeline.describe()["degraded"]
    back.taken = 0
    await asyncio.sleep(90)
    assert not pipeline.describe()["degraded"]

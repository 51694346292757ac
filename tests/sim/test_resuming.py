"""A pipeline that starts as a recovery, after a reboot or under a new head."""

import asyncio
import random

import pytest

from cluster.config import load_settings
from cluster.errors import PipelineError
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from tests.sim.clients import Clients
from tests.sim.test_scenarios import TIMEOUT_S, in_virtual_time
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.world import World


def resuming(*machines, **given):
    world = World(random.Random(0), ToyModel(1000, False), TIMEOUT_S)
    for traits in machines:
        world.add(**traits)
    settings = load_settings("toy", stage_timeout=TIMEOUT_S, rebalance_after=10, **given).pipeline
    pipeline = Pipeline(ModelInfo(SOURCE, world.model.description), settings, world)
    return world, pipeline, asyncio.create_task(pipeline.start(resumes=True))


def addresses(pipeline):
    return sorted(stage["address"] for stage in pipeline.describe()["stages"])


@in_virtual_time
async def test_it_serves_on_fewer_stages_at_once_and_restores_the_split_that_was_asked_for():
    world, pipeline, starting = resuming({"memory_gb": 8}, layers=[2, 2, 2])
    await asyncio.sleep(0)
    assert pipeline.state == "recovering"
    waiting = asyncio.create_task(Clients(world, pipeline).ask())
    await starting
    assert world.clock.monotonic() < 5 and not world.counts["timings of stages"]
    assert len(world.workers) == 1, "a spare or a mirror was started before the first token"
    assert await waiting
    world.add(memory_gb=8), world.add(memory_gb=8)
    await asyncio.sleep(30)
    assert addresses(pipeline) == ["node-0", "node-1", "node-2"]
    assert world.mirrors and pipeline.describe()["spares"]


@pytest.mark.parametrize(
    ("traits", "device", "why"),
    [({"memory_gb": 2.5}, "auto", "from disk"), ({"memory_gb": 8}, "cuda", "lack of a GPU")],
)
@in_virtual_time
async def test_with_too_little_it_is_degraded_until_a_machine_returns(traits, device, why):
    world, pipeline, starting = resuming(traits, device=device, rebalance="never")
    await starting
    assert why in pipeline.detail and await Clients(world, pipeline).ask()
    world.add(memory_gb=8, gpus=int(device == "cuda"))
    await asyncio.sleep(15)
    assert (pipeline.state, pipeline.describe()["degraded"]) == ("ready", None)


@in_virtual_time
async def test_it_says_what_is_missing_and_never_gives_up():
    world, pipeline, starting = resuming({"memory_gb": 8}, recovery_wait=20)
    world.has_weights, world.machines["node-0"].taken = False, 7_900_000_000
    await asyncio.sleep(0)
    with pytest.raises(PipelineError, match=r"recovering.*no node can load the model"):
        await pipeline.available()
    assert world.clock.monotonic() >= 20 and pipeline.status().has_given_up
    with pytest.raises(PipelineError, match="not ready"):
        await pipeline.drain("node-0", undo=True)
    world.has_weights = True
    await asyncio.sleep(40)
    assert pipeline.state == "recovering"
    world.machines["node-0"].taken = 0
    await starting
    assert not pipeline.detail and await Clients(world, pipeline).ask()


@in_virtual_time
async def test_a_node_on_which_loads_fail_is_left_out():
    world, pipeline, starting = resuming({"memory_gb": 8}, {"memory_gb": 8})
    world.machines["node-1"].loads_fail = 1
    await starting
    assert addresses(pipeline) == ["node-0"]


@in_virtual_time
async def test_closing_it_ends_the_tries():
    world, pipeline, starting = resuming()
    await asyncio.sleep(5)
    pipeline.close()
    with pytest.raises(PipelineError, match="ended"):
        await starting
    world.add(memory_gb=8)
    await asyncio.sleep(5)
    assert pipeline.state == "closed" and not world.workers

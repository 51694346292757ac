"""What the engine says of each node."""

import asyncio
import random

from cluster.config import load_settings
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from tests.sim.clients import Clients
from tests.sim.test_scenarios import in_virtual_time
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.world import World


async def started(*machines, **given):
    world = World(random.Random(0), ToyModel(1000, False), 30)
    for traits in machines:
        world.add(**{"memory_gb": 8} | traits)
    model = ModelInfo(SOURCE, world.model.description)
    await (pipeline := Pipeline(model, load_settings("toy", **given).pipeline, world)).start()
    return world, pipeline


def assert_says(pipeline, *expected):
    nodes = pipeline.describe()["nodes"]
    assert [(n["state"], n["layers"]) for n in nodes] == [entry[:2] for entry in expected], nodes
    for node, (*_, words) in zip(nodes, expected, strict=True):
        assert words in node["reason"]


@in_virtual_time
async def test_each_node_has_its_figures_and_the_reason_for_its_layers():
    world, pipeline = await started({}, {"memory_gb": 1.9, "speed": 3}, {"speed": 0.01})
    assert_says(
        pipeline, ("serving", 4, "speed"), ("serving", 2, "no room"), ("idle", 0, "too slow")
    )
    fast = pipeline.describe()["nodes"][1]
    assert (fast["memory_bytes"], fast["bytes_per_s"]) == (1_900_000_000, 3e10)
    await pipeline.drain("node-2")
    world.add(memory_gb=8).gate.close()
    world.machines["node-1"].gate.close()
    await asyncio.sleep(12)
    assert_says(
        pipeline,
        ("serving", 6, "was lost"),
        ("silent", 0, "does not answer"),
        ("drained", 0, "is drained"),
        ("silent", 0, "does not answer"),
    )
    assert pipeline.describe()["nodes"][3]["memory_bytes"] is None


@in_virtual_time
async def test_a_node_whose_code_has_changed_gets_no_more_layers():
    world, pipeline = await started({}, {}, spares=0)
    world.add(memory_gb=8).is_upgraded = world.machines["node-1"].is_upgraded = True
    assert await Clients(world, pipeline).ask()
    next(w for w in pipeline.chain.workers.values() if w.node_id == "node-1").client.die()
    await asyncio.sleep(200)
    upgraded = "upgraded", 0, "run `down` and `join`"
    assert_says(pipeline, ("serving", 6, "was lost"), upgraded, upgraded)
    assert await Clients(world, pipeline).ask()

"""Machines that go silent, links that are full, and steps that never return."""

import asyncio
import random

import pytest

from cluster.config import load_settings
from cluster.engine.request import Request
from cluster.messages import Sampling
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from tests.sim import fake_worker
from tests.sim.clients import Clients
from tests.sim.test_scenarios import events, in_virtual_time
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.world import World


async def started(memory_gb=8, machines=2, **given):
    """At the default timeouts."""
    world = World(random.Random(0), ToyModel(1000, False), 30)
    for _ in range(machines):
        world.add(memory_gb=memory_gb)
    settings = load_settings("toy", stages=2, rebalance="never", **given).pipeline
    await (
        pipeline := Pipeline(ModelInfo(SOURCE, world.model.description), settings, world)
    ).start()
    await asyncio.sleep(5)
    return world, pipeline


def pids(pipeline):
    return [stage["pids"] for stage in pipeline.describe()["stages"]]


def machine_of(world, pipeline, stage):
    return world.machines[pipeline.describe()["stages"][stage]["node_id"]]


async def seconds_until(world, pipeline, kind):
    began = world.clock.monotonic()
    async with asyncio.timeout(1000):
        while kind not in events(pipeline):
            await asyncio.sleep(0.05)
    return world.clock.monotonic() - began


@in_virtual_time
async def test_a_silent_machine_is_replaced_in_seconds_and_used_again_when_it_is_back():
    world, pipeline = await started()
    stream = asyncio.create_task(Clients(world, pipeline).run())
    (silent := machine_of(world, pipeline, 1)).gate.close()
    assert await seconds_until(world, pipeline, "recovered") < 4
    assert "its machine does not answer" in pipeline.describe()["events"][0]["detail"]
    silent.gate.open()
    await asyncio.sleep(3)
    assert not [worker for worker in world.workers if worker.machine is silent]
    await pipeline.repartition({"stages": 2})
    assert silent.node.id in pipeline.chain.plan.node_ids and not stream.done()


@in_virtual_time
async def test_a_replacement_that_is_silent_too_is_not_waited_for():
    world, pipeline = await started(machines=3)
    survivor = machine_of(world, pipeline, 0)
    for machine in set(world.powered) - {survivor}:
        machine.gate.close()
    assert await seconds_until(world, pipeline, "recovered") < 7
    assert pipeline.chain.plan.node_ids == {survivor.node.id}


@pytest.mark.parametrize(("memory_gb", "away_s"), [(8, 3), (8, 45), (2.5, 3)])
@in_virtual_time
async def test_a_machine_that_returns_before_its_replacement_has_loaded_keeps_its_kv(
    memory_gb, away_s, monkeypatch
):
    """With 2.5 GB, the survivor would have had to drop its own KV too."""
    world, pipeline = await started(memory_gb, kv_mirror="off")
    monkeypatch.setattr(fake_worker, "_LOAD_MODEL_S", 200)
    before, prompt, outputs = pids(pipeline), list(range(100)), []
    pipeline.submit(Request(list(prompt), 120, Sampling()), outputs.append)
    await asyncio.sleep(2)
    (gate := machine_of(world, pipeline, 1).gate).close()
    await asyncio.sleep(away_s)
    gate.open()
    await asyncio.sleep(10)
    assert events(pipeline) == ["lost", "returned", "recovered"] and pids(pipeline) == before
    assert "and 3 blocks of KV" in pipeline.describe()["events"][-1]["detail"]
    assert [one.sample.token_id for one in outputs] == world.model.answer(prompt, 20, 0)


@in_virtual_time
async def test_a_link_that_comes_and_goes_does_not_keep_a_load_from_finishing(monkeypatch):
    world, pipeline = await started()
    monkeypatch.setattr(fake_worker, "_LOAD_MODEL_S", 40)
    gate, clients = machine_of(world, pipeline, 1).gate, Clients(world, pipeline)
    stream = asyncio.create_task(clients.run())
    for _ in range(30):
        gate.close()
        await asyncio.sleep(4)
        gate.open()
        await asyncio.sleep(random.Random(_).uniform(0.2, 3))
    assert clients.counts["streams finished"] > 3 and not stream.done()
    assert clients.counts.keys() <= {"tokens", "streams finished", "streams cancelled"}


@in_virtual_time
async def test_a_hiccup_a_full_link_and_a_stall_of_the_engine_raise_no_alarm():
    world, pipeline = await started()
    machine = machine_of(world, pipeline, 1)
    machine.gate.close()
    await asyncio.sleep(1.7)
    machine.gate.open()
    for delay_s in 0.5, 1, 2, 4, 0:  # Each way.
        await asyncio.sleep(10)
        machine.delay_s = delay_s
    await asyncio.sleep(10)
    asyncio.get_running_loop()._clock.now += 25
    await asyncio.sleep(10)
    assert events(pipeline) == []


@in_virtual_time
async def test_a_frozen_process_on_a_machine_that_answers_has_all_of_its_timeout():
    world, pipeline = await started()
    pipeline.chain.first.client.gate.close()
    assert 30 <= await seconds_until(world, pipeline, "lost") < 33


@pytest.mark.parametrize(("speed", "least_s", "most_s"), [(1, 60, 75), (0.01, 600, 900)])
@in_virtual_time
async def test_a_step_that_never_returns_is_given_up_by_its_predicted_time(speed, least_s, most_s):
    world = World(random.Random(0), ToyModel(1000, False), 30)
    world.add(memory_gb=8, speed=speed)
    settings = load_settings("toy").pipeline
    await (
        pipeline := Pipeline(ModelInfo(SOURCE, world.model.description), settings, world)
    ).start()
    pipeline.chain.first.client.hangs = True
    answer = asyncio.create_task(Clients(world, pipeline).ask())
    assert least_s <= await seconds_until(world, pipeline, "lost") <= most_s
    assert "has made no progress" in pipeline.describe()["events"][0]["detail"]
    assert await answer


@in_virtual_time
async def test_a_degraded_load_is_dropped_when_a_machine_joins(monkeypatch):
    world, pipeline = await started(memory_gb=2.5)
    monkeypatch.setattr(fake_worker, "_LOAD_MODEL_S", 200)
    world.power_off(machine_of(world, pipeline, 1), 1)
    await asyncio.sleep(10)
    world.add(memory_gb=2.5)
    await seconds_until(world, pipeline, "recovered")
    assert "degraded" not in events(pipeline)

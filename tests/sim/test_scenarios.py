"""Single faults and their timing, in virtual time."""

import asyncio
import functools
import random

import pytest

from cluster.config import load_settings
from cluster.errors import PipelineError
from cluster.runtime.executor.worker_handle import ProcessHandle, WorkerHandle
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from cluster.runtime.transport.messages import WorkerInfo
from tests.sim.clients import Clients
from tests.sim.simulation import strictly
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.virtual_time import VirtualTimeLoop
from tests.sim.world import World

TIMEOUT_S = 3


def in_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runner.run(strictly(lambda: test(**arguments)))

    return run


async def started(gpus=0, **given):
    world = World(random.Random(0), ToyModel(1000, False), TIMEOUT_S)
    for _ in range(2):
        world.add(memory_gb=8, gpus=gpus)
    settings = load_settings("toy", stage_timeout=TIMEOUT_S, rebalance_after=10, **given).pipeline
    model = ModelInfo(SOURCE, world.model.description)
    await (pipeline := Pipeline(model, settings, world)).start()
    return world, pipeline


def events(pipeline):
    return [event["kind"] for event in pipeline.describe()["events"]]


@in_virtual_time
async def test_a_stage_that_freezes_while_idle_is_replaced_after_its_timeout():
    world, pipeline = await started()
    (frozen := pipeline.chain.first.client).gate.close()
    await asyncio.sleep(TIMEOUT_S)
    assert pipeline.state == "ready"
    await asyncio.sleep(TIMEOUT_S + 5)
    assert events(pipeline) == ["lost", "recovered"] and not frozen.is_alive
    assert await Clients(world, pipeline).ask()


@in_virtual_time
async def test_the_longer_wait_for_a_start_ends_as_soon_as_the_worker_is_prepared():
    world, pipeline = await started(node_wait=30)
    beside = pipeline.chain.first.worker
    starting, prepared = (
        WorkerHandle(world, beside.device, beside.reservation, pipeline.settings.cluster)
        for _ in range(2)
    )
    starting.client.gate.close()
    await prepared.prepared
    prepared.client.gate.close()
    await asyncio.sleep(TIMEOUT_S + 2)
    assert (starting.loss, prepared.loss) == (None, "it has not answered for 3 s")
    await asyncio.sleep(30)
    assert starting.loss == "it has not answered for 33 s"


@in_virtual_time
async def test_a_slow_start_is_not_held_against_a_process_that_is_then_prepared_at_once():
    world, pipeline = await started(node_wait=30)
    client = world.start_store(node := pipeline.chain.first.worker.node, None)
    client.on_prepare = lambda _: client._call(lambda: WorkerInfo(client.pid, None), 0)
    client.gate.close()
    mirror = ProcessHandle(client, node, pipeline.settings.cluster)
    await asyncio.sleep(3 * TIMEOUT_S)
    client.gate.open()
    await asyncio.sleep(3 * TIMEOUT_S)
    assert mirror.info and not mirror.loss


@pytest.mark.parametrize("rebalance", ["auto", "never"])
@in_virtual_time
async def test_a_node_that_turns_slow_loses_layers_unless_that_is_turned_off(rebalance):
    world, pipeline = await started(rebalance=rebalance)
    streams = [asyncio.create_task(Clients(world, pipeline).run()) for _ in range(3)]
    await asyncio.sleep(60)
    assert events(pipeline) == []
    world.machines["node-1"].slowdown = 4
    await asyncio.sleep(60)
    layers = {
        s["address"]: s["end_layer"] - s["start_layer"] for s in pipeline.describe()["stages"]
    }
    assert (layers["node-1"], events(pipeline)) == (
        (1, ["moving", "moved"]) if rebalance == "auto" else (3, [])
    )
    assert not any(stream.done() for stream in streams)


@in_virtual_time
async def test_a_bug_in_scheduling_fails_the_pipeline_and_hangs_no_request():
    world, pipeline = await started()
    pipeline.scheduler.next_batch = lambda: 1 / 0
    with pytest.raises(AssertionError, match="the engine failed: ZeroDivisionError"):
        await Clients(world, pipeline).ask()
    with pytest.raises(PipelineError, match="failed"):
        await pipeline.available()


@in_virtual_time
async def test_a_request_that_waits_on_a_recovery_is_answered_though_a_shutdown_begins():
    world, pipeline = await started(spares=0)
    pipeline.chain.first.client.die()
    await asyncio.sleep(0.1)
    waiting = asyncio.create_task(Clients(world, pipeline).ask())
    await asyncio.sleep(0.1)
    assert pipeline.state == "recovering"
    pipeline.stop_admitting("SIGTERM")
    with pytest.raises(PipelineError, match="stopping"):
        await pipeline.available()
    assert await waiting


@in_virtual_time
async def test_a_lost_stage_and_a_node_that_joins_show_in_the_state():
    world, pipeline = await started(rebalance="never", stages=2)
    joined = world.add(memory_gb=8).node.id
    await asyncio.sleep(3)
    assert [node["node_id"] for node in pipeline.describe()["idle_nodes"]] == [joined]
    pipeline.chain.first.worker.lose("its process died")
    assert [stage["is_lost"] for stage in pipeline.describe()["stages"]] == [True, False]
    await asyncio.sleep(20)
    assert not any(stage["is_lost"] for stage in pipeline.describe()["stages"])


@pytest.mark.parametrize(("given", "running"), [(None, 128), (5, 5)])
@in_virtual_time
async def test_on_gpus_each_stage_gets_a_full_step_of_requests(given, running):
    _, pipeline = await started(gpus=1, stages=2, max_num_seqs=given)
    assert pipeline.scheduler.max_running == pipeline.chain.first.spec.max_num_seqs == running

"""Covering each machine's loss, as machines come and go, in virtual time."""

import asyncio
import random
from dataclasses import replace

from cluster.checkpoint.copies import Room
from cluster.config import load_settings
from cluster.plan.nodes import GB, MEMBER_LABEL
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from cluster.runtime.transport.stock import Piece, Share, Stock
from tests.sim.fake_worker import FakeProcess
from tests.sim.test_scenarios import TIMEOUT_S, in_virtual_time
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.world import World

LAYERS = len(ToyModel(1000, False).description.layers)


class FakeKeeper(FakeProcess):
    """A layer takes a gigabyte of disk, and is copied between one call and the next."""

    async def on_keep(self, call):
        machine = self.machine

        def keep():
            self.world.orders.append(call)
            for piece in [one for one in call.pieces if one.layer not in machine.layers][:1]:
                assert any(piece.layer in other.layers for other in self.world.powered)
                machine.layers.add(piece.layer)
            held = {n: Share(GB, GB * (n in machine.layers)) for n in range(LAYERS)}
            room = Room(GB * (machine.disk_gb - len(machine.layers)), GB)
            shares = {Piece(False, "model.gguf", n): share for n, share in held.items()}
            return Stock(shares, room, machine.node.id, set())

        return await self._call(keep)


class Members(World):
    def __init__(self):
        super().__init__(random.Random(0), ToyModel(1000, False), TIMEOUT_S)
        self.orders = []

    def join(self, disk_gb=100, layers=(), memory_gb=8, labels=(MEMBER_LABEL,)):
        machine = self.add(memory_gb=memory_gb)
        machine.node = replace(machine.node, labels=dict.fromkeys(labels, "1"))
        machine.disk_gb, machine.layers = disk_gb, set(layers)
        return machine

    def start_keeper(self, node, sources, settings):
        self._workers.append(keeper := FakeKeeper(self, self.machines[node.id], None, 0))
        return keeper

    @property
    def keepers(self):
        return [worker for worker in self.workers if isinstance(worker, FakeKeeper)]

    async def serve(self, **given):
        settings = load_settings("toy", stage_timeout=TIMEOUT_S, rebalance="never", **given)
        self.pipeline = Pipeline(ModelInfo(SOURCE, self.model.description), settings.pipeline, self)
        await self.pipeline.start()

    async def settled(self):
        await asyncio.sleep(90)
        cover = self.pipeline.describe()["cover"]
        assert not cover["pending_bytes"]
        return [(loss["served"], loss["detail"]) for loss in cover["losses"]]


@in_virtual_time
async def test_the_heads_weights_go_where_they_would_be_needed_and_follow_losses_and_joins():
    world = Members()
    _, second, third = world.join(layers=range(LAYERS)), world.join(), world.join()
    await world.serve(stages=2)
    await asyncio.sleep(9)
    cover = world.pipeline.describe()["cover"]
    assert cover["copied_bytes"] and cover["copied_bytes"] + cover["pending_bytes"] == LAYERS * GB
    assert cover["losses"][0]["served"] == "no" and "copying to" in cover["detail"]
    assert await world.settled() == [("fully", "")] * 3
    plan = world.pipeline._cover._after["node-0"]
    for layers in plan.ranges:
        heir = world.machines[plan.stages[layers.stage].device.node.id]
        assert heir.layers == set(range(layers.start, layers.end))

    world.power_off(third, 5)
    assert await world.settled() == [("fully", "")] * 2 and len(second.layers) == LAYERS
    world.power_off(second, 5)
    assert await world.settled() == [("no", "it is the only machine")] and not world.keepers
    late = world.join()
    await asyncio.sleep(4)
    for keeper in world.keepers:
        keeper.die()
    assert await world.settled() == [("fully", "")] * 2 and len(late.layers) == LAYERS
    world.pipeline.close()
    await asyncio.sleep(1)
    assert not world.keepers


@in_virtual_time
async def test_it_says_what_did_not_fit_on_a_disk_or_in_memory():
    world = Members()
    _, small = world.join(layers=range(LAYERS)), world.join(disk_gb=3, memory_gb=0.1)
    await world.serve()
    [(served, why), other] = await world.settled()
    assert (served, len(small.layers), other) == ("no", 2, ("fully", ""))
    assert f"none can take a copy of {LAYERS - 2}.0 GB" in why and "too little free memory" in why
    world.pipeline.close()


@in_virtual_time
async def test_a_loss_after_which_weights_are_paged_is_degraded():
    world = Members()
    world.join(layers=range(LAYERS)), world.join(memory_gb=2.6)
    await world.serve()
    [(served, why), _] = await world.settled()
    assert served == "degraded" and "pages" in why
    world.pipeline.close()


@in_virtual_time
async def test_nothing_is_copied_while_layers_load():
    world = Members()
    world.join(layers=range(LAYERS)), world.join()
    await world.serve()
    await asyncio.sleep(8)
    async with world.pipeline._supervisor.changing:
        await asyncio.sleep(2)
        world.orders.clear()
        await asyncio.sleep(5)
        assert world.orders and not any(order.pieces for order in world.orders)
    assert await world.settled() == [("fully", "")] * 2
    world.pipeline.close()


@in_virtual_time
async def test_it_is_off_on_another_ray_until_asked_for_and_can_be_turned_off():
    for labels, cover, is_on in (
        ((), "auto", False),
        ((), "on", True),
        ([MEMBER_LABEL], "off", False),
    ):
        world = Members()
        _, other = world.join(layers=range(LAYERS), labels=labels), world.join(labels=labels)
        await world.serve(cover=cover)
        losses = await world.settled()
        assert world.pipeline.describe()["cover"]["is_on"] == bool(other.layers) == is_on
        assert [served for served, _ in losses] == ["no", "fully"] * is_on
        world.pipeline.close()

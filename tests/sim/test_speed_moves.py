"""Automatic moves under noisy and stale measurements, judged by the machines' true speeds."""

import asyncio
import random
from dataclasses import replace

import pytest

from cluster.config import load_settings
from cluster.engine.request import Request
from cluster.messages import Sampling
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from tests.sim.test_scenarios import TIMEOUT_S, in_virtual_time
from tests.sim.toy_model import SOURCE, ToyModel
from tests.sim.true_speed import check_settles
from tests.sim.world import World

LAYERS, AFTER_S = 32, 20
SMALL = {"memory_gb": 3.5}  # One is too small for the model.


class Site:
    """Machines with a fixed cost of two layers for each step."""

    def __init__(self, count=2, seed=0, noise=0.2, **traits):
        self.world = World(random.Random(seed), ToyModel(1000, False, layers=LAYERS), TIMEOUT_S)
        self.world.model.forward = lambda memory, layers, chunk, hidden: hidden  # For speed.
        self._traits = {
            "memory_gb": 8,
            "noise": noise,
            "fixed_s": 2 * self.world.model.layer_s,
        } | traits
        self.machines = [self.add() for _ in range(count)]

    def add(self, **traits):
        return self.world.add(**self._traits | traits)

    async def start(self, streams=2, prompt=1, new_tokens=100, **given):
        given = {"stage_timeout": TIMEOUT_S, "rebalance_after": AFTER_S, "spares": 0} | given
        settings = load_settings("toy", kv_mirror="off", **given).pipeline
        self.pipeline = Pipeline(
            ModelInfo(SOURCE, self.world.model.description), settings, self.world
        )
        await self.pipeline.start()
        self._streams = [asyncio.create_task(self._ask(prompt, new_tokens)) for _ in range(streams)]

    async def _ask(self, prompt, new_tokens):
        while True:
            tokens, outputs = self.world.random.choices(range(1000), k=prompt), asyncio.Queue()
            self.pipeline.submit(
                Request(tokens, prompt + new_tokens, Sampling()), outputs.put_nowait
            )
            while not (await outputs.get()).finish:
                pass

    async def cut_off(self, machine, seconds):
        machine.gate.close()
        self.world.links_changed()
        await asyncio.sleep(seconds)
        machine.gate.open()

    def layers(self, machine):
        stages = [s for s in self.pipeline.describe()["stages"] if s["address"] == str(machine)]
        return sum(stage["end_layer"] - stage["start_layer"] for stage in stages)

    @property
    def moves(self):
        events = self.pipeline.describe()["events"]
        return [event["detail"] for event in events if event["kind"] == "moving"]


@pytest.mark.parametrize("streams", [0, 2])
@pytest.mark.parametrize("comes_back", ["as it was", "with a new id"])
@pytest.mark.parametrize("traits", [{}, SMALL], ids=["roomy", "small"])
@in_virtual_time
async def test_a_node_that_returns_after_a_busy_start_gets_half_once(traits, comes_back, streams):
    first, second = (site := Site(**traits)).machines
    first.slowdown, second.slowdown = 4, 4.5
    await site.start(streams)
    await asyncio.sleep(AFTER_S)
    first.slowdown = second.slowdown = 1
    if comes_back == "as it was":
        await site.cut_off(second, 75)
    else:
        site.world.power_off(second, 30)
        await asyncio.sleep(75)
        second = site.add()
    await asyncio.sleep(300)
    assert len(site.moves) == 1 and 14 <= site.layers(second) <= 18, site.moves


@in_virtual_time
async def test_a_node_that_was_slow_before_it_was_cut_off_returns_as_it_is_now():
    _, second = (site := Site()).machines
    await site.start()
    second.slowdown = 10
    await asyncio.sleep(150)
    assert site.layers(second) <= 4
    second.slowdown = 1
    await site.cut_off(second, 75)
    await asyncio.sleep(150)
    assert 14 <= site.layers(second) <= 18, site.moves


@pytest.mark.parametrize("work", [{}, {"prompt": 100, "new_tokens": 1}], ids=["decodes", "prompts"])
@pytest.mark.parametrize("kind", ["slowdown", "hidden_slowdown"])
@in_virtual_time
async def test_a_slow_node_loses_layers_and_gets_them_back_when_it_recovers(kind, work):
    _, second = (site := Site()).machines
    await site.start(**work)
    setattr(second, kind, 4)
    await asyncio.sleep(200)
    assert len(site.moves) == 1 and 4 <= site.layers(second) <= 8, site.moves
    setattr(second, kind, 1)
    await asyncio.sleep(200)
    assert len(site.moves) == 2 and 14 <= site.layers(second) <= 18, site.moves


@pytest.mark.parametrize("seed", range(3))
@in_virtual_time
async def test_a_node_at_half_speed_loses_layers_despite_noise(seed):
    _, second = (site := Site(seed=seed, noise=0.6)).machines
    await site.start()
    second.slowdown = 2
    await asyncio.sleep(150)
    assert 8 <= site.layers(second) <= 13 and len(site.moves) <= 1, site.moves


@in_virtual_time
async def test_a_node_that_was_busy_at_the_start_is_not_left_out_for_good():
    _, second = (site := Site()).machines
    second.slowdown = 50
    await site.start(streams=0)
    assert not site.layers(second)
    second.slowdown = 1
    await asyncio.sleep(200)
    assert len(site.moves) == 1 and 14 <= site.layers(second) <= 18, site.moves


@pytest.mark.parametrize(("flaw", "value"), [("hidden_slowdown", 3), ("delay_s", 0.25)])
@in_virtual_time
async def test_a_move_that_gains_nothing_is_undone_and_seldom_tried_again(flaw, value):
    [first] = (site := Site(1)).machines
    await site.start(streams=1)
    await asyncio.sleep(2 * AFTER_S)
    setattr(site.add(), flaw, value)
    await asyncio.sleep(800)
    assert len(site.moves) == 2 and "undoing" in site.moves[1] and site.layers(first) == LAYERS
    await asyncio.sleep(2200)
    assert len(site.moves) == 4 and site.layers(first) == LAYERS


@in_virtual_time
async def test_a_node_that_gained_nothing_is_tried_again_when_the_other_turns_slow():
    [first] = (site := Site(1)).machines
    await site.start()
    await asyncio.sleep(2 * AFTER_S)
    (second := site.add()).hidden_slowdown = 3
    await asyncio.sleep(150)
    assert not site.layers(second)
    first.slowdown = 6
    await asyncio.sleep(200)
    assert site.layers(second) > LAYERS / 2


@in_virtual_time
async def test_a_good_move_stays_though_every_machine_turns_busy_just_then():
    [first] = (site := Site(1)).machines
    await site.start()
    second = site.add()
    while not site.layers(second):
        await asyncio.sleep(0.5)
    first.slowdown = second.slowdown = 3
    await asyncio.sleep(300)
    assert len(site.moves) == 1


@in_virtual_time
async def test_a_move_that_fails_is_tried_less_and_less():
    _, second = (site := Site()).machines
    await site.start(streams=1)
    second.slowdown, site.machines[0].loads_fail = 3, 1
    await asyncio.sleep(1000)
    assert 2 <= len(site.moves) <= 3


@in_virtual_time
async def test_a_survivor_gets_no_more_stages_than_cores_while_the_asked_split_must_wait():
    _, second = (site := Site()).machines
    for machine in site.machines:
        machine.node = replace(machine.node, cores=1)
    await site.start(streams=0, stages=2)
    await site.cut_off(second, 100)
    assert site.moves == []
    await asyncio.sleep(100)
    assert len(site.moves) == 1 and site.layers(second)


@in_virtual_time
async def test_no_move_begins_once_the_models_files_are_gone():
    _, second = (site := Site()).machines
    await site.start()
    second.slowdown, site.world.has_weights = 3, False
    await asyncio.sleep(150)
    assert site.moves == []


@pytest.mark.parametrize("seed", range(4))
@in_virtual_time
async def test_bursts_and_noise_move_nothing(seed):
    await (site := Site(3, seed, noise=0)).start()
    for machine in site.machines:
        machine.noise = 0.6
    for _ in range(12):
        (machine := site.world.random.choice(site.machines)).slowdown = 4
        await asyncio.sleep(site.world.random.uniform(0, AFTER_S / 2))
        machine.slowdown = 1
        await asyncio.sleep(AFTER_S)
    assert site.moves == []


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 100))]
)
@in_virtual_time
async def test_after_any_history_it_settles_soon_on_a_good_split(seed):
    draw = random.Random(seed)
    site = Site(0, seed, noise=draw.uniform(0, 0.4))
    machines = [site.add(speed=draw.choice([1, 1, 2])) for _ in range(draw.randint(2, 3))]
    for machine in machines:
        machine.slowdown = draw.choice([1, 3, 5])
    await site.start(draw.randint(1, 3))
    for _ in range(draw.randint(1, 4)):
        await asyncio.sleep(draw.uniform(0, 3 * AFTER_S))
        if draw.random() < 0.4:
            await site.cut_off(draw.choice(machines), 75)
        for machine in machines:
            machine.slowdown = draw.choice([1, 1, 1, 3, machine.slowdown])
    await check_settles(site.world, site.pipeline)

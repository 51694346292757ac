"""A kind of KV store that is added from outside takes part in recoveries, and gets no torn copy."""

import asyncio

import numpy as np
import pytest

from cluster.kv_messages import KVData
from cluster.runtime.control import copies
from cluster.runtime.worker.mirror_store import MirrorStore
from cluster.runtime.worker.shard_table import ShardTable
from tests.sim.clients import Clients
from tests.sim.test_kv_recovery import LARGE, replayed, started
from tests.sim.test_scenarios import in_virtual_time

TAIL = 79 - 64  # The tokens of the unfinished block.


class Shelf:
    """It has an entry for each block of each layer, on the stage's own node."""

    name = "KV shelf"

    def __init__(self):
        self.entries = {}

    @staticmethod
    def node_for(stage):
        return stage.device.node

    def get(self, query):
        forms, rows = zip(*(self.entries[one, query.part] for one in query.hashes), strict=True)
        return [KVData(forms[0], np.stack(rows))]

    def put(self, query, parts):
        for form, rows in parts:
            for block_hash, row in zip(query.hashes, rows, strict=True):
                self.entries[block_hash, form.part] = form, row

    def drop(self, keys):
        """It outlasts the prefix cache."""


@pytest.fixture(autouse=True)
def with_shelf(monkeypatch):
    monkeypatch.setattr(copies, "STORES", [*copies.STORES, Shelf])


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("model", [(False, False), (True, False), (False, True)])
@in_virtual_time
async def test_a_dead_stages_kv_comes_from_it(model, gpus):
    world, pipeline = await started([LARGE | {"gpus": gpus}] * 2, model, stages=2, kv_mirror="off")
    assert await replayed(world, pipeline, {10: pipeline.chain.first.client.die}) == TAIL
    assert not pipeline.describe()["kv_mirror"]["processes"]


@in_virtual_time
async def test_it_stands_in_for_a_mirror_that_died_with_its_stage():
    world, pipeline = await started([LARGE] * 2, stages=2)

    def strike():
        for mirror in pipeline._supervisor.copies.hosts(MirrorStore):
            mirror.client.die()
        pipeline.chain.first.client.die()

    assert await replayed(world, pipeline, {10: strike}) == TAIL


@in_virtual_time
async def overtake_the_copies():
    world, pipeline = await started([LARGE] * 2, stages=2, prefix_cache_tokens=0, stage_timeout=60)
    for machine in world.powered:
        machine.mirror_delay_s = 20
    clients = Clients(world, pipeline)
    for _ in range(20):
        assert await clients.ask()
    await asyncio.sleep(60)
    assert world.counts["torn copies"] >= 5


def test_no_store_is_given_a_block_that_a_step_overwrote_during_its_copy(monkeypatch):
    def accept_every_row(table, receipt, accept=ShardTable.accept):
        return accept(table, receipt._replace(torn=()))

    overtake_the_copies()
    monkeypatch.setattr(ShardTable, "accept", accept_every_row)
    with pytest.raises(AssertionError, match="given a torn copy"):
        overtake_the_copies()

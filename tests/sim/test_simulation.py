"""Seeded faults against the real scheduler and control plane. `simulation.py` has the checks."""

import logging
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from cluster.engine.copy_index import CopyIndex
from cluster.engine.kv_cache import KVCacheManager
from cluster.runtime.control import migration
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.engine_loop import EngineLoop
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import WorkerHandle
from cluster.runtime.transport.ordering import ReorderBuffer
from cluster.runtime.worker.mirror_store import MirrorStore
from tests.sim.faults import KINDS
from tests.sim.simulation import SimulationError, simulate

SEEDS = range(40)
CHANGES = "join_node", "drain_node", "repartition"  # Events that are no fault of anything's.


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "stagecoach")


def test_a_thousand_faults_lose_no_token_and_leak_nothing():
    counts = sum(map(simulate, SEEDS), Counter())
    assert sum(counts[kind] for kind in KINDS if kind not in CHANGES) >= 1000
    reached = (
        *KINDS, "faults during a recovery", "faults during a move", "recoveries", "moves",
        "failed moves", "preemptions", "prefix cache hits", "draft tokens accepted",
        "pools kept", "blocks read from mirrors", "degraded splits", "timings of stages",
    )  # fmt: skip
    assert [name for name in reached if counts[name] < 10] == []
    assert counts["streams finished"] > 1000


def test_a_seed_replays_exactly_in_any_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "benchmarks.simulate", "--seed=3"]
        options = {"env": os.environ | {"PYTHONHASHSEED": hash_seed}, "text": True}
        root = Path(__file__).parents[2]
        return subprocess.check_output(command, cwd=root, stderr=subprocess.STDOUT, **options)

    log = replay("1")
    assert log == replay("2") and log.count("FAULT") == 40 and "recovered: " in log


async def nothing(*_):
    pass


def attach_with_blocks_misnumbered(engine_loop, chain, moved, attach=EngineLoop.attach):
    attach(engine_loop, chain, (moved[0]._replace(new=sorted(moved[0].new)), *moved[1:]))


def has_whatever_is_cached(index, shards, *key, has=CopyIndex.has):
    return has(index, [], *key)


def roll_back_and_stay_paused(supervisor, old, error, roll_back=migration._roll_back):
    roll_back(supervisor, old, error)
    supervisor.engine_loop._is_paused = True


async def wait_for_ever(worker):
    return await worker._ask(1)


def admit_everything(buffer, number, item):
    yield item


def release_without_reclaiming(pool, allocation):
    allocation.released = True


# Each with the check that must catch it.
BUGS = {
    "a move copies no KV": (Chain, "import_kv", nothing, "has changed"),
    "a move does not wait for batches in flight": (
        EngineLoop, "pause", nothing, "pool was freed|has changed|has leaked",
    ),
    "a move misnumbers the blocks": (
        EngineLoop, "attach", attach_with_blocks_misnumbered, "has changed",
    ),
    "a failed move does not resume": (
        migration, "_roll_back", roll_back_and_stay_paused, "does not serve",
    ),
    "a heartbeat never times out": (
        WorkerHandle, "_next_heartbeat", wait_for_ever, "does not serve",
    ),
    "old sessions are not ended": (Supervisor, "clean_up", lambda _: None, "has leaked"),
    "late and repeated batches are run": (ReorderBuffer, "admit", admit_everything, "has changed"),
    "a mirror is trusted for what it has not copied": (
        CopyIndex, "has", has_whatever_is_cached, "its store lacks",
    ),
    "a mirror keeps evicted blocks": (MirrorStore, "drop", lambda *_: None, "has leaked"),
    "blocks are not freed": (
        KVCacheManager, "release", release_without_reclaiming, "block has leaked",
    ),
}  # fmt: skip


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *patch, check = BUGS[bug]
    monkeypatch.setattr(*patch)
    failures = []
    for seed in SEEDS:  # Another check may catch it in an earlier seed.
        try:
            simulate(seed)
        except SimulationError as error:
            if re.search(rf"(?s)^seed {seed}: .*({check}).*--seed {seed}", str(error)):
                return
            failures.append(error)
    pytest.fail(f"no seed failed that check, and {len(failures)} failed others: {failures[:3]}")

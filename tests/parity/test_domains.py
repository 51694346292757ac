"""NUMA on a given topology. Threads are really pinned, though this machine may have one domain."""

import ctypes
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from cluster.checkpoint.source import ModelSource
from cluster.kernels.cpu.base import domains, jit, team
from cluster.kernels.cpu.base.routine import MATRIX
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense import matmul
from cluster.messages import Chunk, Sampling
from cluster.model.image_encoder import torch_threads
from cluster.model.loading import cpu_packer, weight_cache
from tests.support import tiny
from tests.support.in_process import stage_of

ROUTINE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 9)
CORES = sorted(os.sched_getaffinity(0))
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def in_a_new_thread(work):
    """It has a team of its own, so no other test's threads are pinned."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def as_routine(function):
    kept = ROUTINE(function)
    return SimpleNamespace(address=ctypes.cast(kept, ctypes.c_void_p).value, kept=kept)


def test_only_the_cores_of_the_cpuset_count(tmp_path, monkeypatch):
    for node, listed in enumerate(["0-2,8\n", "\n", "3,9-10\n", "4-7\n"]):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(listed)
    monkeypatch.setattr(domains, "_NODES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 3, 8, 10})
    assert domains.topology.__wrapped__() == [{1, 2, 8}, {3, 10}]


def test_no_domain_is_crowded_and_each_part_knows_its_peers(monkeypatch):
    peers, draw = numba.njit(lambda *numbers: domains.peers(*numbers)), random.Random(0)
    for _ in range(200):
        sizes = [draw.randint(1, 12) for _ in range(draw.randint(1, 4))]
        cores = [set(range(100 * i, 100 * i + size)) for i, size in enumerate(sizes)]
        monkeypatch.setattr(domains, "topology", cores.copy)
        stages = draw.randint(1, min(4, sum(sizes)))
        found = domains.Domains(threads := sum(sizes) // stages)
        own = found.by_thread
        assert len(own) == threads and (len(cores) > 1 or not found.address)
        assert all(stages * own.count(one) <= len(one) for one in cores)
        for part, one in enumerate(own):
            start = own.index(one)
            assert peers(found.address, part, threads) == (start, start + own.count(one))


@two_cores
def test_each_thread_is_pinned_to_its_domain(monkeypatch):
    monkeypatch.setattr(domains, "topology", lambda: [{CORES[1]}, {CORES[0]}])
    seen = {}

    def pinned(threads):
        def meet(_, thread, *__):
            seen[thread] = os.sched_getaffinity(0)
            return meeting.wait() + 1  # So that no thread takes another's part.

        seen.clear()
        meeting, note = threading.Barrier(threads, timeout=60), as_routine(meet)
        domains.Domains(jit.use_threads(threads)).pin()
        team.run(note, np.zeros(1), threads, 0, 0, 0, 0, 0)
        return dict(seen)

    two, one = in_a_new_thread(lambda: (pinned(2), pinned(1)))
    assert two == {0: {CORES[1]}, 1: {CORES[0]}} and one == {0: set(CORES[:2])}


@two_cores
def test_an_images_threads_are_not_crowded_into_the_first_domain():
    def cores():
        os.sched_setaffinity(0, CORES[:1])
        with torch_threads(2):
            inherited = in_a_new_thread(lambda: os.sched_getaffinity(0))
        return inherited, os.sched_getaffinity(0)

    assert in_a_new_thread(cores) == (set(CORES), {CORES[0]})


@two_cores
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_moe", {"moe_intermediate_size": 96}),
        ("gpt_oss", {"intermediate_size": 64}),
        ("phi3", {"intermediate_size": 128}),
        pytest.param("deepseek_v3", {"moe_intermediate_size": 64}, marks=pytest.mark.slow),
    ],
)
def test_each_panel_is_read_in_the_domain_that_touched_it(tmp_path, monkeypatch, family, sizes):
    model = ModelSource.find(tiny.save_model(tmp_path / "model", family, **sizes))
    monkeypatch.setattr(domains, "topology", lambda: [{CORES[0]}, {CORES[1]}])
    monkeypatch.setattr(cpu_packer, "_SECTION_BYTES", 50_000)
    monkeypatch.setattr(weight_cache, "folder", lambda: tmp_path / "weights")
    for name in "LEAST_BYTES", "_FREE_SHARE":
        monkeypatch.setattr(weight_cache, name, 0)
    touched, reads, current = [], [], threading.local()

    def touch(memory):
        start = memory.ctypes.data
        touched.append((range(start, start + memory.nbytes), os.sched_getaffinity(0)))

    def multiply(at, rows, first, last, *rest):
        matrix = np.frombuffer(ctypes.string_at(at, MATRIX.itemsize), MATRIX)[0]
        panels = matrix["weights"] + 4 * PANEL * matrix["depth"] * np.arange(first, last)
        # Another thread may take a part whose own is late, so a part is judged by its number.
        reader = getattr(current, "cores", None) or os.sched_getaffinity(0)
        reads.extend((int(panel), reader) for panel in panels)
        return real(at, rows, first, last, *rest)

    def noting_the_part(address):
        def step(record, part, *rest):
            current.cores = {CORES[part]}
            is_done, current.cores = ROUTINE(address)(record, part, *rest), None
            return is_done

        return as_routine(step)

    def run(routine, *rest, real_run=team.run, **options):
        real_run(noting_the_part(routine.address), *rest, **options)

    def strays():
        cache = weight_cache.WeightCache(model, "", 10**9)
        touched.clear()
        stage = stage_of(model, [(0, 4)], threads=2, weight_cache=cache)
        was_cached = not cache.unsaved
        cache.save(lambda: True)
        reads.clear()
        with monkeypatch.context() as patch:
            patch.setattr(team, "run", run)
            stage.step((0, 4), [Chunk([5, 6, 7], 0, [0], Sampling())], {})
        pairs = [(own, reader) for at, reader in reads for span, own in touched if at in span]
        assert len(pairs) > 0.8 * len(reads) > 40  # All but routers, which every thread reads.
        return was_cached, sum(own != reader for own, reader in pairs)

    real, spy = ROUTINE(matmul.routine(matmul.KINDS[torch.float32]).address), as_routine(multiply)
    monkeypatch.setattr(matmul, "routine", lambda _: spy)
    monkeypatch.setattr(domains, "_touch", touch)
    assert in_a_new_thread(lambda: [strays(), strays()]) == [(False, 0), (True, 0)]

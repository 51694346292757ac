"""The evidence by which machines and steps are judged, from the real kernel."""

import asyncio
import contextlib
import json
import mmap
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.errors import PipelineError
from cluster.runtime.nodes import probe, versions
from cluster.runtime.nodes.knocking import door_at
from cluster.runtime.worker.step_watch import StepWatch
from tests.support.live import wait_until


def test_a_knock_is_answered_for_a_process_that_accepts_nothing_but_not_once_it_has_ended():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        knock = door_at(*listener.getsockname())
        assert all(asyncio.run(knock()) for _ in range(20))
    assert not asyncio.run(knock())


@contextlib.contextmanager
def stepping(work):
    """One step, which repeats `work`."""
    has_ended = threading.Event()

    def step():
        while not has_ended.is_set():
            work()

    with ThreadPoolExecutor(1) as compute:
        done = (watch := StepWatch(compute)).submit(step)
        try:
            yield watch
        finally:
            has_ended.set()
        done.result()
    assert watch.stalled_s() == 0


@pytest.mark.parametrize("work", [lambda: time.sleep(0.01), lambda: None], ids=["waits", "spins"])
def test_a_step_that_gets_nowhere_is_stalled(work):
    with stepping(work) as watch:
        wait_until(lambda: watch.stalled_s() > 0.2)


def test_other_work_on_the_compute_thread_is_not_judged():
    with ThreadPoolExecutor(1) as compute:
        watch = StepWatch(compute)
        compute.submit((has_ended := threading.Event()).wait)
        readings = [watch.stalled_s() for _ in range(5)]
        has_ended.set()
    assert not any(readings)


def test_a_child_that_works_is_progress():
    with stepping(lambda: time.sleep(0.01)) as watch:
        wait_until(watch.stalled_s)
        with subprocess.Popen([sys.executable, "-c", "sum(range(10**7))"]):
            wait_until(lambda: watch.stalled_s() == 0)


def test_paging_in_weights_is_progress(tmp_path):
    with (tmp_path / "weights").open("w+b") as file, stepping(lambda: time.sleep(0.01)) as watch:
        file.write(bytes(1 << 20))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        wait_until(watch.stalled_s)
        reads = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        with mmap.mmap(file.fileno(), 0) as weights:
            assert not any(weights[:: mmap.PAGESIZE])
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == reads:
            pytest.skip("the temporary folder is in memory")
        assert watch.stalled_s() == 0


def test_code_has_changed_only_on_a_machine_that_joined_with_other_code(monkeypatch):
    monkeypatch.delenv(versions.VARIABLE, raising=False)
    versions.check_unchanged()
    monkeypatch.setenv(versions.VARIABLE, json.dumps(versions.installed()))
    versions.check_unchanged()
    monkeypatch.setenv(versions.VARIABLE, json.dumps(versions.installed() | {"Ray": "1.0"}))
    with pytest.raises(PipelineError, match="code changed since it joined"):
        probe.glance(1, 0)

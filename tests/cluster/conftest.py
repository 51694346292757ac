"""Two hosts for all the tests here. Each fixture first puts them in the state that it promises."""

import functools
import shutil
from pathlib import Path

import pytest

from tests.cluster.jobs import (
    ask,
    assert_all_is_freed,
    homes,
    living,
    log_with,
    ray_api,
    running_jobs,
    stop_job,
    submit_server,
)
from tests.support import hosts
from tests.support.faults import Traffic
from tests.support.hosts import DISK, HEAD, WORKER
from tests.support.live import wait_until
from tests.support.needs import unavailable

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="package")
def machines(tiny_model):
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.two_hosts() as (head, worker):
        for package in ("cluster", "serving"):
            shutil.copytree(ROOT / package, head.disk / "project" / package)
        shutil.copytree(tiny_model, head.disk / "project" / "model")
        (worker.disk / "site").mkdir()
        worker.environment["PYTHONPATH"] = f"{DISK}/site"
        for host in head, worker:
            host.environment["HF_HUB_CACHE"] = f"{DISK}/hub"
            host.environment["XDG_CACHE_HOME"] = f"{DISK}/cache"  # Or they would share copies.
        head.start_ray()
        yield head, worker


@pytest.fixture
def head(machines):
    return machines[0]


@pytest.fixture
def worker(machines):
    return machines[1]


@pytest.fixture
def no_job(head, worker):
    for name in running_jobs(head):
        stop_job(head, name)
    assert_all_is_freed(head, worker)
    wait_until(lambda: "stagecoach" not in ray_api(head, "serve/applications/")["applications"])


@pytest.fixture
def head_alone(head, worker, no_job):
    worker.lose_power()
    wait_until(lambda: len(living(head, "nodes")) == 1, every_s=0.5)


@pytest.fixture
def both_nodes(head, worker):
    if not worker.processes("raylet"):
        wait_until(lambda: len(living(head, "nodes")) == 1, every_s=0.5)
        worker.start_ray("--labels=rack=far")


@pytest.fixture
def idle(no_job, both_nodes):
    """Both nodes run Ray, and nothing of ours."""


@pytest.fixture
def server(head, both_nodes, request):
    """The name of a job that serves with one stage on each node."""
    if not (names := [name for name in running_jobs(head) if name.startswith("server")]):
        request.getfixturevalue("no_job")
        log_with(head, name := submit_server(head), "Serving")
        names = [name]
    for address in ask(head, "/v1/pipeline").json()["drained"]:
        ask(head, "/v1/pipeline/drain", {"node": address, "undo": True}).raise_for_status()
    wait_until(lambda: homes(head) == [HEAD, WORKER], 200, every_s=0.5)
    return names[0]


@pytest.fixture
def traffic(head, server):
    return Traffic.over(functools.partial(ask, head))

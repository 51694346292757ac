"""A cluster of `up` and `join` outlives its head, its engine, a split, a reboot and a removal."""

import contextlib
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest

from tests.cluster.jobs import assert_serves
from tests.support import hosts
from tests.support.live import wait_until
from tests.support.needs import unavailable
from tests.support.site import (
    STATE,
    Stream,
    pipeline_of,
    settled,
    unchanged_streams,
    view_of,
    without_power,
)


@pytest.fixture
def site(tiny_model):
    """Two hosts, of which only the first has the model."""
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(2) as (switch, first, second):
        shutil.copytree(tiny_model, first.disk / "model")
        join = first.run("stagecoach", "up", "--cpus=1").stdout.split()
        second.run(*join, "--cpus=1")
        yield SimpleNamespace(first=first, second=second, both=[first, second], join=join)
        print(*(host.run("stagecoach", "logs").stdout for host in (first, second)), sep="\n")
        assert hosts.packets_for_outside(switch) == 0


def members(host):
    return {member.name: member.state for member in view_of(host).members}


def test_streams_outlive_the_head_that_ran_their_command_and_it_returns_as_a_member(
    site, tiny_model
):
    first, second = site.both
    first.start("stagecoach", "serve", "model", "--stages=2")
    wait_until(lambda: view_of(second).listings)
    assert settled(site.both) == first
    with contextlib.ExitStack() as outage:
        with unchanged_streams([second]):
            outage.enter_context(without_power(first))
        assert_serves(second, "", tiny_model)
        assert members(second) == {"host1": "gone", "host2": "ready"}
        assert "host1" in second.run("stagecoach", "status").stdout
    assert "serves model" in first.run("stagecoach", "up").stderr
    assert settled(site.both) == second
    assert_serves(first, "", tiny_model)
    assert "host1 is gone" in second.run("stagecoach", "logs").stdout
    first.run("stagecoach", "stop")
    wait_until(lambda: not any(host.processes("StageWorker") for host in site.both))
    assert not view_of(second).listings


@pytest.mark.slow
def test_streams_outlive_the_engine_a_split_a_handover_and_new_secrets(site, tiny_model):
    first, second = site.both
    assert "Serving" in first.run("stagecoach", "serve", "model", "--detach").stdout
    settled(site.both)
    with unchanged_streams(site.both):
        first.processes("ray::Engine")[0].kill()
    with unchanged_streams(site.both):
        with first.unplugged():
            wait_until(lambda: view_of(second).head_host == second.address)
            assert [settled([host]) for host in site.both] == site.both
        head = settled(site.both)
    [other] = set(site.both) - {head}
    with unchanged_streams([other]):
        assert "goes on with" in head.run("stagecoach", "down").stdout
    with unchanged_streams([other]):
        other.run("stagecoach", "remove", head.address)
        settled([other])
    assert "was removed" in head.run(*site.join, code=1).stderr
    assert (
        "not for the cluster"
        in head.run(
            "stagecoach", "join", f"{other.address}:6379", "--token", site.join[-1], code=1
        ).stderr
    )
    new = other.run("stagecoach", "up").stdout.split()
    assert new[-1] == (other.disk / STATE / "token").read_text() != site.join[-1]
    head.run(*new)
    assert settled(site.both) == other
    assert_serves(head, "", tiny_model)


@pytest.mark.slow
def test_after_a_power_cut_either_machine_brings_the_model_back(site, tiny_model):
    first, second = site.both
    first.run("stagecoach", "serve", "model", "--stages=2", "--detach")
    settled(site.both)
    for host in site.both:
        host.lose_power()
    second.run(*site.join, "--cpus=1")
    settled([second])
    assert_serves(second, "", tiny_model)
    assert "brings back model" in second.run("stagecoach", "down").stdout
    first.run("stagecoach", "up")
    second.run("stagecoach", "join")
    assert settled(site.both) == first
    assert_serves(second, "", tiny_model)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_command_s_exit_ends_its_server_and_open_streams_finish(site, number):
    first, second = site.both
    command = first.start("stagecoach", "serve", "model")
    wait_until(lambda: view_of(second).listings)
    settled(site.both)
    stream = Stream(second, {"prompt": [5], "max_tokens": 400}, rest_s=300)
    wait_until(lambda: stream.arrivals)
    [process] = psutil.Process(command.pid).children()
    process.send_signal(number)
    command.wait(60)
    wait_until(lambda: not view_of(second).listings and not view_of(second).servers)
    stream.end()
    assert len(stream.answers) == 1 and not stream.failures


@pytest.mark.slow
def test_detach_needs_no_cluster(tiny_model):
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(1) as (_, host):
        failed = host.run("stagecoach", "serve", tiny_model, "--detach", "--stages=99", code=1)
        assert "99" in failed.stderr and not view_of(host).listings
        host.run("stagecoach", "serve", tiny_model, "--detach")
        assert_serves(host, "", tiny_model)
        assert "already serves" in host.run("stagecoach", "serve", tiny_model, code=1).stderr
        host.lose_power()
        host.run("stagecoach", "up")
        wait_until(lambda: (pipeline_of(host) or {}).get("state") == "ready", 200)
        assert_serves(host, "", tiny_model)

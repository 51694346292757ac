"""The parts of `up` and `join` that need no cluster."""

import os
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from cluster.errors import ConfigError
from cluster.runtime.membership import addresses, credentials, lifecycle, record
from cluster.runtime.membership.roster import Member, Roster
from serving.cli.arguments import parse
from serving.cli.own_cluster import is_own_cluster, use_own_cluster


def with_interfaces(monkeypatch, down=(), **interfaces):
    def entry(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return SimpleNamespace(family=family, address=address)

    found = {name: list(map(entry, listed.split())) for name, listed in interfaces.items()}
    states = {name: SimpleNamespace(isup=name not in down) for name in found}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)


def test_the_one_real_address_is_chosen(monkeypatch):
    usual = {"lo": "127.0.0.1 ::1", "docker0": "172.17.0.1", "wlan0": "192.168.1.9"}
    with_interfaces(monkeypatch, ["wlan0"], eth0="fe80::1%eth0 2001:db8::1 10.0.0.5", **usual)
    assert addresses.own_address(None) == addresses.own_address("eth0") == "10.0.0.5"
    assert addresses.own_address("docker0") == "172.17.0.1"
    with_interfaces(monkeypatch, lo="127.0.0.1")
    with pytest.raises(ConfigError, match="on no network"):
        addresses.own_address(None)


@pytest.mark.parametrize(
    "address",
    ["head", "head:", ":1", "a:0", "a:70000", "a:x", "http://a:1", "a:1/b", "a..b:1", "[:1"],
)
def test_a_malformed_head_is_named(address):
    with pytest.raises(ConfigError, match="should be HOST:PORT"):
        addresses.host_and_port(address)


@pytest.mark.parametrize(
    "flags", [["--token=hush hush"], ["--token", "a", "--tokens=hush"], ["-token", "hush"]]
)
def test_no_error_repeats_a_token(flags, capsys):
    with pytest.raises(SystemExit):
        parse(["join", "a:1", *flags])
    assert "hush" not in capsys.readouterr().err


def test_a_member_follows_its_address_to_a_new_lease(monkeypatch):
    with_interfaces(monkeypatch, lo="127.0.0.1", eth0="10.0.0.6")
    assert addresses.address_now(None, "10.0.0.5", []) == "10.0.0.6"
    assert addresses.address_now("eth0", "10.0.0.5", []) == "10.0.0.6"
    assert addresses.address_now("10.0.0.5", "10.0.0.5", []) == "10.0.0.5"
    with_interfaces(monkeypatch, lo="127.0.0.1")
    assert addresses.address_now(None, "10.0.0.5", []) == "10.0.0.5"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"XDG_STATE_HOME": str(tmp_path)})
    secrets = credentials.new_secrets()
    roster = Roster(secrets, {"id": Member("id", "", "own", "10.0.0.1", 6379, {})}, frozenset())
    assert secrets.token not in repr(roster) and secrets.key not in repr(roster)
    with record.changing():
        record.record(record.Machine("id", record.Flags(), 6379, is_founder=True))
        record.store(roster)


@pytest.mark.parametrize(
    ("address", "is_used"),
    [
        (None, True),
        ("auto", True),
        ("10.0.0.1:6379", True),
        ("local", False),
        ("10.0.0.2:1", False),
    ],
)
def test_the_token_goes_only_to_its_own_cluster(stored, address, is_used):
    with record.daemon_lock():
        assert is_own_cluster(address) == is_used
        assert is_used or use_own_cluster(address) == address
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_after_a_reboot_a_command_says_that_it_runs_alone(stored):
    with pytest.warns(UserWarning, match="this machine alone.*run `stagecoach up` again"):
        assert use_own_cluster(None) is None
    assert "RAY_ADDRESS" not in os.environ


def test_up_keeps_the_flags_of_a_released_state_folder_and_replaces_its_token(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with_interfaces(monkeypatch, eth0="10.0.0.5", eth1="192.168.1.5")
    monkeypatch.setattr(lifecycle, "why_not_listen", lambda *_: None)
    monkeypatch.setattr(
        lifecycle, "_launch", lambda *both: (record.record(both[0]), record.store(both[1]))
    )
    shutil.copytree(Path(__file__).parents[1] / "support/released/state", record.state_folder())
    (record.state_folder() / "head.json").rename(record.machine_file("json"))
    old = (record.state_folder() / "token").read_text()
    line = lifecycle.up(record.Flags(), print)
    assert line.startswith("stagecoach join 10.0.0.5:7000 --token ") and old not in line
    assert record.recorded().flags == record.Flags("10.0.0.5", 3, 7000, 7001)
    assert not record.first_record()

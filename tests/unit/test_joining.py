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
from cluster.runtime.membership.roster import Listing, Member, Roster
from serving.cli.arguments import parse
from serving.cli.own_cluster import is_own_cluster, use_own_cluster


def with_interfaces(monkeypatch, down=(), **interfaces):
    def entry(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        is_card = address.count(":") == 5
        return SimpleNamespace(family=psutil.AF_LINK if is_card else family, address=address)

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
    assert addresses.address_now(None, "eth0", "10.0.0.5", []) == "10.0.0.6"
    assert addresses.address_now("eth0", "eth0", "10.0.0.5", []) == "10.0.0.6"
    assert addresses.address_now("10.0.0.5", "eth0", "10.0.0.5", []) == "10.0.0.5"
    with_interfaces(monkeypatch, lo="127.0.0.1")
    assert addresses.address_now(None, "eth0", "10.0.0.5", []) == "10.0.0.5"


def test_a_member_returns_to_its_interface_once_the_cable_is_back(monkeypatch):
    both = {"eth0": "2001:db8::1 10.0.0.5", "wlan0": "192.168.1.9"}
    with_interfaces(monkeypatch, ["eth0"], **both)
    assert addresses.address_now(None, "eth0", "10.0.0.5", []) == "192.168.1.9"
    assert addresses.address_now("eth0", "eth0", "10.0.0.5", []) == "10.0.0.5"
    with_interfaces(monkeypatch, **both | {"eth0": "2001:db8::1"})  # Its lease has yet to come.
    assert addresses.address_now(None, "eth0", "192.168.1.9", []) == "192.168.1.9"
    with_interfaces(monkeypatch, **both)
    assert addresses.address_now(None, "eth0", "192.168.1.9", []) == "10.0.0.5"
    assert addresses.address_now(None, "", addresses.ALONE, []) == addresses.ALONE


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


@pytest.fixture
def no_daemon(tmp_path, monkeypatch):
    """`up` decides and records, but starts nothing."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with_interfaces(monkeypatch, eth0="10.0.0.5 52:54:00:00:00:01")
    monkeypatch.setattr(lifecycle, "why_not_listen", lambda *_: None)
    monkeypatch.setattr(
        lifecycle, "_launch", lambda *both: (record.record(both[0]), record.store(both[1]))
    )


def test_a_renamed_machine_keeps_its_cluster_and_another_in_its_home_has_none(
    no_daemon, monkeypatch
):
    line = lifecycle.up(record.Flags(), print)
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed.lan")
    assert lifecycle.up(record.Flags(), print) == line
    with_interfaces(monkeypatch, eth0="10.0.0.6 52:54:00:00:00:02")
    assert not record.recorded()


def test_a_damaged_key_is_named_and_deleting_it_keeps_the_models(no_daemon):
    line = lifecycle.up(record.Flags(), print)
    listing = Listing("id", "model", "/", {}, b"", record.recorded().id, True, 0, 25)
    record.store(record.stored_roster().with_listing(listing))
    (key := record.machine_file("pem")).write_text(key.read_text()[:-100])
    with pytest.raises(ConfigError, match=r"\.pem \(it is damaged\): delete it"):
        lifecycle.up(record.Flags(), print)
    key.unlink()
    assert lifecycle.up(record.Flags(), print) != line
    assert list(record.stored_roster().listings) == ["id"]


def test_a_founder_that_has_left_does_not_return_to_the_others_on_loopback(no_daemon):
    lifecycle.up(record.Flags(), print)
    roster = record.stored_roster().with_changed(record.recorded().id, absence="it left")
    record.store(roster.with_admitted(Member("other", "", "other", "10.0.0.6", 6379, {})))
    lifecycle.start_alone(print)
    assert [member.host for member in record.stored_roster().in_order] == [addresses.ALONE]


def test_up_keeps_the_flags_of_a_released_state_folder_and_replaces_its_token(
    no_daemon, monkeypatch
):
    with_interfaces(monkeypatch, eth0="10.0.0.5", eth1="192.168.1.5")
    shutil.copytree(Path(__file__).parents[1] / "support/released/state", record.state_folder())
    (record.state_folder() / "head.json").rename(record.machine_file("json"))
    old = (record.state_folder() / "token").read_text()
    line = lifecycle.up(record.Flags(), print)
    assert line.startswith("stagecoach join 10.0.0.5:7000 --token ") and old not in line
    assert record.recorded().flags == record.Flags("10.0.0.5", 3, 7000, 7001)
    assert not record.first_record()

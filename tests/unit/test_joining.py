"""The parts of `up` and `join` that need no cluster."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from cluster.errors import ConfigError
from cluster.runtime.membership import addresses, record
from serving.cli.arguments import parse
from serving.cli.own_cluster import use_own_cluster

MEMBER = record.Membership("10.0.0.1:6379", "hush", True, "10.0.0.1")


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
    assert "hush" not in capsys.readouterr().err + repr(MEMBER)


@pytest.fixture
def variables(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", found := {"XDG_STATE_HOME": str(tmp_path)})
    with record.changing():
        record.record(MEMBER)
    return found


@pytest.mark.parametrize(
    ("address", "is_used"),
    [(None, True), ("auto", True), (MEMBER.head, True), ("local", False), ("10.0.0.2:1", False)],
)
def test_the_token_goes_only_to_its_own_cluster(variables, capsys, address, is_used):
    with record.daemon_lock():
        use_own_cluster(address)
    assert (variables.get("RAY_AUTH_TOKEN") == "hush") == is_used
    assert (variables.get("RAY_ADDRESS") == MEMBER.head) == is_used
    assert (MEMBER.head in capsys.readouterr().err) == is_used


def test_after_a_reboot_a_command_says_that_it_runs_alone(variables):
    with pytest.warns(UserWarning, match="this machine alone.*run `stagecoach up` again"):
        use_own_cluster(None)
    assert "RAY_ADDRESS" not in variables

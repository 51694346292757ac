"""A real daemon on loopback, with no Ray: who is let in, and what each caller may ask."""

import asyncio
import contextlib
import logging
import socket
import ssl
import subprocess
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cluster.errors import ConfigError, PipelineError
from cluster.runtime.membership import (
    client,
    credentials,
    daemon,
    desk,
    joining,
    record,
    unit,
    view,
    wire,
)
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.presence import AskNews
from cluster.runtime.membership.roster import Listing, Member, Roster
from cluster.runtime.nodes import versions
from cluster.runtime.transport.net import free_port
from cluster.runtime.transport.peer import LinkError
from tests.support.live import wait_until

HOME = "127.0.0.1"


class NoDuties:
    def __init__(self, *_):
        pass

    def __getattr__(self, name):
        return asyncio.Event().wait


class Other:
    """Another machine, of which only its key exists."""

    def __init__(self, folder, name, **changes):
        pair, self.file = credentials.new_machine(), folder / f"{name}.pem"
        self.file.write_text("".join(pair))
        own = credentials.fingerprint(pair.certificate), pair.certificate, name, HOME, free_port()
        self.member = replace(Member(*own, versions.installed()), **changes)

    def join(self, token=None):
        address, token = f"{HOME}:{record.recorded().port}", token or current_token()
        return joining.ask_to_join(address, token, self.member)

    def ask(self, call):
        machine = record.recorded()
        sock = socket.create_connection((HOME, machine.port))
        with contextlib.closing(wire.BlockingLine(sock, self.file, machine.id, 10)) as line:
            return line.ask(call)


def current_token():
    return record.stored_roster().secrets.token


def members():
    with client.daemon() as line:
        return {member.name: member for member in line.ask(view.AskView()).members[1:]}


@pytest.fixture
def running(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(daemon, "Duties", NoDuties)
    monkeypatch.setattr(daemon, "_LOOK_S", 0.2)
    monkeypatch.setattr(asyncio.SelectorEventLoop, "add_signal_handler", lambda *_: None)
    monkeypatch.setattr(logging.getLogger("stagecoach"), "handlers", [])
    with record.changing():
        certificate, secrets = record.own_certificate(), credentials.new_secrets()
    own = Member(credentials.fingerprint(certificate), certificate, "own", HOME, free_port(), {})
    record.record(record.Machine(own.id, record.Flags(), own.port, True))
    record.store(Roster(secrets, {own.id: own}, frozenset([secrets.token])))
    thread = threading.Thread(target=asyncio.run, args=[daemon._main()], daemon=True)
    with record.daemon_lock():
        thread.start()
        wait_until(record.machine_file("pid").exists)
        yield
        with client.daemon() as line:
            line.ask(view.Depart("the test is over"))
        thread.join(10)


def test_the_token_admits_and_a_wrong_secret_does_not(running, tmp_path):
    other = Other(tmp_path, "other")
    with pytest.raises(PipelineError, match="refused the token"):
        other.join(current_token()[:-32] + "0" * 32)
    with pytest.raises(LinkError):
        other.ask(AskNews(other.member))
    assert members() == {}
    assert other.join().secrets.token == current_token()
    assert wait_until(lambda: other.ask(AskNews(other.member))).roster.is_member(other.member.id)


def test_nothing_is_sent_to_a_listener_that_lacks_the_pinned_key(tmp_path):
    impostor, heard = Other(tmp_path, "impostor"), []

    def listen():
        context, sock = wire.context(True, impostor.file), listener.accept()[0]
        with contextlib.suppress(OSError), context.wrap_socket(sock, server_side=True) as secured:
            heard.append(secured.recv(9999))

    with socket.create_server((HOME, 0)) as listener:
        (thread := threading.Thread(target=listen)).start()
        address, token = f"{HOME}:{listener.getsockname()[1]}", credentials.new_secrets().token
        with pytest.raises(PipelineError, match="so it was not sent"):
            joining.ask_to_join(address, token, impostor.member)
        thread.join()
    assert not any(heard)


def test_only_its_own_machine_may_command_a_daemon(running, tmp_path):
    other, third = Other(tmp_path, "other"), Other(tmp_path, "third")
    other.join(), third.join()
    sock = socket.create_connection((HOME, record.recorded().port))
    stranger = wire.BlockingLine(sock, None, credentials.pin_of(current_token()), 10)
    for caller in other, stranger:
        for call in view.AskView(), view.Depart(""), AskNews(third.member):
            with pytest.raises(PipelineError, match="not for this caller"):
                caller.ask(call)
    with pytest.raises(LinkError):
        stranger.ask(joining.Admit("x" * wire.MOST_BYTES_OF_STRANGERS, other.member))
    stranger.close()


@pytest.mark.parametrize(
    "frame",
    [
        wire.framed(b"\x1b[2J", is_error=True),
        wire.framed(b"\x92\xa1\xff\xc0"),
        wire.framed(b"\x92\xa1x" + b"\x91" * 16000),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
    ids=["error", "not text", "nested", "http"],
)
def test_what_is_no_call_ends_the_connection_and_is_not_logged(running, caplog, frame):
    sock = socket.create_connection((HOME, record.recorded().port), 10)
    with wire.context(False, None).wrap_socket(sock) as secured:
        secured.sendall(frame)
        assert secured.recv(1) == b""
    assert members() == {} and not [one for one in caplog.records if one.name == "asyncio"]


def test_a_running_member_corrects_what_another_s_roster_says_of_it(running):
    me, roster = record.recorded().id, record.stored_roster()
    with client.daemon() as line:
        line.ask(view.MergeRoster(roster.with_changed(me, absence="it has not finished joining")))
        client.view_when(line, lambda seen: seen.own.state != "left", 20, "it stayed absent")


def test_a_full_disk_keeps_no_server_from_stopping(running, monkeypatch):
    def fail(*_):
        raise ConfigError("No space left on device")

    with client.daemon() as line:
        line.ask(view.AddListing(Listing("id", "model", "/", {}, b"", "origin", True, 0, 25)))
        monkeypatch.setattr(record, "_write", fail)
        line.ask(view.StopListing("id", 0))
        assert not line.ask(view.AskView()).listings


def test_a_removed_machine_learns_nothing_and_one_that_was_away_gets_the_new_secrets(
    running, tmp_path
):
    gone, away, old = Other(tmp_path, "gone"), Other(tmp_path, "away"), current_token()
    gone.join(), away.join()
    with client.daemon() as line:
        line.ask(view.RemoveMember(gone.member.id))
    wait_until(lambda: current_token() != old)
    assert gone.ask(AskNews(gone.member)) is None
    assert away.ask(AskNews(away.member)).roster.secrets.token == current_token()
    with pytest.raises(PipelineError, match="not for the cluster"):
        Other(tmp_path, "disguised").join(old)
    with pytest.raises(PipelineError, match="was removed"):
        gone.join()
    assert list(members()) == ["away"]


def test_a_machine_of_another_version_stays_listed_with_the_reason(running, tmp_path):
    other = Other(tmp_path, "other", versions=versions.installed() | {"Ray": "0.0.1"})
    with pytest.raises(PipelineError, match=r"other has Ray 0\.0\.1 and .* has 2"):
        other.join()
    assert members()["other"].state == "refused" and "Ray 0.0.1" in members()["other"].detail


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_listing_outlives_its_command_only_if_it_is_detached(running, monkeypatch, is_detached):
    monkeypatch.setattr(desk, "_ORPHAN_S", 0)
    listing = Listing("id", "model", "/", {}, b"pinned", record.recorded().id, is_detached, 0, 25)
    marker = replace(listing, id="marker", route="/marker", is_detached=False)
    with client.daemon() as line:
        line.ask(view.AddListing(marker))
        line.ask(view.AddListing(listing))
        with pytest.raises(PipelineError, match="already serves model at the route /"):
            line.ask(view.AddListing(replace(listing, id="second")))
    wait_until(lambda: "marker" in record.stored_roster().stopped)
    wait_until(lambda: ("id" in record.stored_roster().listings) == is_detached)


def test_a_daemon_that_hangs_up_does_not_stop_its_command_s_server(monkeypatch):
    monkeypatch.setattr(desk, "_ORPHAN_S", 0)
    own = Member("own", "", "own", HOME, 1, {})
    roster = Roster(credentials.new_secrets(), {own.id: own}, frozenset())
    node = Node(own.id, roster, SimpleNamespace(store=lambda _: None))
    listing = Listing("id", "model", "/", {}, b"", own.id, False, 0, 25)

    async def hang_up():
        with contextlib.ExitStack() as undo:
            await (ending := desk.Desk(node, {}, print)).on_add_listing(
                view.AddListing(listing), undo
            )
            ending.is_departing = True
        await asyncio.sleep(0.01)

    asyncio.run(hang_up())
    assert list(node.roster.listings) == ["id"]


def test_ray_s_certificate_is_good_for_its_address_and_at_any_date(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with record.changing():
        record.write_secrets(secrets := credentials.new_secrets(), "10.0.0.5")
    files = record.ray_variables(secrets)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(files["RAY_TLS_SERVER_CERT"], files["RAY_TLS_SERVER_KEY"])
    caller = ssl.create_default_context(cafile=files["RAY_TLS_CA_CERT"])
    caller.verify_flags |= ssl.VERIFY_X509_STRICT
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = caller.wrap_bio(back, there, False, "10.0.0.5"), server.wrap_bio(there, back, True)
    for end in ends * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    seen = ends[0].getpeercert()
    assert "1970" in seen["notBefore"] and "9999" in seen["notAfter"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in record.state_folder().glob("*.key"))


def test_a_damaged_roster_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with record.changing():
        record.machine_file("roster").write_text('{"secrets": ')
    with pytest.raises(ConfigError, match=r"cannot read .*\.roster .*: delete it"):
        record.stored_roster()


def test_systemd_accepts_the_unit_and_it_holds_no_secret(running, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", '/odd "50%" \\ $path')
    monkeypatch.setenv("HF_TOKEN", "hush")
    (path := tmp_path / unit.NAME).write_text(text := unit.text())
    assert "hush" not in text and current_token() not in text
    assert r'Environment="HF_HOME=/odd \"50%%\" \\ $path"' in text
    try:
        checked = subprocess.run(
            ["systemd-analyze", "verify", path], capture_output=True, text=True
        )
    except FileNotFoundError:
        pytest.skip("it needs systemd-analyze")
    assert checked.returncode == 0 and unit.NAME not in checked.stderr, checked.stderr

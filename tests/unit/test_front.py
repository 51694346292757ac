"""A member's front on real sockets, with views that the test gives in its daemon's place."""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace

from cluster.config.parts import ServerSettings
from cluster.errors import ConfigError
from cluster.runtime.membership.presence import ServerNote
from cluster.runtime.membership.roster import Listing
from cluster.runtime.membership.view import MemberView, View
from cluster.runtime.transport.net import free_port, why_not_listen
from serving.cli import remote
from serving.deploy.certificate import check_certificate
from serving.service.front import Front
from tests.support.certificates import certificate
from tests.support.inline import inline_pipeline
from tests.support.live import wait_until
from tests.support.wires import Site, Sites

BODY = {"prompt": "Once", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
HOSTILE = "<b>two</b>\x1b[2J\nforged"
VERSIONS = {"Stagecoach": "0.1.0-abcdef12"}
MEMBERS = [
    MemberView("1", "one", "10.0.0.1", True, "ready", "", VERSIONS, 8, 32 * 10**9, [], 41e9),
    MemberView("2", HOSTILE, "10.0.0.2", False, "gone", f"it is {HOSTILE}", VERSIONS, 0, 0, []),
]


class Member:
    """It runs a front on a loop of its own."""

    def __init__(self, model):
        self.model, self.port, self.sites, self.note = model, free_port(), Sites(), None
        self.view = View(
            revision=0, me="1", members=MEMBERS, head_host="a", ray_address=None, pin="pin",
            listings=[], served={}, stopped={}, servers={}, why_no_server="the head is lost",
            address={"port": self.port}, own_host=None, front=None, is_port_lent=False,
            is_leaving=False,
        )  # fmt: skip

    async def run(self):
        self.loop, self.task = asyncio.get_running_loop(), asyncio.current_task()
        self.front = Front(self.view, lambda note: setattr(self, "note", note))
        with contextlib.suppress(asyncio.CancelledError):
            await self.front.run()
        self.front._listener._close()

    def tell(self, until, **changes):
        self.view = replace(self.view, **changes)
        self.loop.call_soon_threadsafe(self.front.follow, self.view)
        wait_until(lambda: until(self.note), 60)

    def serve(self, route="/", origin="1", **settings):
        (pipeline := inline_pipeline(self.model)).reset()
        pipeline.generator()
        self.sites["a", 1] = Site(pipeline, route)
        given = {"model": self.model, "route_prefix": route, **settings}
        listing = Listing("x", "tiny", route, given, b"", origin, True, 0, shutdown_wait=25)
        servers = {"x": ServerNote(route, "ready", "", {0: 1})}
        self.tell(lambda note: note.ready, listings=[listing], servers=servers, served={"x": 9})

    def ask(self, path, body=None, **options):
        url, method = self.note.urls[0] + path, "POST" if body else "GET"
        return httpx.request(method, url, json=body, trust_env=False, timeout=60, **options)


@contextlib.contextmanager
def running_member(model, monkeypatch):
    member = Member(model)
    monkeypatch.setattr("serving.engines.tcp.connect", member.sites.connect)
    monkeypatch.setattr("serving.service.speed._BYTES", 1 << 20)
    monkeypatch.setattr("gc.freeze", lambda: None)
    (thread := threading.Thread(target=asyncio.run, args=(member.run(),))).start()
    try:
        wait_until(lambda: member.note)
        yield member
    finally:
        member.loop.call_soon_threadsafe(member.task.cancel)
        thread.join()


@pytest.fixture
def member(tiny_model, monkeypatch):
    with running_member(tiny_model, monkeypatch) as running:
        yield running


@pytest.mark.parametrize(
    ("origin", "own_host", "key", "status"),
    [("2", None, None, 503), ("1", None, None, 200), ("2", "::", None, 200), ("2", None, "k", 401)],
)
def test_another_server_s_host_lays_no_model_open(member, origin, own_host, key, status):
    async def from_elsewhere():
        transport = httpx.ASGITransport(member.front.answer, client=("10.0.0.9", 1))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get("http://10.0.0.1/v1/models")

    member.tell(bool, own_host=own_host)
    member.serve(origin=origin, api_key=key)
    asking = asyncio.run_coroutine_threadsafe(from_elsewhere(), member.loop)
    assert asking.result().status_code == status
    assert member.ask("/v1/models", headers={"x-api-key": "k"}).status_code == 200


def test_with_no_model_it_is_small():
    code = "import serving.service.front, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "torch", "transformers", "numba"} & set(loaded)


def test_with_no_model_it_shows_the_page_and_the_members(member, capsys):
    assert member.ask("/dashboard").status_code == 200
    assert {member.ask(path).status_code for path in ("/health", "/v1/models")} == {503}
    assert "no model" in member.ask("/v1/completions", BODY).json()["error"]["message"]
    assert member.ask("/v1/pipeline", headers={"Host": "evil.example"}).status_code == 403
    assert wait_until(lambda: member.note.bytes_per_s) > 0
    remote.show(states := remote.Remote(member.note.urls[0], None).states(), False)
    said = capsys.readouterr().out
    for words in (
        "No model",
        "one (head)",
        "0.1.0-abcdef12",
        "41.0 GB/s",
        "32.0 GB",
        "(gone): it is",
    ):
        assert words in said
    assert "\x1b" not in said and "\nforged" not in said
    remote.show(states, True)
    assert [one["name"] for one in json.loads(capsys.readouterr().out)["members"]][1] == HOSTILE


def test_a_listing_has_its_route_and_its_key_and_waits_for_the_next_head(member):
    member.serve("/llm", api_key="secret")
    key = {"headers": {"Authorization": "Bearer secret"}}
    assert member.ask("/llm/v1/completions", BODY).status_code == 401
    assert member.ask("/v1/pipeline").status_code == 401  # The members are behind the key too.
    assert "try /llm" in member.ask("/llmx/v1/models", **key).text
    expected = member.ask("/llm/v1/completions", BODY, **key).json()["choices"]
    assert "vllm:generation_tokens_total{" in member.ask("/llm/metrics", **key).text

    servers = member.view.servers
    member.tell(lambda note: not note.ready, head_host=None, servers={})
    health, state = member.ask("/llm/health"), member.ask("/llm/v1/pipeline", **key).json()
    assert health.status_code == 503 and "the head is lost" in health.json()["detail"]
    assert (state["state"], len(state["members"])) == ("recovering", 2)
    threading.Timer(0.3, member.tell, [bool], {"head_host": "a", "servers": servers}).start()
    assert member.ask("/llm/v1/completions", BODY, **key).json()["choices"] == expected


def test_a_stop_lets_an_open_request_finish_where_it_began(member):
    address, port = member.view.address, free_port()
    member.tell(lambda note: note.urls[0].endswith(f":{port}"), address={"port": port})
    member.serve()
    member.tell(lambda note: not note.ready, head_host=None)
    asking = ThreadPoolExecutor().submit(member.ask, "/v1/completions", BODY)
    wait_until(lambda: member.front._served[0].shutdown._open)
    member.ask("/health")  # By its answer, the request has begun to wait.
    member.tell(lambda _: member.ask("/health").json()["state"] == "stopping",
                listings=[], stopped={"x": 60}, address=address)  # fmt: skip
    assert member.ask("/v1/completions", BODY).status_code == 503
    assert member.note.urls[0].endswith(f":{port}")
    member.tell(lambda note: not note.listings, head_host="a")
    assert asking.result().json()["usage"]["completion_tokens"] == 5
    assert member.note.urls[0].endswith(f":{member.port}") and not why_not_listen("127.0.0.1", port)


def test_it_gives_its_port_up_only_while_it_has_no_model_and_takes_it_back(member):
    place = "127.0.0.1", member.port
    member.tell(lambda note: note.problem, is_port_lent=True)
    with socket.create_server(place):
        member.tell(lambda note: "already in use" in note.problem, is_port_lent=False)
        assert member.ask("/health").json()["state"] == "idle"
    wait_until(lambda: not member.note.problem)
    with socket.create_server(place, reuse_port=True):  # As Serve's proxy does.
        wait_until(lambda: member.note.problem)
    wait_until(lambda: not member.note.problem)
    member.serve()
    member.tell(bool, is_port_lent=True)
    with pytest.raises(OSError):
        socket.create_server(place, reuse_port=True)
    assert member.note.urls == [f"http://127.0.0.1:{member.port}"]


def test_it_serves_https_and_its_own_commands_trust_it(member, tmp_path):
    files = certificate(tmp_path)
    member.tell(lambda note: "https" in note.urls[0], address={"port": member.port, **files})
    member.serve()
    [url] = member.note.urls
    assert remote.Remote(url, None, files["ssl_certfile"]).states()[0]["state"] == "ready"
    other = certificate(tmp_path, "other")["ssl_certfile"]
    for stranger in remote.Remote(url, None), remote.Remote(url, None, other):
        with pytest.raises(remote.PipelineError, match="is not trusted"):
            stranger.states()
    trust = ssl.create_default_context(cafile=files["ssl_certfile"])
    trust.check_hostname = False
    assert member.ask("/v1/completions", BODY, verify=trust).status_code == 200

    def is_renewed():
        with contextlib.suppress(remote.PipelineError):
            return remote.Remote(url, None, files["ssl_certfile"]).states()
        return None

    certificate(tmp_path)
    wait_until(is_renewed)


def test_a_bad_certificate_is_named(tmp_path):
    own, other = certificate(tmp_path), certificate(tmp_path, "other")
    (cut := tmp_path / "cut.crt").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n")
    for files, words in [
        (own | {"ssl_certfile": "/no/such"}, "cannot read the certificate /no/such"),
        (own | {"ssl_keyfile": str(tmp_path)}, "cannot read the private key"),
        (own | {"ssl_certfile": own["ssl_keyfile"]}, "holds no certificate"),
        (own | {"ssl_keyfile": None}, "holds no private key in PEM format: give --ssl-keyfile"),
        (own | {"ssl_certfile": None}, "needs its certificate"),
        (own | {"ssl_keyfile": other["ssl_keyfile"]}, "is not the key of"),
        (own | {"ssl_certfile": str(cut)}, "cannot use the certificate"),
        (certificate(tmp_path, "locked", b"word"), "has a password"),
    ]:
        with pytest.raises(ConfigError, match=words):
            check_certificate(ServerSettings(**files))
    (both := tmp_path / "both.pem").write_text(
        "".join(Path(path).read_text() for path in own.values())
    )
    check_certificate(ServerSettings(ssl_certfile=str(both)))

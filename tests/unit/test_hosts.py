"""A server with no key answers only to its own names, and no other site's page can use it."""

import socket

import pytest

from cluster.config import load_settings
from cluster.errors import ConfigError
from tests.unit.test_guards import CHANGE, KEY, application, client

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Attic")
    monkeypatch.setattr(socket, "getfqdn", lambda: "attic.home.example")


async def answered(hosts, **settings):
    http = client(application(**settings))
    replies = [await http.get("/v1/models", headers=KEY | {"Host": host}) for host in hosts]
    assert {reply.status_code for reply in replies} <= {200, 403}
    return [host for host, reply in zip(hosts, replies, strict=True) if reply.status_code == 200]


@pytest.mark.parametrize("prefix", ["", "/llm"])
async def test_another_name_is_refused_on_every_route(prefix):
    http = client(app := application(cors_origins="*"), prefix=prefix)
    routes = {(verb, path) for path, verbs in app.openapi()["paths"].items() for verb in verbs}
    routes |= {("get", path) for path in ("/", "/metrics", "/dashboard", "/openapi.json", "/none")}
    headers = {"Host": "other.example", "X-Forwarded-Host": "localhost"}
    headers |= {"Origin": "http://other.example", "Access-Control-Request-Method": "POST"}
    assert {("get", "/health"), ("get", "/v1/pipeline")} < routes
    for verb, path in routes | {("options", "/v1/completions")}:
        reply = await http.request(verb, path, headers=headers)
        assert reply.status_code == 403 and "--allowed-hosts" in reply.text, path


async def test_its_own_names_and_any_address_need_no_setting():
    own = [
        "localhost", "LocalHost.:8000", "chat.localhost:1", "127.0.0.1:8000", "0.0.0.0",
        "192.0.2.1:80", "[::1]:8000", "[fe80::1%25eth0]", "[2001:db8::1]", "attic:8000",
        "attic.local", "attic.home.example:8000", "host.docker.internal:8000", "",
    ]  # fmt: skip
    others = [
        "localhost.other.example", "notlocalhost", "127.0.0.1.other.example", "attic.other.example",
        "other.example:8000", "other.example.", "localhost@other.example", "cellar", "cellar.local",
    ]  # fmt: skip
    assert await answered(own + others, host="0.0.0.0") == own


async def test_further_names():
    hosts = ["llm.example:443", "a.llm.example", "a.b.svc", "svc", "bound.example"]
    given = {"allowed_hosts": "LLM.example:8000, *.svc", "host": "bound.example"}
    assert await answered(hosts, **given) == ["llm.example:443", "a.b.svc", "bound.example"]
    assert await answered(hosts, allowed_hosts="*") == await answered(hosts, api_key="s3cret")
    assert await answered(hosts, api_key="s3cret") == hosts
    http = client(application(allowed_hosts="llm.example"))
    assert (await http.post(CHANGE, headers={"Host": "llm.example"})).status_code == 403
    with pytest.raises(ConfigError, match=r"allowed_hosts.*should be a name"):
        load_settings("m", allowed_hosts="https://llm.example/")


@pytest.mark.parametrize("kind", [None, "text/plain", "application/x-www-form-urlencoded"])
async def test_no_body_that_another_site_s_page_can_send_without_asking_is_read(kind):
    headers = {"Origin": "https://other.example"} | ({"Content-Type": kind} if kind else {})
    http = client(application())
    reply = await http.post("/v1/completions", content=b'{"prompt":"a"}', headers=headers)
    assert reply.status_code == 400 and "sent as application/json" in reply.text

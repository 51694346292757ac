"""The guards of the real application, over a pipeline that only says what a test sets."""

import asyncio
import contextlib
import json
import random
import socket
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from fastapi import Request, Response
from pydantic import ValidationError

from cluster.config import load_settings
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.pipeline import Pipeline
from serving.api.openai.requests import MOST_MESSAGES, ChatBody
from serving.api.openai.tokens import TokenizeBody
from serving.api.streaming import EventStream
from serving.app import http_app
from serving.core.generation import Generator
from serving.core.text.json_shape import DEEPEST, JsonShape

KEY = {"Authorization": "Bearer s3cret"}
CHANGE = "/v1/pipeline/probe"
ELSEWHERE = "192.0.2.1"  # Only ever written into a scope. Nothing is sent there.
pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Recovering(Pipeline):
    state, waiters = "ready", 0

    async def available(self):
        self.waiters += 1
        await asyncio.Event().wait()


def as_stream(events):
    return EventStream(events, lambda: b": keep-alive\n\n", lambda: None)


def application(**given):
    description = SimpleNamespace(vocab_size=300, max_positions=64, has_state=False)
    settings = load_settings("m", **given)
    pipeline = Recovering(ModelInfo(None, description), settings.pipeline, RayExecutor())
    app = http_app(Generator(pipeline, settings.model), settings.server)
    app.state.pipeline = pipeline

    @app.post(CHANGE)
    @app.post("/length")
    async def length(request: Request):
        return len(await request.body())

    return app


def client(app, peer="127.0.0.1", prefix=""):
    transport = httpx.ASGITransport(app, root_path=prefix, client=(peer, 1))
    return httpx.AsyncClient(transport=transport, base_url=f"http://127.0.0.1:8000{prefix}")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()
        finally:
            server.should_exit = server.force_exit = True
            await running


@pytest.mark.parametrize("prefix", ["", "/llm/a"])
async def test_the_key_covers_every_route_but_health_and_the_page(prefix):
    http = client(app := application(api_key="s3cret"), prefix=prefix)
    routes = {(verb, path) for path, verbs in app.openapi()["paths"].items() for verb in verbs}
    routes |= {("get", path) for path in ("/metrics", "/openapi.json", "/dashboards", "/health/x")}
    assert ("post", "/v1/chat/completions") in routes
    for verb, path in routes - {("get", "/health")}:
        for value in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é".encode()):
            response = await http.request(verb, path, headers={"Authorization": value})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert "s3cre" not in response.text
    assert (await http.get("/health")).status_code == 200
    for path in ("/dashboard", "/dashboard/missing.js"):
        assert (await http.get(path)).status_code in (200, 404)
    for value in ("Bearer s3cret", "bearer  s3cret"):
        assert (await http.get("/v1/models", headers={"Authorization": value})).status_code == 200


@pytest.mark.parametrize(
    ("key", "peer", "headers", "status"),
    [
        (None, "127.0.0.1", {}, 200),
        (None, "::1", {"Host": "[::1]:8000"}, 200),
        (None, "::ffff:127.0.0.1", {"Host": "localhost"}, 200),
        (None, "127.0.0.1", {"Origin": "http://127.0.0.1:8000"}, 200),
        (None, ELSEWHERE, {}, 403),
        (None, ELSEWHERE, {"X-Forwarded-For": "127.0.0.1"}, 403),
        (None, "127.0.0.1", {"X-Forwarded-For": "127.0.0.1"}, 403),
        (None, "127.0.0.1", {"Host": "127.0.0.1.example", "Sec-Fetch-Site": "same-origin"}, 403),
        (None, "127.0.0.1", {"Origin": "http://127.0.0.1:9000"}, 403),
        (None, "127.0.0.1", {"Origin": "null"}, 403),
        (None, "127.0.0.1", {"Sec-Fetch-Site": "same-site"}, 403),
        ("s3cret", "127.0.0.1", {}, 401),
        ("s3cret", ELSEWHERE, KEY | {"Host": "llm.example"}, 200),
        ("s3cret", ELSEWHERE, KEY | {"Origin": "https://a", "Sec-Fetch-Site": "same-origin"}, 200),
        ("s3cret", ELSEWHERE, KEY | {"Origin": "https://a.example"}, 403),
        ("s3cret", ELSEWHERE, KEY | {"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)  # fmt: skip
async def test_who_may_change_the_pipeline(key, peer, headers, status):
    app = application(api_key=key)
    # Serve also hands over a path that merely begins with the letters of the prefix.
    for prefix, path in (("", CHANGE), ("/llm", f"/llm{CHANGE}"), ("/v", CHANGE)):
        url = f"http://127.0.0.1:8000{path}"
        assert (await client(app, peer, prefix).post(url, headers=headers)).status_code == status


async def test_other_machines_are_served_without_a_key_after_one_warning(caplog):
    http = client(application(), ELSEWHERE)
    assert [(await http.get("/v1/models")).status_code for _ in range(2)] == [200, 200]
    assert caplog.text.count("STAGECOACH_API_KEY is not set") == 1


async def test_a_large_body_is_refused_before_it_has_all_come():
    http, taken = client(application(max_body_bytes=100)), []

    async def chunks(count):
        for index in range(count):
            taken.append(index)
            yield b"x" * 10

    assert (await http.post("/length", content=chunks(1000))).status_code == 413
    assert len(taken) == 11
    declared = await http.post("/length", content=chunks(11), headers={"Content-Length": "110"})
    assert (declared.status_code, len(taken)) == (413, 11)
    assert (await http.post("/length", content=chunks(10))).json() == 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_deep_nesting_is_refused(encoding):
    http = client(application())
    for depth, status in ((DEEPEST, 200), (DEEPEST + 1, 400), (100_000, 400)):
        text = '["\u2200",' + "[" * (depth - 1) + "]" * depth  # In UTF-16, it holds a quote's byte.
        assert (await http.post("/length", content=text.encode(encoding))).status_code == status


def counts(value):
    """The values that hold no others, and the objects, arrays and strings."""
    if not isinstance(value, dict | list):
        return 1, isinstance(value, str)
    keys = len(value) if isinstance(value, dict) else 0
    values, objects = zip(*map(counts, value.values() if keys else value), strict=True)
    return sum(values), sum(objects) + keys + 1


def test_json_is_measured_as_a_parser_would():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('[]{}"\\é\n', k=rng.randrange(6)))

    def value(depth):
        if not depth:
            return text()
        items = [value(depth - 1), *(value(rng.randrange(depth)) for _ in range(rng.randrange(2)))]
        rng.shuffle(items)
        return rng.choice([items, {f"{i}{text()}": item for i, item in enumerate(items)}])

    for _ in range(300):
        depth = rng.randrange(1, 8)
        written = json.dumps(value(depth), ensure_ascii=rng.random() < 0.5)
        shape = JsonShape(written.encode())
        assert shape.nests_deeper(depth - 1) and not shape.nests_deeper(depth), written
        assert (shape.values, shape.objects) == counts(json.loads(written)), written


@pytest.mark.parametrize(
    ("settings", "room"), [({"max_num_seqs": 2, "max_queued_requests": 3}, 5), ({}, 256)]
)
async def test_requests_that_wait_for_a_recovery_fill_the_queue(settings, room):
    http = client(app := application(**settings))
    body = {"prompt": "a", "stream": True}
    held = [asyncio.create_task(http.post("/v1/completions", json=body)) for _ in range(room)]
    await until(lambda: app.state.pipeline.waiters == room)
    assert (await http.post("/length")).status_code == (429 if settings else 200)
    assert (await http.get("/health")).status_code == (await http.post(CHANGE)).status_code == 200
    for task in held:
        task.cancel()
    await asyncio.wait(held)
    assert (await http.post("/length")).status_code == 200


@pytest.mark.parametrize("path", ["/", "/generate", "/generate_stream", "/v1/completions"])
async def test_refusals_speak_the_dialect_that_was_asked(path):
    app = application(api_key="s3cret", max_body_bytes=100, max_queued_requests=2)
    http = client(app, prefix="/llm")
    responses = [await http.post(path)]
    responses += [await http.post(path, content=b"[" * size, headers=KEY) for size in (101, 99)]
    app.state.pipeline.scheduler.waiting.extend(["one request's", "two choices"])
    responses.append(await http.post(path, headers=KEY))
    assert responses[-1].headers["retry-after"] == "1"
    statuses, bodies = [r.status_code for r in responses], [r.json() for r in responses]
    if path.startswith("/v1"):
        assert statuses == [401, 413, 400, 429]
        codes = [body["error"]["code"] for body in bodies]
        assert codes == ["invalid_api_key", None, None, "rate_limit_exceeded"]
    else:
        assert statuses == [401, 413, 422, 429]
        kinds = [body["error_type"] for body in bodies if isinstance(body["error"], str)]
        assert kinds == ["unauthorized", "validation", "validation", "overloaded"]


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_client_that_stops_reading_is_dropped(streamed, caplog):
    app, closed = application(client_timeout=0.2), []

    async def endless():
        try:
            while True:
                yield b"x" * 10_000
        finally:
            closed.append(True)

    @app.post("/flood")
    async def flood():
        return as_stream(endless()) if streamed else Response(b"x" * 50_000_000)

    async with listening(app) as address:
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"POST /flood HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await until(lambda: "was dropped" in caplog.text and (closed or not streamed))
        assert len(await reader.read()) < 25_000_000  # What the kernel holds, and then the end.
        writer.close()


async def test_a_slow_answer_is_no_stall_and_a_large_one_comes_whole():
    app, content = application(client_timeout=0.01), random.Random(0).randbytes(200_000)

    async def slowly():
        for _ in range(2):
            await asyncio.sleep(0.05)
            yield content

    app.get("/slow")(lambda: as_stream(slowly()))
    app.get("/large")(lambda: Response(content))
    assert (await client(app).get("/slow")).content == content * 2
    assert (await client(app).get("/large")).content == content


async def test_a_client_that_stops_sending_gives_up_its_place():
    async with listening(application(client_timeout=0.05)) as address:
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"POST /length HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert (await reader.read()).startswith(b"HTTP/1.1 408")
        writer.close()


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [
        ("{" + " " * 14 + "}", 400_000, "400000 JSON objects"),
        ("[" + " " * 14 + "]", 400_000, "400000 JSON objects"),
        ('""', 400_000, "400000 JSON objects"),
        ("1", 2_000_001, "2000000 JSON values"),
    ],
)
async def test_too_many_values_are_refused_unparsed_unless_the_limit_is_raised(item, count, words):
    body = f"[{','.join([item] * count)}]"
    refusal = await client(application()).post("/length", content=body)
    assert refusal.status_code == 400 and words in refusal.text
    roomy = client(application(max_body_bytes=16 << 20))
    assert (await roomy.post("/length", content=body)).json() == len(body)


async def test_a_body_of_little_but_empty_objects_is_refused_sooner():
    refusal = await client(application()).post("/length", content=f"[{'{},' * 200_000}1]")
    assert refusal.status_code == 400 and "45692 JSON objects" in refusal.text


def test_every_list_in_a_request_has_a_limit():
    def lists(schema):
        for part in schema.values() if isinstance(schema, dict) else schema:
            if isinstance(part, dict) and part.get("type") == "array":
                yield part
            if isinstance(part, dict | list):
                yield from lists(part)

    schemas = application().openapi()["components"]["schemas"]
    found = list(lists({k: v for k, v in schemas.items() if "ValidationError" not in k}))
    assert len(found) > 10 and [one for one in found if "maxItems" not in one] == []


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (ChatBody, {"messages": [{}] * MOST_MESSAGES}),
        (TokenizeBody, {"messages": [{}] * MOST_MESSAGES}),
        (ChatBody, {"messages": [{"role": "user"}], "stop_token_ids": ["a"] * 100_000}),
    ],
)
def test_validation_of_a_long_list_stops_at_its_first_error(body, fields):
    with pytest.raises(ValidationError) as caught:
        body.model_validate(fields)
    assert caught.value.error_count() == 1


async def test_a_change_to_the_pipeline_has_a_small_limit_of_its_own():
    assert (await client(application()).post(CHANGE, content=b" " * 65_537)).status_code == 413


async def test_a_compressed_body_is_refused_by_name():
    headers = {"Content-Encoding": "gzip"}
    reply = await client(application()).post("/length", content=b"\x1f\x8b", headers=headers)
    assert reply.status_code == 415 and "'gzip'" in reply.json()["error"]["message"]


async def test_only_the_listed_sites_may_call_from_a_browser_and_none_may_change_the_pipeline():
    site, allow = "https://chat.example", "access-control-allow-origin"
    http = client(application(cors_origins="https://Chat.example/, http://b:1", api_key="s3cret"))
    asking = {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, content-type, x-stainless-os"
    preflight = await http.options("/length", headers=asking | {"Origin": site})
    assert (preflight.status_code, preflight.headers[allow]) == (200, site)
    for key, status in ((KEY, 200), ({}, 401)):
        reply = await http.post("/length", headers=key | {"Origin": site})
        assert (reply.status_code, reply.headers[allow]) == (status, site)
    assert (await http.post(CHANGE, headers=KEY | {"Origin": site})).status_code == 403
    for other, origin in ((http, "https://else.example"), (client(application()), site)):
        assert (
            allow
            not in (await other.options("/length", headers=asking | {"Origin": origin})).headers
        )

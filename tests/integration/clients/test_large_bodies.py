"""The work that a large body causes. `benchmarks.stalls` has the times."""

import asyncio
import json
import random
import re
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.bodies import CHAT, KINDS, body_of
from cluster.engine.request import Output
from cluster.messages import Sample
from serving.api import encoding
from serving.core import threads
from serving.core.text import tokenizer
from serving.core.text.windows import WINDOW
from tests.integration.clients.scripted import Scripted

SIZE, SLACK = 300_000, 3_000_000  # The slack is for what does not grow with the body.
JSON = {"Content-Type": "application/json"}
SOME = set(random.Random(0).sample(KINDS, 24))
EVERY = [
    pytest.param(k, id=" ".join(k), marks=() if k in SOME else pytest.mark.slow) for k in KINDS
]
IDS, TURNS = ("ids", "ids as floats"), ("messages", "calls")
# By place: the items that belong there, and why a list of any others is refused.
LISTS = {
    "messages": (TURNS, r"messages\.0"),
    "parts": (["parts"], "parts that each have a type"),
    "tools": ((), "at most 512 items|a tool should be"),
    "schema": ((), "at most 262144 bytes"),
    "prompt": (IDS, "2048 choices|has token id"),
    "stop": ((), "at most 64 items"),
    "messages to tokenize": (TURNS, r"messages\.0"),
    "ids to detokenize": (IDS, "has token id"),
    "Anthropic's messages": (["messages"], r"messages\.0|from 1 to 16384 messages"),
    "blocks": (["parts"], "messages: |parts that each have a type"),
    "Anthropic's tools": ((), r"tools(\.0|: List)"),
    "items": ((*TURNS, "parts"), "input: expected a list"),
    "tools of a response": ((), r"tools(\.0|: )"),
    "TGI stop": ((), "at most 64 items"),
}
TEXTS = {
    "schema": "should be a JSON object",
    "model": "not served here",
    "image": "takes no images",
}
ANY_LENGTH = "tokenize", "truncate", "template variable", "ignored field"


def reason_to_refuse(form, place, filler):
    if filler in ("empty objects", "empty lists", "small objects"):
        return "JSON objects and arrays"
    if form == "list" and place in LISTS and filler not in LISTS[place][0]:
        return LISTS[place][1]
    if form == "text" and place in TEXTS:
        return TEXTS[place]
    return None if place.endswith(ANY_LENGTH) else "maximum context length|prompt is too long"


@pytest.fixture(scope="module")
def server(model):
    (server := Scripted(model)).says("a" * 9000)
    server.post(CHAT, json={"messages": [{"role": "user"}], "guided_regex": "a+", "max_tokens": 1})
    return server


def with_calls_on_the_loop(work):
    """The result of a coroutine, and how many functions the event loop's own thread called."""
    calls = 0

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    async def counted():
        sys.setprofile(count)
        try:
            return await work
        finally:
            sys.setprofile(None)

    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, counted()).result(), calls


@pytest.mark.parametrize("kind", EVERY)
def test_any_body_takes_bounded_memory_and_little_of_the_event_loop(server, kind, monkeypatch):
    path, body = body_of(kind, SIZE)
    inner, lengths = server.generator.tokenizer._inner, [0]
    encode = inner.encode
    monkeypatch.setattr(inner, "encode", lambda t, **o: lengths.append(len(t)) or encode(t, **o))
    tracemalloc.start()
    try:
        reply, calls = with_calls_on_the_loop(server.send("POST", path, content=body, headers=JSON))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A body that was turned away sooner than it should be would pass every bound below.
    if reason := reason_to_refuse(*kind):
        status = 404 if kind[1] == "model" else 422 if path == "/generate" else 400
        assert reply.status_code == status and re.search(reason, reply.text), reply.text[:300]
        assert len(reply.content) < 3000
    else:
        assert reply.status_code == 200, reply.text[:300]
    # The answer is held as objects, as bytes and by the client.
    assert peak < 20 * len(body) + SLACK + 4 * len(reply.content)
    assert max(lengths) <= WINDOW  # The tokenizer's own memory is not traced.
    assert sum(lengths) < 3 * WINDOW or kind[1].endswith(("tokenize", "truncate"))
    assert calls < 30_000 + 20 * body.count(b'"role"')  # Only messages are handled one by one.


@pytest.mark.parametrize("place", ["message", "arguments"])
def test_a_huge_text_that_cannot_fit_is_not_rendered(server, place, monkeypatch):
    monkeypatch.delattr(tokenizer.Tokenizer, "render_chat")
    path, body = body_of(("text", place, "words"), 2 * threads.HUGE)
    reply = server.post(path, content=body, headers=JSON)
    assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_tokens_and_their_text_have_limits(server, monkeypatch):
    monkeypatch.setattr(tokenizer, "MOST_TOKENS", 50_000)
    monkeypatch.setattr(tokenizer, "_MOST_DECODED", 50_000)
    for path, body, words in [
        ("/tokenize", {"prompt": "a" * 60_000}, "more than 50000 tokens"),
        ("/detokenize", {"tokens": [65] * 60_000}, "more than 50000 characters"),
    ]:
        reply = server.post(path, json=body)
        assert reply.status_code == 400 and words in reply.text


def test_copies_of_a_prompt_have_a_limit(server, monkeypatch):
    monkeypatch.setattr("serving.core.generation.MOST_PROMPT_TOKENS", 999)
    reply = server.post("/v1/completions", json={"prompt": [1] * 100, "n": 10})
    assert reply.status_code == 400 and "prompt tokens times n" in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_answer_is_built_off_the_event_loop(server, stream, monkeypatch):
    scored = Sample(65, -1.0, tuple((token, -1.0) for token in range(65, 85)))

    def submit(request, listener):
        request.scores.samples.extend([scored] * 3999)
        listener(Output(request, scored, "length"))

    monkeypatch.setattr(server.pipeline, "submit", submit)
    body = {"prompt": [65] * 4000, "prompt_logprobs": 20, "max_tokens": 1, "stream": stream}
    reply, calls = with_calls_on_the_loop(server.send("POST", "/v1/completions", json=body))
    [choice] = json.loads(reply.text.removeprefix("data: ").partition("\n")[0])["choices"]
    assert [len(entry) for entry in choice["prompt_logprobs"][1:]] == [20] * 3999
    assert calls < 80_000  # Fewer than one for each logprob.


def test_an_answer_encoded_in_parts_is_the_same_json():
    draw = random.Random(0)

    def value(depth):
        if not depth or draw.random() < 0.2:
            return draw.choice([None, 1.5, "é\u2028", [], {}, list(range(draw.randrange(600)))])
        items = [value(depth - 1) for _ in range(draw.randint(1, 3))]
        return draw.choice([items, dict(zip(("index", "é", "b"), items, strict=False))])

    for content in (value(4) for _ in range(200)):
        assert b"".join(encoding._in_parts(content)) == encoding.JsonResponse(content).body


def test_a_small_request_waits_for_no_large_one(server):
    release = threading.Event()

    async def ask():
        large = [
            asyncio.create_task(threads.in_thread(threads.LARGE, release.wait)) for _ in range(40)
        ]
        try:
            return await server.send("POST", "/v1/completions", json={"prompt": "a"})
        finally:
            release.set()
            await asyncio.gather(*large)

    assert with_calls_on_the_loop(ask())[0].status_code == 200

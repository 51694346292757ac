"""Four stages with a tiny token budget and a tiny KV pool, behind Serve's proxy."""

import asyncio
import contextlib
import functools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from benchmarks.launch import free_port
from cluster.config import load_settings
from cluster.runtime.model_info import inspect_model
from cluster.runtime.ray_env.connect import connected
from serving.deploy.server import serving
from tests.support import tiny
from tests.support.faults import Traffic
from tests.support.live import assert_like_transformers, events, wait_until
from tests.support.raw_http import assert_an_offer_of_http2_is_passed_over

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
EOS_PROMPTS = [[1, 2, 3], [9, 8, 7]]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Its two EOS ids are the third tokens that it gives for `EOS_PROMPTS`."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("http") / "model")
    eos = [tiny.oracle_greedy(tiny_model, prompt, 3)[2] for prompt in EOS_PROMPTS]
    config = {"eos_token_id": eos, "do_sample": True, "temperature": 0.7, "top_k": 9}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return str(folder)


@contextlib.contextmanager
def started(model):
    given = {"max_num_batched_tokens": 7, "kv_cache_tokens": 256, "served_model_name": "tiny"}
    settings = load_settings(model, stages=4, port=free_port(), shutdown_wait=1, **given)
    with (
        connected("local"),
        serving(inspect_model(settings), settings, print) as server,
        httpx.Client(base_url=server.url, timeout=200, trust_env=False) as client,
    ):
        wait_until(lambda: client.get("/health").status_code == 503)
        assert client.post("/v1/completions", json=body([1])).status_code == 503
        server.wait_until_ready(lambda _: None)
        yield server, client


@pytest.fixture(scope="module")
def running(model):
    """Returns the server and its client. It starts a new server if a test has stopped the last."""
    with contextlib.ExitStack() as stack:
        latest = []

        def current():
            if not latest or state(latest[1])["state"] != "ready":
                stack.close()
                latest[:] = stack.enter_context(started(model))
            return latest

        yield current


@pytest.fixture
def server(running):
    return running()[0]


@pytest.fixture
def http(running):
    return running()[1]


@pytest.fixture(autouse=True)
def no_leak(http):
    yield
    if state(http)["state"] == "ready":
        keys = "kv_used_tokens", "requests_running", "requests_waiting"
        wait_until(lambda: not any(map(state(http).get, keys)), 30)


def state(http):
    return http.get("/v1/pipeline").json()


def body(prompt, **fields):
    defaults = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt} | defaults | fields


def complete(http, prompt, **fields):
    response = http.post("/v1/completions", json=body(prompt, **fields))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def stream(http, prompt, **fields):
    with http.stream("POST", "/v1/completions", json=body(prompt, stream=True, **fields)) as reply:
        return [event["choices"][0] for event in events(reply)]


def random_prompts(count, seed):
    draw = random.Random(seed)
    return [draw.choices(range(256), k=draw.randint(1, 36)) for _ in range(count)]


def test_the_pipeline_describes_itself(http, model):
    stages = state(http)["stages"]
    assert [(s["start_layer"], s["end_layer"]) for s in stages] == [(i, i + 1) for i in range(4)]
    assert [s["has_embedding"] for s in stages] == [s["has_lm_head"] for s in stages[::-1]]
    assert len({pid for s in stages for pid in s["pids"]}) == 4
    assert http.get("/health").json()["state"] == "ready"
    [card] = http.get("/v1/models").json()["data"]
    assert (card["id"], card["root"], card["max_model_len"]) == ("tiny", model, 512)


def test_64_prompts_at_once_each_equal_their_run_alone(http, tiny_model):
    prompts, before = random_prompts(64, seed=0), state(http)["preemptions"]
    sampling = {"temperature": 1.0, "seed": 11, "max_tokens": 20}
    alone = complete(http, prompts[0], **sampling)
    with ThreadPoolExecutor(65) as pool:
        answers = pool.map(lambda prompt: complete(http, prompt, logprobs=0), prompts)
        assert pool.submit(complete, http, prompts[0], **sampling).result() == alone
    for prompt, answer in zip(prompts, answers, strict=True):
        logprobs = [[value] for value in answer["logprobs"]["token_logprobs"]]
        assert_like_transformers(tiny_model, prompt, answer["token_ids"], logprobs)
    assert state(http)["preemptions"] > before


def test_clients_that_leave_harm_no_other_and_free_their_blocks(http, tiny_model):
    draw, prompts = random.Random(1), random_prompts(6, seed=1)

    async def crowd():
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(
            base_url=http.base_url, timeout=200, limits=limits, trust_env=False
        ) as client:
            bodies = [body([7] * 60, max_tokens=190, stream=bool(i % 2)) for i in range(32)]
            leavers = [asyncio.create_task(client.post("/v1/completions", json=b)) for b in bodies]
            seen = {"requests_running": 0, "requests_waiting": 0}
            while seen["requests_running"] + seen["requests_waiting"] < 32:  # The engine has all.
                assert not any(leaver.done() for leaver in leavers)
                seen = (await client.get("/v1/pipeline")).json()
            assert seen["requests_waiting"] > 0
            stayers = asyncio.gather(
                *(client.post("/v1/completions", json=body(p)) for p in prompts)
            )
            for leaver in draw.sample(leavers, 32):
                # Paced by steps, so that their count does not grow with the machine's speed.
                due = seen["steps"] + draw.randint(1, 15)
                while seen["steps"] < due and not leaver.done():
                    seen = (await client.get("/v1/pipeline")).json()
                leaver.cancel()
            return await stayers

    steps = state(http)["steps"]
    for prompt, response in zip(prompts, asyncio.run(crowd()), strict=True):
        assert response.json()["choices"][0]["token_ids"] == tiny.oracle_greedy(
            tiny_model, prompt, 8
        )
    wait_until(lambda: state(http)["kv_used_tokens"] == 0)
    assert state(http)["steps"] - steps < 1500  # Run to their ends, they would take over 4000.


def test_health_answers_while_a_huge_prompt_is_tokenized(http):
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(http.post, "/tokenize", json={"prompt": "lorem ipsum " * 150_000})
        answers = 0
        while not huge.done():
            answers += http.get("/health").status_code == 200
    assert huge.result().json()["count"] == 1_800_001 and answers >= 5


def test_the_proxy_keeps_a_body_that_comes_with_an_offer_of_http2(http):
    assert_an_offer_of_http2_is_passed_over(http.base_url)


def test_the_proxy_passes_on_the_host_that_a_client_names(http):
    for host, status in ("other.example", 403), ("chat.localhost:1", 200):
        assert http.get("/v1/pipeline", headers={"Host": host}).status_code == status


def test_a_stream_joins_to_the_whole_text_wherever_it_is_cut(http, tiny_model):
    """Random bytes are full of split characters, and of ids that the tokenizer lacks."""
    decode = AutoTokenizer.from_pretrained(tiny_model).decode
    for seed in range(6):
        fields = {"temperature": 3.0, "top_k": -1, "seed": seed, "max_tokens": 9 + seed}
        whole, pieces = complete(http, "é😀", **fields), stream(http, "é😀", **fields)
        assert "".join(piece["text"] for piece in pieces) == whole["text"]
        assert whole["text"] == decode(whole["token_ids"], skip_special_tokens=True)
        assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]


def test_a_stop_string_ends_a_request_once_with_its_next_batch_in_flight(http):
    fields = {"temperature": 3.0, "top_k": -1, "seed": 1, "max_tokens": 60}
    text = complete(http, "go", **fields)["text"]
    at = next(i for i in range(5, len(text)) if text[i : i + 2].isascii())
    stop, near_miss = text[at : at + 2], text[1:3] + "never"
    pieces = stream(http, "go", stop=[stop, near_miss], **fields)
    assert "".join(piece["text"] for piece in pieces) == text.partition(stop)[0]
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert complete(http, "go", stop=stop, **fields)["text"] == text.partition(stop)[0]


def test_either_eos_stops_unless_ignored(http):
    ends = set()
    for prompt in EOS_PROMPTS:
        stopped, ignored = complete(http, prompt, ignore_eos=False), complete(http, prompt)
        assert (
            stopped["finish_reason"] == "stop" and stopped["token_ids"] == ignored["token_ids"][:3]
        )
        assert ignored["finish_reason"] == "length" and len(ignored["token_ids"]) == 8
        ends.add(stopped["token_ids"][-1])
    assert len(ends) == 2


def test_one_bos_for_text_and_chat_and_none_added_to_ids(http):
    chat = http.post(CHAT, json=body(None, messages=HELLO)).json()["choices"][0]
    answers = chat, complete(http, "hello"), complete(http, [5, 6])
    assert [answer["prompt_token_ids"].count(tiny.BOS) for answer in answers] == [1, 1, 0]


def test_sampling_left_out_follows_the_generation_config(http):
    def drawn(**fields):
        return complete(http, "a", **{"seed": 4, "max_tokens": None} | fields)["token_ids"]

    assert (
        drawn(temperature=None) == drawn(temperature=0.7, top_k=9) != drawn(temperature=1, top_k=0)
    )
    assert len(drawn()) == 16
    assert drawn(temperature=2, seed=None) != drawn(temperature=2, seed=None)


def test_the_openai_client(http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    asked = {"model": "tiny", "max_completion_tokens": 5, "seed": 2, "n": 2, "logprobs": True}
    asked |= {"top_logprobs": 3, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(messages=HELLO, **asked)
    *chunks, last = client.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **asked
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [e for piece in own for e in piece.logprobs.content] == choice.logprobs.content
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 5
    assert last.choices == [] and last.usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (23, 10)
    several = client.completions.create(model="tiny", prompt=["a", "b"], max_tokens=2, logprobs=2)
    assert [choice.index for choice in several.choices] == [0, 1]
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        client.completions.create(model="other", prompt="a")


BAD_BODIES = [
    (body(""), "the prompt is empty"),
    (body([]), "the prompt is empty"),
    (body(None), "prompt: Field required"),
    (body(5), "prompt should be text or token ids"),
    (body([-1]), "token id -1"),
    (body([tiny.VOCAB]), "token id 300"),
    (body([1, True]), "token id True"),
    (body("\ud83d"), "surrogate"),
    (body("a", max_tokens=0), "max_tokens"),
    (body("a", max_tokens=300), "302 tokens (2 in the prompt, 300 in the completion), which"),
    (body([1] * 512), "maximum context length is 256 tokens"),
    (body("a", temperature=float("nan")), "temperature"),
    (body("a", top_p=0), "top_p"),
    (body("a", seed="x"), "seed"),
    (body("a", stop=[""]), "stop"),
    (body("a", logprobs=21), "logprobs"),
    (body("a", best_of=3), "best_of is not supported"),
    (body(None, messages=[]), "messages"),
    (body(None, messages=[{"role": "wizard"}]), "messages.0.role"),
    (body(None, messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "have a url"),
    (body(None, messages=[{"role": "user", "content": [{"type": "file"}]}]), "only text"),
    (body(None, messages=HELLO, chat_template_kwargs={"chat_template": "x"}), "template variable"),
]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_bad_request_gets_400_before_any_stream_or_step(http, streamed):
    steps, headers = state(http)["steps"], {"Content-Type": "application/json"}
    cases = [(json.dumps(b | {"stream": streamed}), words) for b, words in BAD_BODIES]
    for content, words in [*cases, ("{", "not valid JSON"), ("[1]", "a JSON object")]:
        path = CHAT if "messages" in content else "/v1/completions"
        response = http.post(path, content=content, headers=headers)
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error"), content
        assert words in error["message"]
    assert http.get("/v1/nothing").json()["error"]["message"] == "Not Found"
    assert state(http)["steps"] == steps


def send(http, path, body=None):
    return http.post(path, json=body) if body else http.get(path)


def test_a_spare_replaces_a_killed_stage_mid_stream(http):
    traffic = Traffic.over(functools.partial(send, http))
    [spare] = wait_until(lambda: [spare["pid"] for spare in state(http)["spares"] if spare["pid"]])
    assert "stage 2 (layers 2-2) on node" in traffic.survives(2)
    assert traffic.pids()[2] == spare
    assert http.get("/health").json() == {"state": "ready", "detail": ""}


def test_changes_that_cannot_be_made_are_refused(http):
    stages = state(http)["stages"]
    for what, given, status, words in [
        ("repartition", {"layers": "1,2"}, 400, "add up to 3, but the model has 4"),
        ("repartition", {"layers": [2, "x"]}, 400, "layers"),
        ("repartition", {"stages": 2, "layers": [4]}, 400, "number of stages is unclear"),
        ("repartition", {"tp": 3}, 400, "These degrees would: 1, 2, 4"),
        ("repartition", {"dtype": "float16"}, 400, "dtype"),
        ("repartition", {"replica": 1}, 400, "there is no replica 1"),
        ("repartition", {"nodes": "elsewhere"}, 409, "no node matches 'elsewhere'"),
        ("drain", {"node": "elsewhere"}, 400, "the cluster has: 127.0.0.1"),
        ("drain", {"node": "127.0.0.1"}, 409, "its layers have nowhere to go: not enough"),
    ]:
        response = http.post(f"/v1/pipeline/{what}", json=given)
        assert response.status_code == status and words in response.text, response.text
    assert (state(http)["stages"], state(http)["drained"]) == (stages, [])


def test_a_stream_that_outlasts_the_shutdown_wait_ends_with_an_error(http, server):
    asked = body([2], max_tokens=250, n=16, stream=True)
    with http.stream("POST", "/v1/completions", json=asked) as response:
        server.finish()
        assert "after giving requests 1 s to finish" in events(response)[-1]["error"]["message"]
    assert http.post("/v1/completions", json=body([1], stream=True)).status_code == 503

"""Hugging Face's own client against the real server. Exact text and faults are tried in process."""

import json

import pytest
from huggingface_hub import InferenceClient, constants
from huggingface_hub.errors import ValidationError
from transformers import AutoTokenizer

from cluster.errors import GenerationError, PipelineError
from tests.integration.clients.conftest import KEY
from tests.integration.clients.scripted import Scripted
from tests.support import tiny
from tests.support.live import assert_like_transformers, wait_until

PROMPT = "The end of time"  # Ten greedy tokens follow it with no EOS.


@pytest.fixture
def client(url, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # Or it would call the Hub.
    with InferenceClient(url, token=KEY, timeout=200) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def ids(tokens):
    return [token.id for token in tokens]


def events(response):
    *blocks, rest = response.read().decode("ascii").split("\n\n")
    assert (rest, response.headers["content-type"].split(";")[0]) == ("", "text/event-stream")
    return [json.loads(block.removeprefix("data: ")) for block in blocks if block[0] != ":"]


def test_greedy_details_and_prefill_match_transformers(client, model, tokenizer):
    wanted = {"details": True, "decoder_input_details": True, "top_n_tokens": 3}
    answer = client.text_generation(PROMPT, max_new_tokens=10, **wanted)
    details, prompt = answer.details, tokenizer.encode(PROMPT)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 10, None)
    top = [[token["logprob"] for token in tokens] for tokens in details.top_tokens]
    assert_like_transformers(model, prompt, ids(details.tokens), top)
    assert [token.logprob for token in details.tokens] == [row[0] for row in top]
    assert answer.generated_text == "".join(t.text for t in details.tokens if not t.special)

    assert ids(details.prefill) == prompt
    assert "".join(token.text for token in details.prefill) == f"<s>{PROMPT}"
    right = tiny.oracle_logits(model, prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert details.prefill[0].logprob is None
    assert [t.logprob for t in details.prefill[1:]] == pytest.approx(right.tolist(), abs=1e-3)

    full = client.text_generation(PROMPT, max_new_tokens=10, return_full_text=True)
    assert full == PROMPT + answer.generated_text


def test_a_stream_has_one_event_for_each_token(client, tokenizer):
    asked = {"max_new_tokens": 20, "details": True, "do_sample": True, "seed": 5}
    whole = client.text_generation(PROMPT, **asked)
    *early, last = stream = list(client.text_generation(PROMPT, stream=True, **asked))
    assert [(e.token.id, e.token.text) for e in stream] == [
        (token.id, token.text) for token in whole.details.tokens
    ]
    assert [event.index for event in stream] == list(range(1, len(stream) + 1))
    assert {(event.generated_text, event.details) for event in early} == {(None, None)}
    assert (last.generated_text, last.details.seed) == (whole.generated_text, 5)
    assert last.details.generated_tokens == len(stream)
    assert last.details.input_length == len(tokenizer.encode(PROMPT))


@pytest.mark.parametrize(
    "how", [{"do_sample": True}, {"temperature": 2}, {"top_k": 99}, {"top_p": 0.99}]
)
def test_any_sampling_parameter_samples_and_the_seed_repeats_it(client, how):
    def run(**parameters):
        return client.text_generation(PROMPT, max_new_tokens=6, details=True, **parameters).details

    assert ids(run(seed=1, **how).tokens) != ids(run(seed=2, **how).tokens)
    drawn = run(**how)
    assert ids(run(seed=drawn.seed, **how).tokens) == ids(drawn.tokens)


def test_the_stop_string_stays_in_the_text(client):
    asked = {"grammar": {"type": "regex", "value": "tw, two, three"}, "stop": ["two", "three"]}
    answer = client.text_generation(PROMPT, details=True, **asked)
    assert (answer.generated_text, answer.details.finish_reason) == ("tw, two", "stop_sequence")
    assert list(client.text_generation(PROMPT, stream=True, **asked)) == list("tw, two")


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 0.2}, {"frequency_penalty": -2}])
def test_penalties_act_as_in_the_other_dialect(client, http, penalty):
    body = {"prompt": PROMPT, "max_tokens": 10, "temperature": 0} | penalty
    right = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert client.text_generation(PROMPT, max_new_tokens=10, **penalty) == right
    assert client.text_generation(PROMPT, max_new_tokens=10) != right


@pytest.mark.parametrize(("length", "kept"), [(5, "<s>time"), (1, "e"), (16, f"<s>{PROMPT}")])
def test_truncation_keeps_bos_and_the_end(client, length, kept):
    wanted = {"details": True, "decoder_input_details": True, "max_new_tokens": 1}
    prefill = client.text_generation(PROMPT, truncate=length, **wanted).details.prefill
    assert "".join(token.text for token in prefill) == kept


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "answer", "schema": SCHEMA}},
        {"type": "regex", "value": r'\{"ok":(true|false)\}'},
    ],
)
def test_a_grammar_is_enforced(client, grammar):
    answer = client.text_generation(PROMPT, grammar=grammar, max_new_tokens=200, details=True)
    assert json.loads(answer.generated_text) in ({"ok": True}, {"ok": False})
    assert answer.details.finish_reason == "eos_token"


@pytest.mark.parametrize(
    ("parameters", "said"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 5000, "stream": True}, "maximum context length"),
        ({"temperature": -1}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"typical_p": 1.5}, "typical_p"),
        ({"watermark": True}, "watermark is not supported"),
        ({"adapter_id": "lora"}, "adapter_id is not supported"),
        ({"grammar": {"type": "json", "value": "{"}}, "JSON schema"),
        ({"grammar": {"type": "regex", "value": "("}}, "regex"),
        ({"decoder_input_details": True, "details": True, "stream": True}, "cannot be streamed"),
    ],
)
def test_a_refusal_is_the_clients_validation_error(client, parameters, said):
    with pytest.raises(ValidationError, match=said):
        client.text_generation(PROMPT, **parameters)


@pytest.mark.parametrize("path", ["/", "/generate", "/generate_stream"])
def test_a_bad_body_is_a_422(http, path):
    for content in (b"{", b"[]", b"\xff", b"{}", b'{"inputs": ""}', b'{"inputs": "\\ud800"}'):
        response = http.post(path, content=content, headers={"Content-Type": "application/json"})
        assert (response.status_code, response.json()["error_type"]) == (422, "validation")
        assert isinstance(response.json()["error"], str)
    assert "requestBody" in http.get("/openapi.json").json()["paths"][path]["post"]


def test_each_route_has_its_shape_and_nulls_are_absent(http):
    neutral = {"best_of": None, "watermark": False, "stop": [], "grammar": None, "new": 1}
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 4} | neutral}
    answer = http.post("/generate", json=body).json()
    assert list(answer) == ["generated_text"]
    assert http.post("/", json=body).json() == [answer]
    stream = events(http.post("/generate_stream", json=body))
    assert [event["generated_text"] for event in stream] == [None] * 3 + [answer["generated_text"]]


def test_closing_a_stream_frees_its_request(http):
    grammar = {"type": "regex", "value": "a{4000}"}  # So that EOS cannot end it first.
    body, before = {"inputs": "a", "parameters": {"grammar": grammar}}, http.get("/v1/pipeline")
    with http.stream("POST", "/generate_stream", json=body) as response:
        assert '"text":"a"' in next(response.iter_lines())
    wait_until(lambda: not http.get("/v1/pipeline").json()["kv_used_tokens"])
    assert http.get("/v1/pipeline").json()["steps"] - before.json()["steps"] < 4000


def test_info_health_and_chat(client, http, url, model):
    endpoint = InferenceClient(url, provider="hf-inference", token=KEY)  # These calls insist on it.
    info = endpoint.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"]) == (model, 4096)
    assert endpoint.health_check()
    asked = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "temperature": 0}
    right = http.post("/v1/chat/completions", json=asked).json()["choices"][0]["message"]["content"]
    assert client.chat_completion(model="tiny", **asked).choices[0].message.content == right
    chunks = client.chat_completion(stream=True, **asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == right
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [7]}}}
    assert client.chat_completion(response_format=wanted, **asked).choices[0].message.content == "7"


def test_a_split_character_and_eos_in_tokens_that_came_together(model):
    local = Scripted(model)
    local.says("aé", tiny.EOS)
    stream = events(local.post("/generate_stream", json={"inputs": "x"}))
    tokens = [(event["token"]["text"], event["token"]["special"]) for event in stream]
    assert tokens == [("a", False), ("", False), ("é", False), ("</s>", True)]
    assert stream[-1]["generated_text"] == "aé"
    assert stream[-1]["details"]["finish_reason"] == "eos_token"


@pytest.mark.parametrize(
    ("fault", "status", "kind"),
    [(GenerationError("NaN"), 424, "generation"), (PipelineError("lost"), 503, "overloaded")],
)
def test_a_fault_is_a_status_or_the_last_event(model, fault, status, kind):
    local, error = Scripted(model), {"error": str(fault), "error_type": kind}
    local.says("a", fault)
    response = local.post("/generate", json={"inputs": "x"})
    assert (response.status_code, response.json()) == (status, error)
    first, last = events(local.post("/generate_stream", json={"inputs": "x"}))
    assert (first["token"]["text"], last) == ("a", error)


def test_typical_p_turns_sampling_on_and_narrows_it(client):
    def drawn(**parameters):
        return client.text_generation(PROMPT, max_new_tokens=30, seed=3, **parameters)

    assert drawn(typical_p=0.2) == drawn(typical_p=0.2, do_sample=True) != drawn(do_sample=True)

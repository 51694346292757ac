"""The real `openai` client against the real server."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.integration.clients.conftest import KEY
from tests.support import tiny

HI = [{"role": "user", "content": "hi"}]


class BatchTrace(pydantic.BaseModel):
    city: Literal["Zürich", "Lima"]
    by_train: bool


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def test_scoring_as_lm_eval_does_it(client, http, model):
    texts, prompts = ["The stage is set. " * 9, "é"], []
    for text in texts:
        asked = {"prompt": text, "add_special_tokens": False}
        prompts.append(http.post("/tokenize", json=asked).json()["tokens"])
        assert http.post("/detokenize", json={"tokens": prompts[-1]}).json() == {"prompt": text}
    reply = client.completions.create(
        model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    for text, ids, choice in zip(texts, prompts, reply.choices, strict=True):
        right = tiny.oracle_logits(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(right.tolist(), abs=1e-3)
        assert choice.text.startswith(text)


def test_tokenize_counts_what_a_chat_would_use(client, http):
    used = client.chat.completions.create(model="tiny", messages=HI, max_tokens=1).usage
    assert http.post("/tokenize", json={"messages": HI}).json()["count"] == used.prompt_tokens
    assert http.post("/tokenize", json={"prompt": ""}).json()["tokens"] == [tiny.BOS]
    assert http.post("/tokenize", json={}).status_code == 400
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_a_streamed_echo_with_penalties_joins_to_the_whole(client):
    asked = {"model": "tiny", "prompt": "go", "echo": True, "logprobs": 1, "seed": 3}
    asked |= {"frequency_penalty": 1, "logit_bias": {"5": 2}, "extra_body": {"min_tokens": 16}}
    [whole] = client.completions.create(**asked).choices
    parts = [chunk.choices[0] for chunk in client.completions.create(stream=True, **asked)]
    assert "".join(part.text for part in parts) == whole.text
    for name, column in whole.logprobs:
        assert [entry for part in parts for entry in getattr(part.logprobs, name)] == column
        assert len(column) == 3 + 16


def test_an_answer_parses_into_a_pydantic_model(client):
    reply = client.chat.completions.parse(
        model="tiny", messages=HI, response_format=BatchTrace, n=3
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [BatchTrace] * 3


def test_a_tool_call_streamed_or_whole_and_its_result(client):
    asked = {"model": "tiny", "tools": [openai.pydantic_function_tool(BatchTrace)], "seed": 1}
    forced = asked | {"messages": HI, "tool_choice": "required", "parallel_tool_calls": False}
    [whole] = client.chat.completions.create(**forced).choices
    with client.chat.completions.stream(**forced) as stream:
        [joined] = stream.get_final_completion().choices
    [call], [streamed] = whole.message.tool_calls, joined.message.tool_calls
    assert whole.finish_reason == joined.finish_reason == "tool_calls"
    assert streamed.function.parsed_arguments == BatchTrace(**json.loads(call.function.arguments))
    history = [*HI, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "booked"}]
    assert client.chat.completions.create(messages=history, max_tokens=1, **asked).choices


def test_reasoning_streams_apart_from_the_answer(client):
    opened = {"chat_template_kwargs": {"thought": "<think>"}}
    letter = str(tiny.byte_tokenizer().convert_tokens_to_ids("a"))
    asked = {"max_tokens": 4, "logit_bias": {letter: 100}, "extra_body": opened}
    stream = client.chat.completions.create(model="tiny", messages=HI, stream=True, **asked)
    deltas = [chunk.choices[0].delta for chunk in stream]
    assert "".join(delta.reasoning_content for delta in deltas) == "aaaa"
    assert not any(delta.content for delta in deltas)


def test_a_bad_grammar_is_refused_before_the_stream(client):
    with pytest.raises(openai.BadRequestError, match="regex cannot be enforced"):
        client.chat.completions.create(
            model="tiny", messages=HI, stream=True, extra_body={"guided_regex": "("}
        )

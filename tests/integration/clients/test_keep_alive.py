"""No dialect's stream is silent for long, and its own client passes over what fills the gaps."""

import asyncio

import anthropic
import huggingface_hub
import openai
import pytest

from cluster.errors import PipelineError
from serving.api import streaming
from tests.integration.clients.conftest import KEY
from tests.support import tiny

HI = [{"role": "user", "content": "hi"}]
BODY = {"messages": HI, "input": "hi", "inputs": "hi", "max_tokens": 9, "stream": True}
SIGNS = {
    "/v1/chat/completions": ": keep-alive\n\n",
    "/generate_stream": ": keep-alive\n\n",
    "/v1/messages": "event: ping\n",
    "/v1/responses": "event: response.in_progress\n",
}


@pytest.fixture
def slow(scripted, monkeypatch):
    """A long prompt, a token, a recovery, and another token."""
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.02)
    x, y = scripted.generator.tokenizer.encode("~^", False)
    scripted.pipeline.script = [0.2, x, 0.2, y, tiny.EOS]
    return scripted


def text_of(server, path):
    response = server.post(path, json=BODY, headers={"x-api-key": KEY})
    assert response.status_code == 200
    return response.text


@pytest.mark.parametrize("path", SIGNS)
def test_before_the_first_token_and_between_tokens(slow, path):
    before, _, after = text_of(slow, path).partition("~")
    assert before.count(SIGNS[path]) > 1 and SIGNS[path] in after.partition("^")[0]


@pytest.mark.parametrize("path", SIGNS)
@pytest.mark.parametrize("recovers", [True, False])
def test_a_stream_that_arrives_during_a_recovery(slow, path, recovers, monkeypatch):
    async def available():
        await asyncio.sleep(0.2)
        if not recovers:
            raise PipelineError("it did not recover")

    monkeypatch.setattr(slow.pipeline, "state", "recovering")
    monkeypatch.setattr(slow.pipeline, "available", available)
    slow.says("~", tiny.EOS)
    before, ending, _ = text_of(slow, path).partition("~" if recovers else "it did not recover")
    assert ending and before.count(SIGNS[path]) > 1


def test_real_clients_read_through_them(slow):
    with openai.OpenAI(base_url=f"{slow.url}/v1", api_key=KEY) as client:
        with client.chat.completions.stream(model="tiny", messages=HI) as stream:
            assert stream.get_final_completion().choices[0].message.content == "~^"
        with client.responses.stream(model="tiny", input="hi") as stream:
            assert stream.get_final_response().output_text == "~^"
    with (
        anthropic.Anthropic(base_url=slow.url, api_key=KEY) as client,
        client.messages.stream(model="tiny", messages=HI, max_tokens=9) as stream,
    ):
        assert stream.get_final_text() == "~^"
    client = huggingface_hub.InferenceClient(slow.url, token=KEY)
    assert "".join(client.text_generation("hi", stream=True)).startswith("~^")

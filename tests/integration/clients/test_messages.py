"""Anthropic's own client, and an agent library, against `/v1/messages`."""

import anthropic
import httpx
import jsonschema
import pytest

from cluster.errors import PipelineError
from tests.integration.clients.conftest import CALL, KEY, ZIP

HI = {"model": "tiny", "max_tokens": 300, "messages": [{"role": "user", "content": "hi"}]}
TOOLS = [{"name": "weather", "description": "Now", "input_schema": ZIP}]


def client_of(url, key=KEY):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(scripted):
    with client_of(scripted.url) as client:
        yield client


def streamed(client, **asked):
    with client.messages.stream(**asked) as stream:
        return stream.get_final_message()


def post(scripted, **body):
    return scripted.post("/v1/messages", json=HI | body, headers={"x-api-key": KEY})


def test_a_real_model_is_forced_to_call_and_its_next_turn_is_cached(url):
    asked = HI | {"tools": TOOLS, "system": "Be brief. " * 9}
    with client_of(url) as client:
        first = streamed(client, **asked, tool_choice={"type": "tool", "name": "weather"})
        [call] = [block for block in first.content if block.type == "tool_use"]
        jsonschema.validate(call.input, ZIP)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
        later = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        asked |= {"messages": HI["messages"] + later, "max_tokens": 1}
        usage = client.messages.create(**asked).usage
        del asked["max_tokens"]
        total = client.messages.count_tokens(**asked).input_tokens
    assert first.stop_reason == "tool_use" and usage.cache_read_input_tokens >= 96
    assert usage.input_tokens + usage.cache_read_input_tokens == total


@pytest.mark.parametrize("ask", [streamed, lambda client, **asked: client.messages.create(**asked)])
def test_thinking_text_and_calls_come_as_blocks_and_go_back(client, scripted, ask):
    scripted.answers(answer := f"<think>Hm.</think>Looking.{CALL}\n{CALL}", "Sunny. END more")
    message = ask(client, **HI, tools=TOOLS)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"zip": "007"})] * 2
    assert message.usage.output_tokens == len(answer) + 1

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "sun"} for c in calls]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "down"}]}
    history = [*HI["messages"], {"role": "assistant", "content": message.content}]
    history += [{"role": "user", "content": [*results, {"type": "text", "text": "So?"}]}]
    last = ask(client, **HI | {"messages": history}, tools=TOOLS, stop_sequences=[" END"])
    assert (last.content[0].text, last.stop_reason) == ("Sunny.", "stop_sequence")
    assert scripted.prompt.endswith(
        f"{answer}</s>[tool]{calls[0].id}sun</s>[tool]{calls[1].id}Error:\ndown</s>[user]So?</s>"
        "[assistant]"
    )


def test_pydantic_ai_runs_a_loop_of_tools(scripted):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    def weather(zip: str) -> str:
        return f"sun at {zip}"

    scripted.answers(f"<think>Hm.</think>{CALL}", "Sunny.")
    model = AnthropicModel("tiny", provider=AnthropicProvider(base_url=scripted.url, api_key=KEY))
    assert scripted.run(Agent(model, tools=[weather]).run("Weather?")).output == "Sunny."
    assert "Hm." in scripted.prompt and "sun at 007" in scripted.prompt


def test_what_claude_code_sends(scripted):
    cached = {"cache_control": {"type": "ephemeral"}}
    deferred = [{"name": n, "input_schema": ZIP, "defer_loading": True} for n in ("a", "b", "c")]
    found = {"type": "tool_reference", "tool_name": "a"}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "c"}}
    scripted.answers("Hi")
    response = scripted.post(
        "/v1/messages?beta=true",
        headers={"Authorization": f"Bearer {KEY}", "x-api-key": "of another service"},
        json={
            "model": "tiny",
            "max_tokens": 32_000,
            "system": [
                {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.456;"},
                {"type": "text", "text": "S", **cached},
            ],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "U"}]},
                {"role": "system", "content": [{"type": "text", "text": "E", **cached}, added]},
                {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
                {"role": "user", "content": [found]},
            ],
            "tools": [*TOOLS, *deferred, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "u"},
        },
    )
    assert response.json()["content"] == [{"type": "text", "text": "Hi"}]
    assert scripted.prompt.startswith(
        "[tool]weather[tool]a[tool]c[system]S</s>[user]U</s>[system]E"
    )


def test_max_tokens_of_zero_only_fills_the_cache(url):
    asked = HI | {"system": "Warm me up. " * 20}
    with client_of(url) as client:
        for warm in client.messages.create, lambda **asked: streamed(client, **asked):
            message = warm(**asked | {"max_tokens": 0})
            assert (message.content, message.stop_reason) == ([], "max_tokens")
            assert message.usage.output_tokens == 0
        assert message.usage.cache_read_input_tokens >= 224


def test_a_last_assistant_message_is_continued(scripted):
    scripted.answers(" upon")
    post(scripted, messages=[*HI["messages"], {"role": "assistant", "content": "Once"}])
    assert scripted.prompt.endswith("[assistant]Once")


def test_an_answer_ends_at_max_tokens_or_at_the_end_of_the_context(scripted):
    scripted.says(CALL + "a" * 5000)
    cut = post(scripted, tools=TOOLS, max_tokens=CALL.index("7")).json()
    assert cut["stop_reason"] == "max_tokens"
    assert cut["content"][0]["input"] == {"unparsed_arguments": '{"zip": "00'}
    assert post(scripted, max_tokens=9000).json()["stop_reason"] == "model_context_window_exceeded"


PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "claude"}, 404, "'tiny' is"),
        ({"max_tokens": None}, 400, "max_tokens: Field required"),
        (
            {"messages": [{"role": "user", "content": "a" * 5000}]},
            400,
            "too long: 5019 tokens > 4096",
        ),
        ({"messages": [{"role": "user", "content": [PDF]}]}, 400, "file cannot be used"),
        ({"max_tokens": -1}, 400, "max_tokens"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, 400, "nothing is stored"),
        ({"compaction": {"type": "summarize"}}, 400, "ask for a summary"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "should be text"),
        ({"tools": [{"type": "web_search_20250305"}]}, 400, "runs no tools itself"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, 400, "not in tools"),
        ({"system": "a" * (9 << 20)}, 413, "larger than"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_its_cause_in_anthropic_s_shape(scripted, change, status, words, stream):
    response = post(scripted, stream=stream, **change)
    assert (response.status_code, response.json()["type"]) == (status, "error")
    assert words in response.json()["error"]["message"]


def test_both_routes_need_the_key(scripted):
    with client_of(scripted.url, "wrong") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(**HI)
    response = httpx.post(f"{scripted.url}/v1/messages/count_tokens", json=HI, trust_env=False)
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")


def test_a_failure_in_a_stream_is_raised_by_the_client(client, scripted):
    scripted.says("Hi", PipelineError("it is down"))
    with pytest.raises(anthropic.APIStatusError, match=r"it is down.*overloaded_error"):
        streamed(client, **HI)

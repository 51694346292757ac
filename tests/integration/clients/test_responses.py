"""OpenAI's own client, and its agent library, against `/v1/responses`."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from cluster.errors import PipelineError
from serving.api.offline import whole_reply
from tests.integration.clients.conftest import CALL, KEY, ZIP

HI = {"model": "tiny", "input": "hi"}
TOOLS = [{"type": "function", "name": "weather", "parameters": ZIP, "strict": False}]


class Trip(pydantic.BaseModel):
    city: Literal["Zürich", "Lima"]


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def client(scripted):
    with client_of(scripted.url) as client:
        yield client


def post(scripted, **body):
    return scripted.post("/v1/responses", json=HI | body, headers={"x-api-key": KEY})


def events_of(response):
    """Each is checked against the client's types, which it would otherwise take on trust."""
    events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, events))


def test_a_real_model_keeps_to_a_format_and_reports_cached_tokens(url):
    with client_of(url) as client:
        asked = HI | {"instructions": "Be brief. " * 9, "text_format": Trip}
        with client.responses.stream(**asked) as stream:
            assert isinstance(stream.get_final_response().output_parsed, Trip)
        assert client.responses.parse(**asked).usage.input_tokens_details.cached_tokens >= 96


def test_items_whole_or_streamed_and_their_way_back(client, scripted):
    answer = f"<think>Hm.</think>Looking.{CALL}\n{CALL}"
    scripted.answers(answer, answer, "Sunny.")
    whole = Response.model_validate(post(scripted, tools=TOOLS).json())
    events = events_of(post(scripted, tools=TOOLS, stream=True))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == "Hm.Looking." + '{"zip": "007"}' * 2
    for response in whole, events[-1].response:
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Looking.")
        assert [(call.name, call.arguments) for call in calls] == [
            ("weather", '{"zip": "007"}')
        ] * 2
        assert response.usage.output_tokens_details.reasoning_tokens == len(">Hm.</think>")

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "!"} for c in calls]
    history = [{"role": "user", "content": "hi"}, *response.output, *results]
    assert client.responses.create(model="tiny", input=history, tools=TOOLS).output_text == "Sunny."
    assert f"[user]hi</s>[assistant]{answer}</s>[tool]{calls[0].call_id}!" in scripted.prompt


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_runs_a_loop_of_tools(scripted, is_streamed):
    import agents

    @agents.function_tool(strict_mode=False)
    def weather(zip: str) -> str:
        return f"sun at {zip}"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key=KEY) as client:
            agent = agents.Agent(
                "a", tools=[weather], model=agents.OpenAIResponsesModel("tiny", client)
            )
            if not is_streamed:
                return await agents.Runner.run(agent, "Weather?")
            async for _ in (
                result := agents.Runner.run_streamed(agent, "Weather?")
            ).stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)  # Traces would be sent to OpenAI.
    scripted.answers(f"<think>Hm.</think>{CALL}", "Sunny.")
    assert scripted.run(run()).final_output == "Sunny."
    assert "Hm." in scripted.prompt and "sun at 007" in scripted.prompt


def test_what_codex_sends(scripted):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    }
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": TOOLS}, patch]
    asked = {
        "input": [
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "D"}],
            }
        ],
        "tools": [*tools, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": "t"},
    }
    custom = CALL.replace("weather", "patch").replace("zip", "input").replace("007", '"a"\nb')
    scripted.answers(answer := CALL.replace("weather", "sky__weather") + "\n" + custom, "")
    named, free = output = events_of(post(scripted, stream=True, **asked))[-1].response.output
    assert (named.namespace, named.name) == ("sky", "weather")
    assert (free.type, free.input) == ("custom_tool_call", '"a"\nb')
    result = {"type": "custom_tool_call_output", "call_id": free.call_id, "output": "Done"}
    asked["input"] += [*(item.to_dict() for item in output), result]
    assert post(scripted, **asked).status_code == 200
    assert f"[tool]patch[system]D</s>[assistant]{answer}</s>" in scripted.prompt


def test_codex_searches_for_a_tool_and_calls_what_it_found(scripted):
    query = {"type": "object", "properties": {"query": {"type": "string"}}}
    search = {"type": "tool_search", "execution": "client", "parameters": query}
    asked = {"input": [{"role": "user", "content": "hi"}], "tools": [search], "stream": True}
    scripted.answers(
        CALL.replace("weather", "tool_search").replace("zip", "query"),
        CALL.replace("weather", "sky__weather"),
    )
    [call] = events_of(post(scripted, **asked))[-1].response.output
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"query": "007"}

    found = {"type": "namespace", "name": "sky", "tools": [TOOLS[0] | {"defer_loading": True}]}
    output = {"type": "tool_search_output", "call_id": call.call_id, "tools": [found]}
    asked["input"] += [call.to_dict(), output] * 2
    [call] = events_of(post(scripted, **asked))[-1].response.output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "weather")
    assert scripted.prompt.startswith("[tool]tool_search[tool]sky__weather[user]")
    assert "The tool sky__weather can now be called." in scripted.prompt


def test_prewarming_gives_no_output(scripted):
    scripted.answers("Hi")
    response = post(scripted, prompt_cache_options={"prewarm": True}).json()
    assert (response["output"], response["usage"]["output_tokens"]) == ([], 0)


def test_an_answer_that_is_cut_short_is_incomplete(scripted):
    scripted.says("a" * 9)
    last = events_of(post(scripted, stream=True, max_output_tokens=3))[-1]
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("kind", ["function", "custom"])
def test_only_a_whole_call_is_completed(scripted, kind):
    scripted.says((call := CALL.replace("zip", "input")) + "\n" + call)
    tools = [{"type": kind, "name": "weather"}]
    for limit, right in (len(call), []), (len(call) + call.index("7"), ["incomplete"]):
        output = post(scripted, tools=tools, max_output_tokens=limit).json()["output"]
        assert [item["status"] for item in output] == ["completed", *right]
    assert kind == "function" or [item["input"] for item in output] == ["007", ""]


def test_a_failure_in_a_stream_is_its_last_event(scripted):
    scripted.says("Hi", PipelineError("it is down"))
    last = events_of(post(scripted, stream=True))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "it is down")


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"background": True}, "background", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "send the item itself"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "no files"),
        ({"input": [{"type": "compaction_trigger"}]}, "input", "compaction_trigger"),
        (
            {"input": [{"type": "function_call", "name": "f"}]},
            "input",
            "arguments of function_call",
        ),
        ({"input": "a" * 5000}, "prompt", "maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "tools", "runs no tools itself"),
        ({"reasoning": {"effort": "much"}}, "reasoning", "'high'"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_its_cause(client, change, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        client.responses.create(**HI | change, stream=stream)
    assert raised.value.param == param


def test_a_batch_file_may_ask_for_responses(scripted):
    scripted.answers("Hello")
    status, reply = scripted.run(whole_reply(scripted.generator, "/v1/responses", HI))
    assert (status, Response.model_validate(reply).output_text) == (200, "Hello")

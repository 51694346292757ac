"""Each dialect's own client gets the same call streamed and whole, and never part of one."""

import json

import anthropic
import openai
import pytest

from tests.integration.clients.conftest import KEY

FIELDS = {"port": {"type": "string"}, "days": {"type": "integer"}}
TIDE = {"type": "object", "properties": FIELDS}
HI = [{"role": "user", "content": "hi"}]
CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nLeith\n</parameter>\n"
    "<parameter=days>\n21\n</parameter>\n</function>\n</tool_call>"
)
LEITH = {"port": "Leith", "days": 21}


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def by_chat(url, most):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions
    tools = [{"type": "function", "function": {"name": "tide", "parameters": TIDE}}]
    asked = {"model": "tiny", "messages": HI, "tools": tools, "max_tokens": most}
    [call] = chat.create(**asked).choices[0].message.tool_calls
    deltas = [
        one.function
        for chunk in chat.create(**asked, stream=True)
        for one in chunk.choices[0].delta.tool_calls or ()
    ]
    yield call.function.name, parsed(call.function.arguments)
    yield deltas[0].name, parsed("".join(delta.arguments for delta in deltas))


def by_messages(url, most):
    messages = anthropic.Anthropic(base_url=url, api_key=KEY).messages
    tools = [{"name": "tide", "input_schema": TIDE}]
    asked = {"model": "tiny", "messages": HI, "tools": tools, "max_tokens": most}
    whole = messages.create(**asked)
    with messages.stream(**asked) as stream:
        for message in whole, stream.get_final_message():
            call = message.content[-1]
            yield call.name, None if [*call.input] == ["unparsed_arguments"] else call.input


def by_responses(url, most):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).responses
    tools = [{"type": "function", "name": "tide", "parameters": TIDE, "strict": False}]
    asked = {"model": "tiny", "input": "hi", "tools": tools, "max_output_tokens": most}
    for response in (
        responses.create(**asked),
        [*responses.create(**asked, stream=True)][-1].response,
    ):
        call = response.output[-1]
        assert (call.status == "completed") == (parsed(call.arguments) is not None)
        yield call.name, parsed(call.arguments)


@pytest.mark.parametrize("ask", [by_chat, by_messages, by_responses])
@pytest.mark.parametrize(("answer", "most", "call"), [
    (CALL.replace("</parameter>\n", "", 1), 300, ("tide", LEITH)),
    (CALL.removeprefix("<tool_call>\n"), 300, ("tide", LEITH)),
    (CALL.replace("tide", "tides"), 300, ("tides", LEITH)),
    (f"<think>Hm.\n{CALL}", 300, ("tide", LEITH)),
    (CALL.replace("<parameter=days>", ""), 300, ("tide", None)),
    (CALL, CALL.index("<parameter=port"), ("tide", None)),
    (CALL, CALL.index("=days"), ("tide", None)),
    (CALL, CALL.index("1\n"), ("tide", None)),
])  # fmt: skip
def test_a_call_can_be_run_or_corrected(scripted, ask, answer, most, call):
    scripted.answers(answer, answer)
    assert list(ask(scripted.url, most)) == [call, call]

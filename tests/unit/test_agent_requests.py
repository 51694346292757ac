"""What Claude Code, Codex, OpenCode and the AI SDK send reaches the model, with its meaning."""

import contextlib
import copy
import random

import pydantic
import pytest

from cluster.errors import RequestError
from serving.api.anthropic.requests import CountBody
from serving.api.openai.requests import ChatBody, CompletionBody
from serving.api.responses.requests import ResponsesBody
from tests.support.dialects import Prompts, say, step, text
from tests.support.templates import CALLING

U = say("user", "U")
CIPHER = "gAAAAAB" + "x0_-" * 50
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=a1;"


@pytest.fixture(scope="module")
def prompts(tiny_model):
    return Prompts(tiny_model, CALLING["hermes"])


def options_of(kind, **fields):
    return kind.model_validate(fields).as_chat()[1]


def tools_of(kind, **fields):
    return {one["name"]: one for one in options_of(kind, **fields).functions}


def function(name, **more):
    return {"type": "function", "name": name} | more


@pytest.mark.parametrize(
    "system",
    [
        f"{BILLING}\nA\nB",
        f"{BILLING}\r\nA\nB",
        [text(BILLING), text("A\nB")],
        [text(f"{BILLING}\nA"), text("B")],
        [text("A"), text(f"{BILLING}\nB")],
    ],
)
def test_only_the_line_of_the_billing_header_is_dropped(prompts, system):
    right = prompts.messages([U], system="A\nB")
    assert prompts.messages([U], system=system) == right and "[system]A\nB" in right
    assert prompts.messages([say("system", system), U]) == right


def test_the_billing_header_stays_where_it_is_quoted(prompts):
    shown = prompts.messages([say("user", BILLING)], system=f"Explain {BILLING}")
    assert shown.count(BILLING) == 2


@pytest.mark.parametrize(
    ("thinking", "efforts", "right"),
    [
        ({"type": "between_tools"}, ["high", None], "none"),
        ({"block_binding": {}}, [None, None], None),
        ({"type": "adaptive"}, ["high", "low"], "low"),
        ({"type": "enabled", "budget_tokens": 20_000}, [None, None], "high"),
    ],
)
def test_the_effort_of_a_message(thinking, efforts, right):
    first, later = ({"output_config": {"effort": effort}} for effort in efforts)
    options = options_of(
        CountBody, messages=[U, {"role": "system"} | later], thinking=thinking, **first
    )
    assert options.reasoning_effort == right


def test_a_template_gets_the_nearest_effort_that_it_takes(tiny_model):
    refusal = (
        "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'high'] }}"
    )
    prompts = Prompts(tiny_model, refusal + "{{ reasoning_effort }} {{ messages[0].content }}")
    efforts = {"none": "", "minimal": "low", "low": "low", "medium": "high", "max": "high"}
    for asked, right in efforts.items():
        assert prompts.chat([U], reasoning_effort=asked) == f"{right} U"


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_means_what_it_does_in_llama_cpp(name):
    for body in (
        CompletionBody(prompt="a", seed=-1, **{name: -1}),
        ChatBody(messages=[U], **{name: -1}),
    ):
        assert (body.options().max_tokens, body.options().seed) == (None, None)
    options = CompletionBody(prompt="a", repeat_penalty=1.5, **{name: 7}).options()
    assert (options.max_tokens, options.repetition_penalty) == (7, 1.5)


def test_a_reminder_is_shown_until_it_is_cleared(prompts):
    history = [U, say("system", "Now", clear_at="next_user_message")]
    assert "Now" in prompts.messages(history)
    assert "Now" not in prompts.messages([*history, say("assistant", "A"), U])


def test_an_empty_turn_of_a_user_continues_no_answer(prompts):
    assert prompts.messages([U, say("assistant", "A"), say("user", "")]).endswith(
        "A</s>[assistant]"
    )


def test_a_summary_takes_the_place_of_what_it_sums_up(prompts):
    def shown(summary):
        answer = say("assistant", [{"type": "compaction", "content": summary}, text("A")])
        return prompts.messages([say("user", "Old"), answer, U], system="S")

    assert shown("Tides").startswith("[system]S</s>[user]A summary") and "Tides" in shown("Tides")
    assert "Old" not in shown("Tides") and "Old" in shown(None)


def test_blocks_of_tools_that_anthropic_ran(prompts):
    page = {"type": "web_search_result", "title": "Tides", "encrypted_content": "secret"}
    found = {"tool_references": [{"type": "tool_reference", "tool_name": "tide"}]}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Leith"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page] * 500},
        {"type": "tool_search_tool_result", "tool_use_id": "t", "content": found},
        {"type": "tool_removal", "tool": {"type": "mcp_toolset_reference", "server_name": "m"}},
        {"type": "tool_use", "id": "a", "name": "no such tool!", "input": "not an object"},
    ]
    tools = [{"name": name, "defer_loading": True} for name in ("tide", "wind")]
    shown = prompts.messages([U, say("assistant", blocks), U], tools=tools)
    assert shown.startswith("[tool]tide[user]") and "secret" not in shown and len(shown) < 1200
    assert all(words in shown for words in ("Leith", "Tides", "no such tool!", "not an object"))


def test_all_that_is_said_of_a_tool_is_shown():
    tool = {"name": "a", "description": "Tides", "input_examples": [{"port": "Leith"}]}
    [shown] = tools_of(CountBody, messages=[U], tools=[tool]).values()
    assert shown["description"] == 'Tides\nExamples of its input:\n{"port": "Leith"}'
    inner = [function("a", description="A"), function("b", description="B")]
    namespace = {"type": "namespace", "name": "sea", "description": "Sea", "tools": inner}
    tools = tools_of(ResponsesBody, input="U", tools=[namespace]).values()
    assert [tool["description"] for tool in tools] == ["Sea\nA", "B"]


@pytest.mark.parametrize(("payload", "is_shown"), [("Count the boats", True), (CIPHER, False)])
def test_the_brief_of_a_sub_agent(prompts, payload, is_shown):
    parts = [
        text("Payload:", "input_text"),
        {"type": "encrypted_content", "encrypted_content": payload},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    shown = prompts.responses([item])
    assert shown.startswith("[user]<agent_message from='/root'>\nPayload:")
    assert (payload in shown) == is_shown


def test_items_of_other_tools_and_providers(prompts):
    out = {"stdout": "w3", "outcome": {"type": "exit", "exit_code": 0}}
    screenshot = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"type": "compaction", "encrypted_content": CIPHER},
        U,
        {"type": "reasoning", "summary": [], "encrypted_content": CIPHER},
        {"type": "web_search_call", "action": {"type": "search", "query": "w0"}},
        {"type": "image_generation_call", "result": CIPHER, "revised_prompt": "w1"},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["w2"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [out]},
        {"type": "local_shell_call", "call_id": "b", "action": {"command": ["w4"]}},
        {"type": "local_shell_call_output", "id": "b", "output": "w5"},
        {"type": "apply_patch_call", "call_id": "c", "operation": {"diff": "w6"}},
        {"type": "apply_patch_call_output", "call_id": "c", "status": "w7"},
        {"type": "computer_call", "call_id": "d", "action": {"type": "w8"}},
        {"type": "computer_call_output", "call_id": "d", "output": screenshot},
        {"type": "mcp_call", "name": "m", "arguments": "{}", "output": "w9"},
        {"type": "function_call", "call_id": "e", "name": "f", "arguments": {"a": "w10"}},
        {"type": "function_call_output", "name": "f", "output": {"a": "w11"}},
        {"type": "tool_search_call", "call_id": None, "arguments": {"query": "w12"}},
        {"type": "tool_search_output", "call_id": None, "tools": [function("w13")]},
        U,
        {"type": "of_next_year", "words": "w14"},
    ]
    shown = prompts.responses(items)
    assert [n for n in range(15) if f"w{n}" not in shown] == [] and CIPHER[:20] not in shown
    assert '{"name": "local_shell"' in shown and "[tool]bw5" in shown


def test_a_deferred_function_is_hidden_only_while_the_client_can_find_it():
    def names(execution, items=(), **fields):
        tools = [{"type": "tool_search", "execution": execution}, function("a", defer_loading=True)]
        return list(tools_of(ResponsesBody, input=[U, *items], tools=tools, **fields))

    assert (names("client"), names("server")) == (["tool_search"], ["a"])
    assert names("client", step("responses", "R", name="a")) == ["tool_search", "a"]
    assert names("client", tool_choice=function("a")) == ["a"]
    assert names("client", tool_choice={"type": "tool_search"}) == ["tool_search"]


def test_updates_of_the_configuration_are_followed():
    def options(*updates):
        items = [U, *({"type": "configuration_update"} | update for update in updates)]
        tools = [function("a"), {"type": "namespace", "name": "n", "tools": [function("b")]}]
        return options_of(ResponsesBody, input=items, tools=tools, reasoning={"effort": "low"})

    def names(*changes):
        return [one["name"] for one in options(*({"tools": one} for one in changes)).functions]

    namespace = {"type": "namespace", "name": "n"}
    assert names({"remove": [namespace], "add": [function("c")]}) == ["a", "c"]
    assert names({"replace": []}, {"add": [{"reference": namespace}]}) == ["n__b"]
    changed = options(
        {"reasoning": {"effort": "high"}}, {"text": {"format": {"type": "json_object"}}}
    )
    assert (changed.reasoning_effort, changed.json_schema) == ("high", {"type": "object"})
    with pytest.raises(RequestError, match="reasoning_effort"):
        options({"reasoning": {"effort": "much"}})


def test_a_call_of_a_tool_that_there_is_not_is_a_function_s():
    origin = ResponsesBody(input="U", tools=[function("tide")]).offered.origin_of("tides")
    assert origin == ("tides", "", "function_call")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": [text("Hm.")]}, text("A", "output_text")]},
        {"content": [text("Hm.", "reasoning"), text("A")]},
    ],
)
def test_reasoning_where_other_providers_put_it(prompts, fields):
    assert "[assistant]<think>Hm.</think>A</s>" in prompts.chat([U, say("assistant", "A") | fields])


def test_a_result_that_is_plain_json(prompts):
    assert '[tool]a{"depth": 4}' in prompts.chat([U, *step("chat", {"depth": 4})])


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


SOURCE = {"type": "base64", "media_type": "text/plain", "data": "YQ=="}
FIELDS = {
    "text": "T", "name": "f", "id": "a", "call_id": "a", "tool_use_id": "a", "tool_name": "f",
    "role": "user", "content": [text("T")], "output": [text("T")], "input": "I", "arguments": "{}",
    "source": SOURCE, "file": {"file_data": "YQ=="}, "image_url": "data:,", "file_data": "YQ==",
    "tool": {"name": "f"}, "tools": [function("f")], "encrypted_content": "E", "thinking": "Hm.",
}  # fmt: skip
KINDS = """message agent_message reasoning function_call function_call_output custom_tool_call
tool_search_call tool_search_output additional_tools configuration_update shell_call namespace
shell_call_output input_image input_file encrypted_content text image image_url file document
search_result tool_use tool_result thinking tool_addition tool_reference compaction refusal
tool_search_tool_result custom tool_search""".split()  # noqa: SIM905


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_a_damaged_history_is_shown_or_refused_and_nothing_else(prompts, dialect):
    draw, shown = random.Random(0), 0
    for _ in range(600):
        part, other = (copy.deepcopy(FIELDS) | {"type": draw.choice(KINDS)} for _ in range(2))
        history = [
            say(draw.choice(["user", "assistant"]), [part]),
            *step(dialect, [other], "a", "Hm"),
        ]
        history += [copy.deepcopy(part)] * (dialect == "responses")
        for holder, key in draw.sample(list(places_in(history)), 6):
            if key != "role":
                holder[key] = draw.choice([None, 1, "", "\ud83d", [], {}, [[]], [{}], {"type": {}}])
        with contextlib.suppress(RequestError, pydantic.ValidationError):
            shown += bool(getattr(prompts, dialect)(history))
    assert shown > 100


def test_text_that_a_template_refuses_for_its_markers_is_spelt_out(tiny_model):
    refusal = "{{ raise_exception('no') if '<|channel|>' in messages[1].content }}"
    prompts = Prompts(tiny_model, refusal + CALLING["hermes"])
    shown = prompts.chat([U, say("assistant", "It is <|channel|>."), U])
    assert "[assistant]It is <\u200b|channel|>.</s>[user]U" in shown

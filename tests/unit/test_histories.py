"""Every history is accepted by every template, and all of its text reaches the model."""

import itertools
import json
import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from cluster.checkpoint.source import ModelSource
from cluster.errors import RequestError
from serving.api.openai.requests import ChatBody
from serving.core.chat.template import ChatTemplate
from serving.core.text.tokenizer import Tokenizer
from tests.support.templates import CALLING, TEMPLATES, published

ALL = TEMPLATES | {name: CALLING[name] for name in ("harmony", "deepseek", "kimi")} | published()
ROLES = "system", "developer", "user", "assistant", "tool"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Now", "parameters": PARAMETERS},
    }
]


def prompts_of(tokenizer):
    template = ChatTemplate(tokenizer, "auto", None)

    def prompt(messages, **fields):
        body = ChatBody.model_validate({"messages": messages} | fields)
        return tokenizer.decode_whole(template.turn(body.chat(), body.options()).token_ids)

    return prompt


@pytest.fixture
def using(tiny_model):
    return lambda source: prompts_of(Tokenizer(Path(tiny_model), source))


def say(role, content, **more):
    return {"role": role, "content": content} | more


def call(name, arguments, call_id="a"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def random_history(draw):
    """The messages, and each piece of text in them."""
    pieces, messages, ids = [], [], ["unknown"]

    def text():
        pieces.append(f"w{len(pieces)}é")
        return pieces[-1]

    def content(kinds=("text",)):
        if draw.random() < 0.7:
            return text()
        return [{"type": kind, kind: text()} for kind in draw.choices(kinds, k=draw.randint(0, 2))]

    def any_call():
        ids.append(f"call_{len(ids)}")
        if draw.random() < 0.1:
            return {"id": ids[-1], "type": "custom", "custom": {"name": "sh", "input": text()}}
        shapes = '{"a": "%s"}', '{"a": [{"b": "%s"}], "c": 1}', '{"a": "%s', "%s", '["%s"]'
        return call("weather", draw.choice(shapes) % text(), ids[-1])

    for role in draw.choices([*ROLES, "assistant", "function"], k=draw.randint(1, 9)):
        if role != "assistant":
            more = {"tool": {"tool_call_id": draw.choice(ids)}, "function": {"name": "weather"}}
            messages.append(say(role, content(), **more.get(role, {})))
            continue
        message = say(role, content(("text", "refusal")) if draw.random() < 0.6 else None)
        if (kind := draw.random()) < 0.5:
            message["tool_calls"] = [any_call() for _ in range(draw.randint(0, 3))]
        elif kind < 0.6:
            message["function_call"] = call("weather", json.dumps({"a": text()}))["function"]
        elif kind < 0.7:
            message["refusal"] = text()
        messages.append(message | ({"reasoning_content": "Hm."} if draw.random() < 0.2 else {}))
    return messages, pieces


@pytest.mark.parametrize("name", ALL)
def test_every_order_of_roles(using, name):
    prompt = using(ALL[name])
    for roles in itertools.chain(*(itertools.product(ROLES, repeat=n) for n in (1, 2, 3))):
        shown = prompt([say(role, f"w{i}é", tool_call_id=None) for i, role in enumerate(roles)])
        assert all(f"w{i}é" in shown for i in range(len(roles))), (roles, shown)


@pytest.mark.parametrize("name", ALL)
def test_any_history_reaches_the_model_whole(using, name):
    prompt, draw = using(ALL[name]), random.Random(0)
    for _ in range(150):
        messages, pieces = random_history(draw)
        shown = prompt(messages, tools=TOOLS if draw.random() < 0.5 else None)
        assert [piece for piece in pieces if piece not in shown] == [], (messages, shown)


def test_a_history_that_the_template_shows_is_rendered_as_by_transformers(using, tiny_model):
    source = TEMPLATES["shows everything"]
    messages = [say("system", "a"), say("system", "b"), say("assistant", "c"), say("user", "d")]
    messages += [say("assistant", "e", tool_calls=[call("f", {"g": 1}), call("h", {}, "b")])]
    messages += [say("tool", "i", tool_call_id="a"), say("system", "j")]
    right = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        messages, TOOLS, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert using(source)(messages, tools=TOOLS) == right


LOOP = [
    say("system", "S"),
    say("developer", "D"),
    say("user", "U"),
    say("assistant", "A", tool_calls=[call("f", '{"x": 1}'), call("g", "{}", "b")]),
    say("tool", "F", tool_call_id="a"),
    say("tool", "G", tool_call_id="b"),
]
WRITTEN = (
    'A\n<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
)
F, G = '<tool_call>f {"x": 1}</tool_call>', "<tool_call>g {}</tool_call>"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("refuses a later system", f"[system]S\n\nD[user]U[assistant]A{F}{G}[tool]F[tool]G"),
        ("knows no calls", f"[system]S[system]D[user]U[assistant]{WRITTEN}[tool]F[tool]G"),
        (
            "wants arguments as text",
            '[system]S[system]D[user]U[assistant]Af{"x": 1}g{}[tool]F[tool]G',
        ),
        (
            "one call, and no text beside it",
            f"[system]S[system]D[user]U[assistant]A[assistant]{F}[tool]F[assistant]{G}[tool]G",
        ),
    ],
)
def test_only_what_a_template_cannot_show_is_folded(using, name, expected):
    assert using(TEMPLATES[name])(LOOP) == f"{expected}[assistant]"


def test_the_final_message_is_continued_after_folding(using):
    messages = [say("system", "S"), say("assistant", "A"), say("assistant", "Once")]
    shown = using(TEMPLATES["alternates, with no system"])(messages, continue_final_message=True)
    assert shown == "[user]S[assistant]A\n\nOnce"


def test_half_a_surrogate_pair_that_a_model_wrote_in_a_call_is_accepted(using):
    messages = [say("assistant", None, tool_calls=[call("f", r'{"a": "\ud83d"}')])]
    assert "ud83d" in using(TEMPLATES["shows everything"])(messages)


def test_a_template_that_fails_whatever_the_history_gives_its_own_reason(using):
    with pytest.raises(RequestError, match="effort is unknown"):
        using("{{ messages }}{{ raise_exception('effort is unknown') }}")([say("user", "U")])
    with pytest.raises(RequestError, match="leaves out messages"):
        using("{{ messages | length }}")([say("user", "U")])


def test_smollm3_sees_its_call_as_it_wrote_it():
    prompt = prompts_of(Tokenizer(ModelSource.find(SMOLLM3).folder()))
    shown = prompt(LOOP, tools=TOOLS)
    assert f"{WRITTEN}<|im_end|>" in shown and "S\n\nD" in shown and "\nG<|im_end|>" in shown


def test_a_template_that_runs_too_long_is_stopped(using, monkeypatch):
    monkeypatch.setattr("serving.core.chat.template._MOST_RENDER_S", 0.1)
    loops = "{% for m in messages %}" * 5 + "{{ m.other }}" + "{% endfor %}" * 5
    with pytest.raises(RequestError, match=r"takes over 0\.1 s on these messages"):
        using(loops)([say("user", "U")] * 1000)

"""What each template itself renders is read back whole, and is allowed by the grammar."""

import json
import random
import re
from functools import partial

import jsonschema
import pytest

from cluster.errors import RequestError
from serving.core.chat.formats import Literals, Tagged
from tests.support import tiny
from tests.support.callers import (
    ALL,
    ARGUMENTS,
    CALLS,
    FIELDS,
    HI,
    SCHEMA,
    Model,
    read,
    tools,
    turn_of,
)
from tests.support.templates import CALLING


@pytest.fixture(
    scope="module", params=[(name, how) for name in ALL for how in (True, False)], ids=str
)
def model(request, tmp_path_factory):
    name, as_tokens = request.param
    return Model(ALL[name], tmp_path_factory.mktemp("tokenizer"), as_tokens)


def as_many_as_it_makes(model):
    return CALLS[: 1 if model.form.separator is None else 2]


@pytest.mark.parametrize("keyword", ["$dynamicRef", "$recursiveRef"])
def test_a_strict_tool_is_refused_if_an_argument_cannot_be_enforced(model, keyword):
    parameters = {"type": "object", "properties": {"a": {keyword: "#"}}}
    function = {"name": "f", "parameters": parameters, "strict": True}
    with pytest.raises(RequestError, match="cannot be enforced"):
        model.matcher(tools=[{"function": function}])


def test_rendered_calls_are_read_back_wherever_they_are_cut(model):
    text, draw = model.written(calls := as_many_as_it_makes(model)), random.Random(0)
    for cutting in None, *[draw] * 5:
        assert model.answer(text, cutting, tools=tools()) == ("", "", calls)


def test_the_grammar_allows_rendered_calls_and_no_wrong_ones(model):
    arguments = ARGUMENTS | {"code": "a <b"}
    # Under a grammar, what is nested is JSON, and not Python or tags.
    if model.form.trigger == "<|tool_call_start|>" or "{'x'" in model.written(CALLS[:1]):
        del arguments["place"]
    if getattr(model.form.syntax, "item", ""):
        del arguments["place"], arguments["sizes"]
    calls = [("get.weather", arguments), *as_many_as_it_makes(model)[1:]]
    wrong = {"days": 10}, {"zip": "07"}, {"unit": "K"}, {"sizes": []}, {"other": 1}
    for asked in {"tools": tools(True)}, {"tools": tools(), "tool_choice": "required"}:
        assert model.answer(model.written(calls), **asked) == ("", "", calls)
        for change in wrong:
            assert not model.answer(model.written([("get.weather", arguments | change)]), **asked)
        assert not model.answer(model.written([("get.weather", {"zip": "007"})]), **asked)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_called_and_all_are_shown(model, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "get"}}]}
    asked = {"tools": tools(), "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert model.prompt(HI, **asked) == model.prompt(HI, tools=tools())
    assert model.answer(model.written(CALLS[1:]), **asked) == ("", "", CALLS[1:])
    assert not model.answer(model.written([("get.weather", {"zip": "007", "days": 1})]), **asked)
    thinking = model.matcher(**asked)[0].thinking
    text = (thinking.answer_channel if thinking else "") + "Hello"
    assert model.answer(text, **asked) == (("", "Hello", []) if mode == "auto" else None)


def value_end(syntax, so_far):
    if not isinstance(syntax, Tagged):
        return [syntax.quote] if isinstance(syntax, Literals) else []
    return [syntax.spellings[0].after.rstrip().replace("{key}", max(FIELDS, key=so_far.rfind))]


def test_whatever_the_grammar_allows_is_a_call_that_fits(model):
    draw, size = random.Random(0), model.tokenizer.size
    named, opening = (
        {"function": {"name": "get.weather"}},
        re.split("get|{}", model.written(CALLS[1:]))[0],
    )
    closing = set(model.tokenizer.encode("\"'}]),<>/\n", False)) | set(range(tiny.EOS, size))
    for _ in range(6):
        turn, matcher = model.matcher(tools=tools(True), tool_choice=named)
        ids = []
        # Reasoning is skipped, and so is most of a text whose end is many bytes.
        script = [turn.thinking.closer] if turn.thinking and turn.thinking.is_open else []
        while ids[-1:] != [tiny.EOS]:
            mask = int.from_bytes(matcher.mask(True), "little")
            allowed = [token for token in range(size) if mask >> token & 1]
            if len(allowed) > 150 and draw.random() < 0.3:
                script = script or value_end(model.form.syntax, model.tokenizer.decode(ids))
            forced = model.tokenizer.encode(script.pop(), False) if script else []
            if not forced or matcher._matcher().validate_tokens(forced) < len(forced):
                if opening not in model.tokenizer.decode(ids):
                    forced = model.tokenizer.encode(opening, False)
                else:
                    forced = draw.choices(allowed, [1 + 9 * (t in closing) for t in allowed])
            for token in forced:
                matcher.advance(token)
            ids += forced
        _, text, [(_, arguments)] = read(turn, model.tokenizer.decode(ids[:-1]), draw)
        jsonschema.validate(arguments, SCHEMA)
        assert not text


def test_a_loop_of_calls_reaches_the_model_in_its_own_format(model):
    results = [
        {"role": "tool", "tool_call_id": f"c{name}", "content": name * 2} for name, _ in CALLS
    ]
    history = [*HI, turn_of(CALLS, content="Looking.", reasoning="Hm."), *results]
    shown = model.prompt(history, tools=tools())
    assert all(text in shown for text in ("Looking.", "getget", "get.weatherget.weather"))
    assert model.written(CALLS[:1]).partition("007")[0] in shown


def test_rendered_reasoning_comes_apart(model):
    turn, _ = model.matcher(tools=tools())
    message = {"role": "assistant", "content": "Yes.", "reasoning": "Hm, so."}
    shown = model.prompt([*HI, message], {"add_generation_prompt": False})
    if "Hm, so." not in shown:
        pytest.skip("this template never shows reasoning")
    text = shown[shown.rindex(turn.thinking.opener) : shown.index("Yes.") + 4]
    assert read(turn, text, random.Random(0)) == ("Hm, so.", "Yes.", [])


def test_reasoning_is_free_before_a_forced_call_or_a_structured_answer(model):
    if not (thinking := model.matcher(tools=tools())[0].thinking):
        pytest.skip("this template has no reasoning")
    thought = (
        f"{thinking.opener * (not thinking.is_open)}Say {{{thinking.closer}{thinking.next_channel}"
    )
    call, answer = model.written(CALLS[1:]), thinking.answer_channel + "[1]"
    forced, structured = {"tool_choice": "required"}, {"json_schema": {"type": "array"}}
    ask = partial(model.answer, tools=tools(), closes=False)
    assert (
        ask(thought + call, **forced)
        == ask(thought + call, **structured)
        == ("Say {", "", CALLS[1:])
    )
    assert ask(thought + answer, **structured) == ("Say {", "[1]", [])
    assert not ask(thought + answer, **forced)


def test_tools_are_listed_for_a_template_that_has_no_place_for_them(tmp_path):
    shown = Model(CALLING["deepseek"], tmp_path, True).prompt(HI, tools=tools())
    assert json.dumps(SCHEMA) in shown and "<｜tool▁call▁begin｜>tool_name<｜tool▁sep｜>" in shown


def test_kimi_s_results_name_their_calls_as_the_model_did(tmp_path):
    result = {"role": "tool", "tool_call_id": "cget", "content": "!"}
    shown = Model(CALLING["kimi"], tmp_path, True).prompt([*HI, turn_of(CALLS), result])
    assert "[tool]functions.get:1!" in shown


def test_reasoning_effort_reaches_the_template(tmp_path):
    source = CALLING["hermes"] + "{{ reasoning_effort }} {{ enable_thinking }}"
    prompt = Model(source, tmp_path, True).prompt
    assert prompt(HI, reasoning_effort="high").endswith("high True")
    assert prompt(HI, reasoning_effort="none").endswith("none False")
    assert prompt(HI, {"enable_thinking": False}, reasoning_effort="low").endswith("low False")

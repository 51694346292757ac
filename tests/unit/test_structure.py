"""Structured output and tool calls. A random model says nothing right unless it is made to."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import jsonschema
import pytest

from cluster.messages import Sample
from serving import LLM
from tests.support import tiny
from tests.support.inline import inline_pipeline, post

CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 3}, "days": {"$ref": "#/$defs/few"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 9}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
STRICT = [{"function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
GOOD = '{"city": "Rom", "days": 2}'


@pytest.fixture
def plain(tiny_model):
    pipeline = inline_pipeline(tiny_model)
    pipeline.reset()
    return pipeline.generator()


def with_template(plain, folder, family, as_tokens=True):
    tokenizer, (_, special, added) = tiny.byte_tokenizer(), tiny.CALLS[family]
    if as_tokens:
        tokenizer.add_tokens(special, special_tokens=True)
        tokenizer.add_tokens(added)
    tokenizer.chat_template = tiny.tool_template(family) + "{# </think> #}" * (family == "hermes")
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    generator = plain.engine.generator(folder)
    generator.call = lambda arguments=GOOD: (
        tiny.CALLS[family][0].replace("NAME", "weather").replace("ARGUMENTS", arguments)
    )
    return generator


@pytest.fixture(params=[(family, True) for family in tiny.CALLS] + [("hermes", False)], ids=str)
def caller(request, plain, tmp_path):
    return with_template(plain, tmp_path, *request.param)


@pytest.fixture(params=[True, False], ids=["tokens", "spelt out"])
def thinker(request, plain, tmp_path):
    return with_template(plain, tmp_path, "hermes", request.param)


def chat(generator, **fields):
    status, reply = post(generator, CHAT, **{"messages": HI, "seed": 1} | fields)
    assert status == 200, reply
    return reply["choices"]


def scripted(generator, answer, **fields):
    """The choice of a model that says `answer`, or None if a mask forbids it."""
    script, allowed = iter([*generator.tokenizer.encode(answer, False), tiny.EOS]), []

    def step(chunks):
        [chunk] = chunks
        token, logits_edits = next(script), chunk.sampling.logits_edits
        allowed.append(not logits_edits or int.from_bytes(logits_edits.mask, "little") >> token & 1)
        return [Sample(token if allowed[-1] else tiny.EOS)]

    generator.engine.reset(budget=512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generator.engine.chain, "step", step)
        [choice] = chat(generator, **fields)
    return choice if all(allowed) else None


def calls_of(choice):
    return [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", [])]


@pytest.mark.parametrize(
    "asked",
    [
        {"response_format": FORMAT},
        {"response_format": FORMAT | {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "value": json.dumps(SCHEMA)}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA, "strict": True}},
        {"guided_json": json.dumps(SCHEMA), "ignore_eos": True},
        {"structured_outputs": {"json": SCHEMA, "regex": None}, "min_tokens": 99},
    ],
)
def test_every_answer_fits_the_schema(plain, asked):
    choices = chat(plain, n=4, temperature=2, **asked)
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
        assert choice["finish_reason"] == "stop"
    assert len({choice["message"]["content"] for choice in choices}) > 1


def test_a_json_object_is_any_object_and_nothing_else(plain):
    asked = {"response_format": {"type": "json_object"}}
    assert scripted(plain, '{"a":[1, {"é": null}]}', **asked)["finish_reason"] == "stop"
    assert not any(scripted(plain, text, **asked) for text in ("[1]", '{"a": 1', "{}{}", "{   }"))


def test_regex_and_choice(plain):
    pattern, words = r"\d{2}/[é😀]\n\w", ["", "no", "not", '"</s>"']
    for choice in chat(plain, n=4, guided_regex=pattern):
        assert re.fullmatch(pattern, choice["message"]["content"], re.ASCII)
    choices = chat(plain, n=64, temperature=9, structured_outputs={"choice": words})
    assert {choice["message"]["content"] for choice in choices} == set(words)
    [choice] = chat(plain, guided_choice=[f"{number:04}" for number in range(4096)])
    assert int(choice["message"]["content"]) < 4096


def test_a_grammar_with_no_way_on_fails_its_own_request(plain):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    endless["$defs"] = {"a": {"$ref": "#/$defs/a"}}
    status, reply = post(plain, CHAT, messages=HI, guided_json=endless)
    assert status == 400 and "no text satisfies" in reply["error"]["message"], str(reply)


def test_the_longest_chain_of_references_does_not_end_the_process(plain):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(4990)}
    [choice] = chat(
        plain, guided_json={"$ref": "#/$defs/0", "$defs": links | {"4990": {"const": 1}}}
    )
    assert choice["message"]["content"] == "1"


def test_a_forced_call_has_only_the_arguments_that_its_tool_lists(thinker):
    schema = {"properties": {"city": {}}}
    for more, allowed in (({}, False), ({"additionalProperties": True}, True)):
        tools = [{"function": {"name": "weather", "parameters": schema | more}}]
        assert (
            bool(scripted(thinker, thinker.call(), tools=tools, tool_choice="required")) == allowed
        )


def test_a_required_or_named_call_is_made_and_fits_its_schema(caller):
    closed = {"chat_template_kwargs": {"thought": "<think></think>"}, "tools": TOOLS, "n": 2}
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in chat(caller, tool_choice=named, **closed):
        [(name, arguments)] = calls_of(choice)
        jsonschema.validate(json.loads(arguments), SCHEMA)
        assert (name, choice["message"]["content"]) == ("weather", None)
    for choice in chat(caller, tool_choice="required", parallel_tool_calls=False, **closed):
        [(name, arguments)] = calls_of(choice)
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "weather" else {"const": {}})
        assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "asked", [{"response_format": FORMAT}, {"tools": STRICT, "tool_choice": "required"}]
)
def test_preemption_and_lost_stages_change_no_object_and_no_call(plain, tmp_path, asked):
    caller, draw = with_template(plain, tmp_path, "llama"), random.Random(0)

    def answers():
        choices = chat(caller, n=8, temperature=2, parallel_tool_calls=False, **asked)
        return [c["message"]["content"] or calls_of(c)[0][1] for c in choices]

    calm, pipeline = answers(), caller.engine
    pipeline.reset(blocks=12, fault=lambda: draw.random() < 0.03)
    assert answers() == calm and len(set(calm)) > 1
    assert pipeline.losses > 1 and pipeline.scheduler.preemptions > 0
    for answer in calm:
        jsonschema.validate(json.loads(answer), SCHEMA)


def test_what_each_tool_choice_allows(caller):
    call, wrong, made = caller.call(), caller.call('{"city": 5}'), [("weather", GOOD)]
    for asked in ({}, {"tool_choice": "required"}, {"tools": STRICT}, {"response_format": FORMAT}):
        asked = {"tools": TOOLS} | asked
        assert calls_of(scripted(caller, call, **asked)) == made
        assert bool(scripted(caller, wrong, **asked)) == (asked == {"tools": TOOLS})
    for tools in (TOOLS, STRICT):
        choice = scripted(caller, "Hello", tools=tools)
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello", "stop")
    assert not scripted(caller, "Hello", tools=TOOLS, tool_choice="required")
    assert scripted(caller, GOOD, tools=TOOLS, response_format=FORMAT)["message"]["content"] == GOOD
    alike = scripted(
        caller, '{"name": "Bob"}', tools=TOOLS, response_format={"type": "json_object"}
    )
    assert alike["message"]["content"] == '{"name": "Bob"}'
    assert calls_of(scripted(caller, call, tools=TOOLS, tool_choice="none")) == []


@pytest.mark.parametrize(("family", "old", "new"), [
    ("hermes", "}}", '}}\n</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}'),
    ("mistral", "}}", '}}, {"name": "now", "arguments": {}}'),
    ("mistral, name first", "}", "}[TOOL_CALLS]now[ARGS]{}"),
])  # fmt: skip
def test_several_calls_unless_told_otherwise(plain, tmp_path, family, old, new):
    caller = with_template(plain, tmp_path, family)
    two, asked = caller.call().replace(old, new), {"tools": TOOLS, "tool_choice": "required"}
    assert calls_of(scripted(caller, two, **asked)) == [("weather", GOOD), ("now", "{}")]
    assert not scripted(caller, two, parallel_tool_calls=False, **asked)


def test_a_call_and_its_result_go_back_through_the_template(caller):
    message = scripted(caller, caller.call(), tools=TOOLS)["message"]
    message["tool_calls"][0]["id"] = "call_of_another_model"
    history = [
        *HI,
        message,
        {"role": "tool", "tool_call_id": "call_of_another_model", "content": "!"},
    ]
    [choice] = chat(caller, messages=history, tools=TOOLS, max_tokens=1, return_token_ids=True)
    prompt = caller.tokenizer.decode_whole(choice["prompt_token_ids"])
    call_id = r"\w{9}" if "[TOOL_CALLS]" in prompt else "call_of_another_model"
    assert re.search(rf"\[assistant\]({call_id}){re.escape(caller.call())}\[tool\]\1!", prompt)


@pytest.mark.parametrize(("written", "start"), [("", "<think>\n"), ("<think>\n", "")])
def test_reasoning_is_free_and_comes_apart(thinker, written, start):
    thought, asked = start + "Say {\n</think>\n\n", {"chat_template_kwargs": {"thought": written}}
    for more in ({}, {"response_format": FORMAT}, {"tools": STRICT}):
        message = scripted(thinker, thought + GOOD, **asked | more)["message"]
        assert (message["reasoning_content"], message["content"]) == ("Say {", GOOD)
    choice = scripted(
        thinker, thought + thinker.call(), tools=TOOLS, tool_choice="required", **asked
    )
    assert (choice["message"]["reasoning"], calls_of(choice)) == ("Say {", [("weather", GOOD)])
    assert not scripted(thinker, thought + "Hello", response_format=FORMAT, **asked)
    assert bool(scripted(thinker, GOOD, response_format=FORMAT, **asked)) == (not written)


def test_a_template_that_cannot_take_tools_says_so(plain):
    status, reply = post(plain, CHAT, messages=HI, tools=TOOLS)
    assert status == 400 and "cannot take tools" in reply["error"]["message"]
    assert chat(plain, tools=TOOLS, tool_choice="none", max_tokens=1)


def test_from_python(plain, tmp_path):
    generator, llm = with_template(plain, tmp_path, "llama"), LLM.__new__(LLM)
    llm._local = SimpleNamespace(
        prepare=lambda *asked: asyncio.run(generator.prepare(*asked)), run=asyncio.run
    )
    [answer] = llm.chat(HI, tools=STRICT, tool_choice="required", seed=1)
    jsonschema.validate(json.loads(answer.tool_calls[0]["function"]["arguments"]), SCHEMA)
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": answer.tool_calls}]
    [again] = llm.chat(history, choice=["yes", "no"], prompt_logprobs=1)
    assert again.text in ("yes", "no") and again.logprobs is None
    assert len(again.prompt_logprobs) == len(again.prompt_token_ids) - 1


@pytest.mark.parametrize("written", ['{"city": "Le', "[1, 2]", "Leiden", '"Le"'])
def test_a_history_may_hold_a_call_that_is_not_json_and_the_model_sees_it(caller, written):
    call = {"id": "c", "function": {"name": "weather", "arguments": written}}
    history = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "?"}]
    [choice] = chat(caller, messages=history, tools=TOOLS, max_tokens=1, return_token_ids=True)
    assert json.dumps(written) in caller.tokenizer.decode_whole(choice["prompt_token_ids"])


@pytest.mark.parametrize(
    "asked",
    [{"guided_regex": "[ab]{1,30}"}, {"guided_json": {"type": "string", "pattern": "^[ab]+$"}}],
)
def test_min_tokens_holds_off_stop_tokens_under_a_grammar(plain, asked):
    [stop] = plain.tokenizer.encode("a", False)
    fields = {"stop_token_ids": [stop], "logit_bias": {str(stop): 100}, "min_tokens": 10}
    fields["logit_bias"] |= {str(plain.tokenizer.encode("b", False)[0]): 50}
    [choice] = chat(plain, return_token_ids=True, temperature=0, **fields, **asked)
    assert choice["token_ids"].index(stop) == len(choice["token_ids"]) - 1 == 10


def test_a_stop_token_that_the_grammar_forces_is_not_held_off(plain):
    stop = plain.tokenizer.encode("a", False)
    [choice] = chat(plain, guided_regex="ba", stop_token_ids=stop, min_tokens=10)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("b", "stop")


@pytest.mark.parametrize(
    "city",
    [
        {"pattern": "(?<!ab)c"}, {"pattern": r"(a)\1"}, {"pattern": "("}, {"uniqueItems": True},
        {"patternProperties": {"a": {}, "b": {}}}, {"$ref": "#/$defs/none"}, {"type": "str"},
        {"$ref": "other.json"}, {"multipleOf": 1e-30}, {"not": {"type": "null"}},
    ],
)  # fmt: skip
def test_what_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(plain, tmp_path, city):
    caller = with_template(plain, tmp_path, "llama")
    parameters = SCHEMA | {"properties": SCHEMA["properties"] | {"city": city}}
    function = {"name": "weather", "parameters": parameters}
    asked = {"tools": [{"function": function}], "tool_choice": "required"}
    assert calls_of(scripted(caller, caller.call(), **asked)) == [("weather", GOOD)]
    assert not scripted(caller, caller.call(GOOD.replace("2", "0")), **asked)
    function["strict"] = True
    status, reply = post(caller, CHAT, messages=HI, **asked)
    assert status == 400 and "cannot be enforced" in reply["error"]["message"]

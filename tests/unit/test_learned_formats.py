"""What is learned from a template, and what happens when nothing can be."""

import random
import re

import pytest

from cluster.errors import RequestError
from serving.core.chat import named_formats as named
from serving.core.chat.template import Chat
from serving.core.options import Options
from tests.support.callers import HI, Model, read, tools, turn_of
from tests.support.templates import CALLING, calling, each_argument

LISTS_TOOLS = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
def model(tmp_path):
    return lambda source, parser="auto", as_tokens=False: Model(source, tmp_path, as_tokens, parser)


@pytest.mark.parametrize(("template", "form"), [
    ("hermes", named.HERMES), ("granite", named.GRANITE), ("qwen-xml", named.QWEN_XML),
    ("deepseek", named.DEEPSEEK), ("deepseek, fenced", named.DEEPSEEK_FENCED),
    ("pythonic", named.PYTHONIC), ("pythonic, with no escapes", named.PYTHONIC_RAW),
])  # fmt: skip
def test_what_is_learned_is_what_the_parser_of_that_name_says(model, template, form):
    assert model(CALLING[template]).form == form


def test_a_named_parser_overrules_the_template_and_takes_the_variant_that_fits(model):
    assert model(CALLING["hermes"], "mistral").form == named.MISTRAL
    assert model(CALLING["mistral"], "mistral").form == named.MISTRAL_NAME_FIRST
    assert model(CALLING["deepseek, fenced"], "deepseek").form == named.DEEPSEEK_FENCED


@pytest.mark.parametrize(("mention", "form"), [
    ("<tool_call>", named.HERMES), ("<tool_call><function=f><parameter=a>", named.QWEN_XML),
    ("<|tool_call|>", named.GRANITE), ("List of tools: ", named.PYTHONIC),
    ("<|tool_calls_section_begin|><|tool_call_begin|><|tool_call_argument_begin|>", named.KIMI),
])  # fmt: skip
def test_a_template_that_writes_no_call_is_known_by_the_tags_that_it_names(model, mention, form):
    assert model(mention + LISTS_TOOLS).form == form


@pytest.mark.parametrize("source", [
    LISTS_TOOLS,
    calling("<go NAME>" + each_argument("<a {{ k }}>{{ v | e }}</a>") + "</go>"),
    calling("<go NAME>{{ a.values() | join(' ') }}</go>"),
])  # fmt: skip
def test_a_format_that_cannot_be_read_back_exactly_is_refused(model, source):
    with pytest.raises(RequestError, match="--tool-call-parser"):
        model(source)


def test_a_tag_that_tells_the_type_decides_where_the_schema_does_not(model):
    typed, calls = model(CALLING["typed tags"]), [("get", {"a": "7", "b": 7, "c": "null"})]
    assert typed.answer(typed.written(calls), tools=tools()) == ("", "", calls)


def test_a_format_with_no_closing_tags(model):
    lines = calling("## call NAME\n" + each_argument("-- {{ k }}: {{ v }}\n") + "## end\n")
    made, calls = model(lines), [("get.weather", {"code": "a\n-- b", "days": 2})]
    assert made.answer(made.written(calls), tools=tools()) == ("", "", calls)


def test_the_model_stops_where_the_template_would_put_the_result(model):
    source = CALLING["hermes"].replace("</s>", "").replace("[{{ m.role }}]", "<|{{ m.role }}|>")
    assert model(source).form.end == "<|tool|>"


def test_reasoning_is_found_in_a_template_that_only_cuts_it_out(model):
    source = CALLING["hermes"].replace("m.reasoning", "false")
    made = model(source.replace("m.content", "(m.content or '').split('</mull>')[-1]"))
    assert made.answer("<mull>Hm.</mull>Yes.") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize("as_tokens", [True, False])
def test_the_frame_of_an_answer_is_dropped_and_a_grammar_allows_it(model, as_tokens):
    framed = "{% if m.content %}<|say|>{{ m.content }}<|said|>{% endif %}"
    made = model(CALLING["hermes"].replace("{{ m.content }}", framed), as_tokens=as_tokens)
    assert made.answer("<|say|>Yes.<|said|>") == ("", "Yes.", [])
    answer = "<think>Hm.</think><|say|>[1]<|said|>"
    assert made.answer(answer, json_schema={"type": "array"}) == ("Hm.", "[1]", [])


def test_a_template_may_change_its_own_lists(model):
    counted = "{% set seen = [] %}" + CALLING["odd brackets"]
    made = model(counted.replace("{% set a =", "{% set _ = seen.append(c) %}{% set a ="))
    assert "⟦call get⟧" in made.prompt([*HI, turn_of([("get", {})])])


def test_a_closing_tag_that_ends_the_turn_ends_the_grammar(model):
    made = model(CALLING["the name as a key"], as_tokens=True)
    made.compiler.eos_ids |= {made.tokenizer.added_ids["<|done|>"]}
    forced = made.answer('<|tools|>[{"get": {}}]', tools=tools(), tool_choice="required")
    assert forced == ("", "", [("get", {})])


def test_a_tagged_argument_follows_look_aheads_and_references_into_its_siblings(model):
    fields = {"a": {"type": "string", "pattern": "^(?!x)[a-z]+$"}, "b": {"type": "array"}}
    fields["b"]["items"] = {"$ref": "#/properties/a"}
    strict = [{"function": {"name": "f", "parameters": {"properties": fields}, "strict": True}}]
    made = model(CALLING["qwen-xml"])
    for a, b, is_allowed in ("ab", "ab", True), ("xb", "ab", False), ("ab", "xb", False):
        calls = [("f", {"a": a, "b": [b]})]
        assert made.answer(made.written(calls), tools=strict) == (
            ("", "", calls) if is_allowed else None
        )


def test_the_types_of_plain_text_come_from_every_branch_of_the_schema(model):
    branches = [{"properties": {"zip": {"type": "string"}}}, {"$ref": "#/$defs/other"}]
    schema = {"anyOf": branches, "$defs": {"other": {"properties": {"id": {"type": "string"}}}}}
    made, calls = model(CALLING["qwen-xml"]), [("f", {"zip": "7", "id": "true"})]
    options = Options.checked(tools=[{"function": {"name": "f", "parameters": schema}}])
    assert read(made.template.turn(Chat(HI), options), made.written(calls))[2] == calls


TAGS = [
    ("<#>", "</#>"), ("<|#_begin|>", "<|#_end|>"), ("[#]", "[/#]"), ("[[#]]", "[[/#]]"),
    ("@@#@@", "@@end_#@@"), ("⟪#⟫", "⟪/#⟫"), ("<<#>>", "<</#>>"), ("(#)", "(/#)"), ("§#§", "§/#§"),
]  # fmt: skip
VALUE = "{{ v if v is string else v | tojson }}"
SHAPES = [
    '+do+{"tool": "NAME", "args": {{ a | tojson }}}!do!',
    "+do++name+NAME!name!+args+{{ a | tojson }}!args!!do!",
    "+do+NAME" + each_argument("+key+{{ k }}!key!+val+" + VALUE + "!val!") + "!do!",
    "+do NAME+\n" + each_argument("+arg {{ k }}+" + VALUE + "!arg!\n") + "!do!",
    "+do+NAME\n" + each_argument("+arg+{{ k }}=" + VALUE + "!arg!") + "!do!",
    "+do+NAME(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")!do!",
]


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_with_any_tags_is_read_and_enforced(model, seed):
    draw = random.Random(seed)
    (opening, closing), in_section = draw.choice(TAGS), draw.random() < 0.5

    def tagged(text):
        text = re.sub(r"\+(.+?)\+", lambda word: opening.replace("#", word[1]), text)
        return re.sub(r"!(\w+)!", lambda word: closing.replace("#", word[1]), text)

    around = map(tagged, ("+all+", "\n", "!all!")) if in_section else ()
    thought = tagged("+mull+"), tagged("!mull!")
    source = calling(tagged(draw.choice(SHAPES)), *around, thought=thought)
    made = model(source, as_tokens=draw.random() < 0.5)
    calls = [("get.weather", {"zip": "007", "code": "a <b\n", "days": 2}), ("get", {})]
    shown = made.prompt([*HI, turn_of(calls, reasoning="Hm.")], {"add_generation_prompt": False})
    answer = shown.partition("[assistant]")[2].removesuffix("</s>")
    assert made.answer(answer, draw, tools=tools()) == ("Hm.", "", calls)
    for asked in {"tools": tools(True)}, {"tools": tools(), "tool_choice": "required"}:
        assert made.answer(answer, **asked) == ("Hm.", "", calls)
        assert made.answer(answer.replace("007", "07"), **asked) is None

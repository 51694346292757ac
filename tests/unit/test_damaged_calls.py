"""A damaged call is read as it was meant, or cannot be parsed. It never has a wrong argument."""

import random
import re

import pytest

from serving.core.chat.calls import Calling
from serving.core.chat.formats import Literals, Tagged
from serving.core.chat.layout import markers_in
from serving.core.chat.named_formats import GLM, HERMES, LLAMA, QWEN_XML, SEED, THINK
from serving.core.chat.reader import Parts, Reader
from serving.core.chat.reading.scanner import Scanner
from serving.core.chat.template import Turn
from tests.support.callers import ALL, Model, read

FIELDS = {"port": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": "string"}}
TIDE = {"type": "object", "properties": FIELDS, "required": ["port"]}
TOOLS = [{"function": {"name": "tide", "description": "?", "parameters": TIDE}}]
FIRST = "tide", {"port": "Leith", "days": 2, "note": "a < b\nand c"}
SECOND = "tide", {"port": "Oban", "days": 31}
TAG = re.compile(r"<[^<>\n ][^<>\n]*>|\[/?[A-Z_]+\]|⟦[^⟧]*⟧")


@pytest.fixture(scope="module", params=ALL)
def model(request, tmp_path_factory):
    model = Model(ALL[request.param], tmp_path_factory.mktemp("tokenizer"), as_tokens=False)
    model.turn = model.matcher(tools=TOOLS)[0]
    model.turn = model.turn._replace(
        thinking=(thinking := model.turn.thinking) and thinking._replace(is_open=False)
    )
    model.calls = [FIRST, SECOND][: 1 if model.form.separator is None else 2]
    model.text = model.written(model.calls)
    return model


def heard(turn, text, is_cut=False, seed=0):
    """The same whole and streamed."""
    whole = read(turn, text, None, is_cut)
    assert read(turn, text, random.Random(seed), is_cut) == whole, text
    return whole


def test_with_any_one_tag_missing_the_call_is_still_made(model):
    for tag in TAG.finditer(model.text):
        before, after = model.text[: tag.start()], model.text[tag.end() :]
        _, said, calls = heard(model.turn, text := before + after)
        is_parting = (
            tag[0] == getattr(model.form.syntax, "quote", "")
            or before.endswith("]]>")
            or tag[0] == "[IS]"
        )
        if is_parting or re.match(r".[^/]*\b(tide|port|days|note)\b", tag[0]):
            # What the tag held is lost, so its call is text, or is to be corrected.
            assert all(call in model.calls or call[1] is None for call in calls), text
        elif before.endswith("tide") and re.match(r"(?!port)\w", after):
            # The name has run into an id, so it is a wrong one.
            assert [call[1] for call in calls] == [call[1] for call in model.calls], text
        else:
            assert (said, calls) == ("", model.calls), text


def test_a_call_that_a_limit_cuts_off_is_never_whole(model):
    for length in range(1, len(model.text)):
        calls = heard(model.turn, text := model.text[:length], is_cut=True)[2]
        assert calls[:-1] == model.calls[: max(0, len(calls) - 1)], text
        assert not calls or calls[-1] in (model.calls[len(calls) - 1], ("tide", None)), text
    assert heard(model.turn, model.text, is_cut=True)[2] == model.calls


def test_a_wrong_name_is_passed_on_for_the_agent_to_correct(model):
    for name in "tides", "tid", "functions.get-tide":
        calls = [(name, {"port": "Leith"})]
        assert heard(model.turn, model.written(calls)) == ("", "", calls)


def test_a_raw_line_break_is_part_of_the_argument(model):
    assert heard(model.turn, model.text.replace("\\n", "\n"))[2] == model.calls


def test_a_call_counts_in_unclosed_thinking_only_as_the_very_end(model):
    if not (thinking := model.turn.thinking):
        pytest.skip("this template has no reasoning")
    thought = f"{thinking.opener}I need the tide.\n{model.text}"
    assert heard(model.turn, thought + "\n") == ("I need the tide.", "", model.calls)
    for rest, is_cut in ("", True), (" No.", False), (thinking.closer, False):
        reasoning, _, calls = heard(model.turn, thought + rest, is_cut)
        assert "Leith" in reasoning and not calls


def test_streamed_and_whole_agree_on_any_damage(model):
    draw = random.Random(0)
    bits = [*'{}[]"\\,\n<`', " tide ", *markers_in(model.text)]
    bits += model.turn.thinking.layouts[:2] if model.turn.thinking else []
    for seed in range(60):
        text = draw.choice(["", "Well. ", *bits[-2:]]) + model.text
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(["", *bits]) + text[at + draw.choice([0, 1, 5, 20]) :]
        heard(model.turn, text, draw.random() < 0.3, seed)


def test_a_value_may_hold_a_whole_call_in_the_same_format(model):
    if isinstance(model.form.syntax, Literals) and model.form.syntax.is_raw:
        pytest.skip("its quotes do not nest")
    if isinstance(model.form.syntax, Tagged) and "CDATA" in model.text:
        pytest.skip("CDATA does not nest")
    calls = [("tide", {"port": f"See:\n{model.text}\nand so on", "days": 2})]
    assert heard(model.turn, model.written(calls)) == ("", "", calls)


def xml(*lines):
    return "\n".join(["<tool_call>", "<function=tide>", *lines, "</function>", "</tool_call>"])


def hermes(arguments):
    return f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>'


LEITH = {"port": "Leith", "days": 2}
PORT, DAYS, END = "<parameter=port>", "<parameter=days>", "</parameter>"
JASPER = '<parameter name="a">\n</parameter>\n<b/>'


@pytest.mark.parametrize(("form", "answer", "arguments"), [
    (QWEN_XML, xml(PORT, "Leith", DAYS, "2", END), LEITH),
    (QWEN_XML, xml(PORT, "Leith", DAYS, "2"), LEITH),
    (QWEN_XML, xml(PORT + "Leith" + DAYS + "2" + END), LEITH),
    (QWEN_XML, xml(PORT, "Leith", "<parameter=dayz>", "2", END), {"port": "Leith", "dayz": 2}),
    (QWEN_XML, xml(PORT, f"Write {DAYS} next", END), {"port": f"Write {DAYS} next"}),
    (QWEN_XML, xml(PORT, JASPER, END), {"port": JASPER}),
    (QWEN_XML, xml(PORT, "Leith", "</port>", DAYS, "2", END), None),
    (QWEN_XML, xml(PORT, "Leith", END, "2", END), None),
    (QWEN_XML, xml(PORT, "Leith", END, PORT, "Oban", END), None),
    (QWEN_XML, xml("Leith"), None),
    (SEED, xml(PORT + "Leith", DAYS + "2" + END).replace("tool_", "seed:tool_"), LEITH),
    (GLM, "tide\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>", {"days": 2}),
    (HERMES, hermes('{"port": "a\n\tb"}'), {"port": "a\n\tb"}),
    (HERMES, hermes('{"port": "Leith", "days": 2,}'), LEITH),
    (HERMES, hermes('{"port": "Leith", "days": 2}}'), LEITH),
    (HERMES, hermes('{"port": "it\\\'s", "x": None}'), {"port": "it's", "x": None}),
    (HERMES, hermes('{"port": "Leith", "days": 2}').replace('"', "'"), LEITH),
    (HERMES, hermes("{}").replace("\n{", "```json\n{").replace("\n<", "```<"), {}),
    (HERMES, hermes('{"port": "C:\\new\\dir"}'), None),
    (HERMES, hermes('{"port": "print("}")"}'), None),
    (HERMES, hermes('{"port": "Leith"}, "days": 2'), None),
    (HERMES, hermes("[2]"), None),
    (HERMES, '<tool_call>{"name": "tide", "port": "Leith"}</tool_call>', None),
    (LLAMA, '{"name": "tide", "parameters": {"port": "f("}}")"}}', None),
])  # fmt: skip
def test_slips_are_mended_only_where_the_meaning_is_plain(form, answer, arguments):
    turn = Turn([], THINK, Calling(form, {"tide": TIDE}))
    assert heard(turn, answer) == ("", "", [("tide", arguments)])


@pytest.mark.parametrize(("form", "answer"), [
    (QWEN_XML, "A call begins <function=tide> and so on."),
    (QWEN_XML, "Like so:\n```\n<function=tide>\n</function>\n```"),
    (QWEN_XML, "Write `<tool_call><function=name></function></tool_call>` for that."),
    (HERMES, '{"name": "tide", "version": 2} and {"name": "tide", "arguments": {}}'),
    (GLM, "The tide is high, and the riptide</tool_call> too."),
])  # fmt: skip
def test_prose_about_calls_stays_text(form, answer):
    assert heard(Turn([], THINK, Calling(form, {"tide": TIDE})), answer) == ("", answer, [])


def test_a_damaged_call_does_not_reach_a_tool_that_is_ruled_out():
    calling = Calling(QWEN_XML, {"other": {}}, allows=lambda *_: True)
    answer = xml(PORT, "Leith", END).removeprefix("<tool_call>\n")
    assert heard(Turn([], None, calling), answer) == ("", answer, [])


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize(("template", "tag"), [
    ("hermes", "<tool_call>"), ("qwen-xml", "<tool_call>"), ("qwen-xml", "</parameter>\n"),
])  # fmt: skip
def test_a_mended_call_of_a_strict_tool_still_fits_its_schema(tmp_path, template, tag, as_tokens):
    model = Model(ALL[template], tmp_path, as_tokens)
    schema = TIDE | {"properties": FIELDS | {"days": {"type": "integer", "maximum": 9}}}
    turn, _ = model.matcher(
        tools=[{"function": {"name": "tide", "parameters": schema, "strict": True}}]
    )
    for days, expected in (2, LEITH), (31, None):
        text = model.written([("tide", LEITH | {"days": days})]).replace(tag, "", 1)
        assert heard(turn, text) == ("", "", [("tide", expected)])


def test_prose_is_not_held_back_by_what_might_have_been_a_call():
    for form, text in (HERMES, 'See {"name": "tide", "version": 2'), (GLM, "The tide is high."):
        reader, parts = Reader(None, Calling(form, {"tide": TIDE})), Parts()
        reader.read(text, parts, is_last=False)
        assert parts.text == text


@pytest.mark.parametrize(("form", "start", "again"), [
    (QWEN_XML, "<think>", xml(PORT, "Leith", END)),
    (QWEN_XML, "<think>", "<tool_call><function=tide>" + PORT),
    (QWEN_XML, "", "<function=tide>" + PORT),
    (QWEN_XML, "<tool_call><function=tide>" + PORT, f" {DAYS} a"),
    (QWEN_XML, "<tool_call><function=tide>" + PORT, f"{END} a"),
    (QWEN_XML, "", xml(PORT, "Leith", DAYS, "2")),
    (HERMES, "", '{"arguments": '),
    (HERMES, "", '<tool_call>{"arguments": '),
    (HERMES, "", hermes("{}") + " and"),
])  # fmt: skip
def test_a_model_that_repeats_itself_costs_only_its_length(monkeypatch, form, start, again):
    steps, peek = [0], Scanner.peek
    monkeypatch.setattr(Scanner, "peek", lambda own: steps.append(steps.pop() + 1) or peek(own))

    def cost(count):
        steps[0] = 0
        read(Turn([], THINK, Calling(form, {"tide": TIDE})), f"{start}{again * count}{END}.")
        return steps[0]

    assert cost(120) < 5 * cost(30)

"""Reasoning, text and tool calls come out the same wherever an answer is cut."""

import itertools
import json
import random
import typing

import pytest

from cluster.config.parts import ToolCallParser
from serving.core.chat import named_formats
from serving.core.chat.calls import Calling
from serving.core.chat.formats import CallFormat, Thinking
from serving.core.chat.layout import markers_in
from serving.core.chat.named_formats import (
    CHANNELS,
    GEMMA,
    GLM,
    HARMONY,
    HERMES,
    KIMI,
    LLAMA,
    MISTRAL,
    MISTRAL_NAME_FIRST,
    PYTHONIC,
    QWEN_XML,
)
from serving.core.chat.reader import Parts, Reader
from serving.core.chat.writer import written_calls

FORMATS = [form for forms in named_formats.PARSERS.values() for form in forms]
TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TOOLS = {"f": {"properties": TYPES}, "g": {}}
MAY_THINK = Thinking("<think>", "</think>")
THINKING = MAY_THINK._replace(is_open=True)
TRICKY = json.dumps(
    {"a": ['}"]\\', {"b": "</tool_call>[TOOL_CALLS]</think>é"}]}, ensure_ascii=False
)
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","parameters":{}}'
BOTH = [("f", TRICKY), ("g", "{}")]
UNCHANGED = object()

CASES = [
    (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "", BOTH),
    (HERMES, f" I <tool look.\n\n<tool_call>{G}</tool_call> Done", " I <tool look. Done", BOTH[1:]),
    (HERMES, f'<tool_call>{{"arguments": {TRICKY}, "id": 7, "name": "f"}}', "", BOTH[:1]),
    (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", BOTH[1:]),
    (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", BOTH[1:]),
    (HERMES, '<tool_call>{"name": "g", "arguments": "{\\"a\\":1}"}', "", [("g", '{"a":1}')]),
    (HERMES, '<tool_call>{"name": "g", "arguments": {"a": [1', "", [("g", '{"a": [1')]),
    (HERMES, '<tool_call>{"name": "g", "arguments": {"a": 1</tool_call>', "", [("g", '{"a": 1')]),
    (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', "", [("other", "{}")]),
    (HERMES, 'a <tool_call> b <tool_call>{"na', UNCHANGED, []),
    (HERMES, f"\n{F} \n", UNCHANGED, []),
    (LLAMA, f"{F}; {G}", "", BOTH),
    (LLAMA, f"<|python_tag|>{F}\n{G}", "", BOTH),
    (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", BOTH[1:]),
    (LLAMA, '{"name": "Bob", "age": 7}', UNCHANGED, []),
    (LLAMA, f"Write {G}", UNCHANGED, []),
    (MISTRAL, f"Well.[TOOL_CALLS] [{F}, {G}]", "Well.", BOTH),
    (MISTRAL, '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "a1"}]', "", BOTH[1:]),
    (
        MISTRAL_NAME_FIRST,
        f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}",
        "",
        BOTH,
    ),
    (QWEN_XML, "<tool_call>\n<function=gone>\n</function>\n</tool_call>", "", [("gone", "{}")]),
    (QWEN_XML, "<tool_call><function=g></function> Done", " Done", BOTH[1:]),
    (QWEN_XML, "<tool_call><function=f><parameter=s>\nHal", "", [("f", '{"s": "Hal')]),
    (QWEN_XML, "<tool_call><function=f><parameter=n>7</parameter>", "", [("f", '{"n": 7}')]),
    (GLM, "<tool_call>gone</tool_call>", "", [("gone", "{}")]),
    (GLM, "Write <tool_call> and </tool_call> around it", UNCHANGED, []),
    (KIMI, "<|tool_calls_section_begin|> no", UNCHANGED, []),
    (GEMMA, "<|tool_call>call:g{a:b c,d:[1,],}", "", [("g", '{"a": "b c", "d": [1]}')]),
    (
        PYTHONIC,
        r"""<|tool_call_start|>[g(a=(1, None), b='\x41\u00e9\d\'', c="'")]""",
        "",
        [("g", r"""{"a": [1, null], "b": "A\u00e9\\d'", "c": "'"}""")],
    ),
]


def read(pieces, thinking=None, form=None, **how):
    reader, whole = Reader(thinking, form and Calling(form, TOOLS, **how)), Parts()
    for number, piece in enumerate(pieces, 1):
        reader.read(piece, whole, is_last=number == len(pieces))
    assert [call.index for call in whole.tool_calls] == list(range(reader.calls))
    assert len({call.id for call in whole.tool_calls}) == reader.calls
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]


def cut(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


def cuttings(text):
    """Whole, at each place, at all of them, and at random."""
    draw, places = random.Random(0), range(len(text) + 1)
    some = (sorted(draw.choices(places, k=draw.randint(2, 30))) for _ in range(20))
    return [cut(text, at) for at in ([], places, *zip(places), *some)]


@pytest.mark.parametrize(("form", "answer", "text", "calls"), CASES)
def test_calls(form, answer, text, calls):
    expected = "", answer if text is UNCHANGED else text, calls
    for pieces in cuttings(answer):
        assert read(pieces, MAY_THINK, form) == expected


@pytest.mark.parametrize(
    ("thinking", "answer", "expected"),
    [
        (MAY_THINK, "<think>\na\n\n</th\n</think>\n\n b</think>", ("a\n\n</th", " b</think>", [])),
        (MAY_THINK, "\n<thin <think>a</think>", ("", "\n<thin <think>a</think>", [])),
        (MAY_THINK, "<think>\n\n</think>\n\nb", ("", "b", [])),
        (THINKING, "<think>a</thi", ("a</thi", "", [])),
        (THINKING, f"<tool_call>{G}</think><tool_call>{G}", (f"<tool_call>{G}", "", BOTH[1:])),
    ],
)
def test_reasoning(thinking, answer, expected):
    for pieces in cuttings(answer):
        assert read(pieces, thinking, HERMES) == expected


def test_every_cutting_of_a_short_answer():
    answer, thinking, form = (
        "(a)b<f={}",
        Thinking("(", ")"),
        CallFormat(("<{name}=",)),
    )
    for count in range(len(answer)):
        for places in itertools.combinations(range(1, len(answer)), count):
            assert read(cut(answer, places), thinking, form) == ("a", "b", [("f", "{}")])


def test_any_jumble_reads_alike_however_it_is_cut_and_loses_no_text():
    draw, with_calls = random.Random(0), 0
    bits = [*'{}[]",:;\\ \nf<', '"name"', '"arguments"', '{"name": "f", ', '"parameters": {', G]
    for _ in range(1500):
        form = draw.choice(FORMATS)
        call = written_calls(form, [{"name": "f", "arguments": {"s": "a", "n": [1]}}])
        starts = [call[: draw.randint(0, len(call))] for _ in range(6)]
        answer = "".join(
            draw.choices(bits + starts + markers_in(*form.layouts) * 2, k=draw.randint(0, 14))
        )
        places = sorted(draw.choices(range(len(answer) + 1), k=6))
        _, text, calls = whole = read([answer], None, form)
        assert read([*answer, ""], None, form) == read(cut(answer, places), None, form) == whole
        assert calls or text == answer
        with_calls += bool(calls)
    assert with_calls > 50


def test_text_and_arguments_are_not_kept_waiting():
    reader, parts = Reader(MAY_THINK, Calling(HERMES, TOOLS)), Parts()
    reader.read('Hi <tool_call>{"name": "f", "arguments": {"a', parts, is_last=False)
    assert (parts.text, parts.tool_calls[0].arguments) == ("Hi", '{"a')


def test_one_call_only_and_none_inside_a_structured_answer():
    assert read([f"{F};{G}"], None, LLAMA, several=False) == ("", "", BOTH[:1])
    answer = f"x <tool_call>{G}"
    assert read([answer], None, HERMES, after_text=False) == ("", answer, [])


def test_each_parser_can_be_named_in_the_settings():
    assert {"auto", *named_formats.PARSERS} == set(typing.get_args(ToolCallParser))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "007", "007"), ("s", "7", "7"), ("s", "true", "true"), ("s", '"a"', '"a"'),
        ("s", "\n a\n", "\n a\n"), ("s", "", ""), ("s", "<b></parameter>!", "<b></parameter>!"),
        ("n", "7", 7), ("n", " 7 ", 7), ("n", "seven", "seven"), ("n", "7 8", "7 8"),
        ("o", "null", None), ("o", "None", None), ("o", "7", "7"), ("o", "x" * 40, "x" * 40),
        ("n", "NaN", "NaN"), ("unlisted", "007", "007"), ("unlisted", "{'a': True}", {"a": True}),
    ],
)  # fmt: skip
def test_the_schema_decides_the_type_of_plain_text(key, written, value):
    answer = written_calls(QWEN_XML, [{"name": "f", "arguments": {key: written}}])
    for pieces in cuttings(answer):
        [(_, arguments)] = read(pieces, None, QWEN_XML)[2]
        assert json.loads(arguments) == {key: value}


@pytest.mark.parametrize("form", FORMATS)
def test_a_long_text_argument_streams_in_every_format(form):
    call = written_calls(form, [{"name": "f", "arguments": {"o": "a" * 99}}])
    reader, parts = Reader(None, Calling(form, TOOLS)), Parts()
    reader.read(call[: call.rindex("aa")], parts, is_last=False)
    assert parts.tool_calls[0].arguments == '{"o": "' + "a" * 97


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes to=me", ("Hm.", "Yes to=me", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", ("", "{}", [])),
        (
            f"{THOUGHT}{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>",
            ("Hm.Hm.", "Wait.", BOTH[1:]),
        ),
        ("<|channel|>analysis to=functions.g<|message|>{}", ("", "", BOTH[1:])),
    ],
)
def test_channels_as_gpt_oss_writes_them(answer, expected):
    for pieces in cuttings(answer):
        assert read(pieces, CHANNELS, HARMONY) == expected


def test_granite_s_response_tags_are_dropped_only_after_reasoning():
    thinking, answer = (
        named_formats.UNSHOWN_THINKING["<response></response>"],
        "<response>b</response>",
    )
    assert read([f"<think>a</think>{answer}"], thinking) == ("a", "b", [])
    assert read([answer], thinking) == ("", answer, [])

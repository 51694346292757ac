"""Reasoning, text and tool calls come out the same wherever an answer is cut."""

import itertools
import json
import random

import pytest

from serving.core.chat.formats import HERMES, LLAMA, MISTRAL, MISTRAL_NAME_FIRST, format_for
from serving.core.chat.reader import Calling, Parts, Reader, Thinking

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
    (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', UNCHANGED, []),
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
]


def read(pieces, thinking=None, form=None, **how):
    reader, whole = Reader(thinking, form and Calling(form, {"f", "g"}, **how)), Parts()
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
        MISTRAL._replace(opener="<", name_end="="),
    )
    for count in range(len(answer)):
        for places in itertools.combinations(range(1, len(answer)), count):
            assert read(cut(answer, places), thinking, form) == ("a", "b", [("f", "{}")])


def test_any_jumble_reads_alike_however_it_is_cut_and_loses_no_text():
    draw, with_calls = random.Random(0), 0
    bits = [*'{}[]",:;\\ \nf<', '"name"', '"arguments"', '{"name": "f", ', '"parameters": {', G]
    for _ in range(1500):
        form = draw.choice([HERMES, LLAMA, MISTRAL, MISTRAL_NAME_FIRST])
        answer = "".join(draw.choices(bits + form.markers * 4, k=draw.randint(0, 14)))
        places = sorted(draw.choices(range(len(answer) + 1), k=6))
        _, text, calls = whole = read([answer], None, form)
        assert read([*answer, ""], None, form) == read(cut(answer, places), None, form) == whole
        assert calls or text == answer
        with_calls += bool(calls)
    assert with_calls > 50


def test_text_and_arguments_are_not_kept_waiting():
    reader, parts = Reader(MAY_THINK, Calling(HERMES, {"f"})), Parts()
    reader.read('Hi <tool_call>{"name": "f", "arguments": {"a', parts, is_last=False)
    assert (parts.text, parts.tool_calls[0].arguments) == ("Hi", '{"a')


def test_one_call_only_and_none_inside_a_structured_answer():
    assert read([f"{F};{G}"], None, LLAMA, several=False) == ("", "", BOTH[:1])
    answer = f"x <tool_call>{G}"
    assert read([answer], None, HERMES, after_text=False) == ("", answer, [])


def test_the_setting_overrules_the_template():
    assert format_for("<tool_call><function=", "auto") is None
    assert format_for('ipython "parameters"', "auto") is LLAMA
    assert format_for("<tool_call>", "mistral") is MISTRAL

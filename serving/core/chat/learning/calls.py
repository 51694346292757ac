"""Derive the format of calls from what a template writes, and prove it by reading that back."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from serving.core.chat.calls import Calling
from serving.core.chat.formats import CallFormat, Envelope, Literals, Tagged, Thinking
from serving.core.chat.layout import MARKER, NAME, WORD, is_marked
from serving.core.chat.learning.affixes import common_end, common_start
from serving.core.chat.learning.arguments import notations
from serving.core.chat.learning.probe import (
    ANSWER,
    KEYS,
    NAMES,
    PARAMETERS,
    RESULT,
    TEXTS,
    Call,
    Probe,
    after_prompt,
    with_words,
    without_leading_ids,
)
from serving.core.chat.reader import Parts, Reader
from serving.core.chat.variables import thinking_switches

_ARGUMENTS = dict(zip(KEYS, TEXTS, strict=True))
_HARD = {
    KEYS[0]: 'if a < b && c:\n\tprint("it\'s", "C:\\new", {"é": [3]})',
    KEYS[1]: "007",
    "zqn": 7,
    "zqo": {"x": -3.5, "y": True},
    "zqs": ["a", "b"],
}
_BODY = "\0"  # Stands for a call's arguments, or for its whole envelope.


class CallLearner:
    def __init__(self, probe: Probe, thinking: Thinking | None) -> None:
        self._probe, self._thinking = probe, thinking
        self._prompt = probe.prompt(**thinking_switches(True))
        self._before_answer = probe.answer().partition(ANSWER)[0]
        self._count = next((n for n in (2, 1) if self._written([(f, {}) for f in NAMES[:n]])), 0)
        self._hard: list[Call] = [(NAMES[0], _HARD), (NAMES[1], {})][: self._count]

    def learned(self) -> CallFormat | None:
        """None unless the format reads back exactly what the template writes."""
        shown = self._written([(name, _ARGUMENTS) for name in NAMES[: self._count]])
        for syntax, outline in self._outlines(with_words(shown)) if self._count else ():
            if outline.count(_BODY) == self._count and self.reads(form := _format(syntax, outline)):
                return form._replace(end=form.end or self._waits_with(form), ids=self._ids())
        return None

    def reads(self, form: CallFormat) -> bool:
        calls = self._hard[: 1 if form.separator is None else 2]
        reader, parts = Reader(None, Calling(form, dict.fromkeys(NAMES, PARAMETERS))), Parts()
        reader.read(self._written(calls), parts, is_last=True)
        with contextlib.suppress(ValueError):
            read = [(call.name, json.loads(call.arguments)) for call in parts.tool_calls]
            return bool(calls) and read == calls and not parts.text.strip()
        return False

    def _written(self, calls: Sequence[Call]) -> str:
        """As the model would write them: with no empty reasoning before, and no end of turn."""
        text = self._probe.before_end(after_prompt(self._probe.calls(calls), self._prompt))
        if thinking := self._thinking:
            # A closer alone is the template's only if a plain answer has it too.
            is_own = thinking.closer in self._before_answer or thinking.opener in text
            empty = [thinking.opener, *[thinking.closer] * is_own, *thinking.frames]
            while found := next((one for one in empty if text.lstrip().startswith(one)), None):
                text = text.lstrip().removeprefix(found)
        return without_leading_ids(text.strip())

    def _outlines(self, shown: str) -> Iterator[tuple[Tagged | Literals | Envelope | None, str]]:
        """Each notation that may be the template's, and its calls with their bodies left out."""
        named = re.sub("|".join(NAMES), NAME, shown)
        objects = list(_objects_in(shown))
        for text, value in objects:
            keys = {_role(member): key for key, member in value.items()}
            if {"name", "arguments"} <= keys.keys() and NAMES[0] not in shown.partition(text)[0]:
                text = text.replace(NAMES[0], NAME)
                arguments = next(t for t, one in objects if one == _ARGUMENTS)
                around = text.partition(arguments)[::2]
                yield Envelope(keys["name"], keys["arguments"], *around), named.replace(text, _BODY)
                break
        for text in [text for text, value in objects if value == _ARGUMENTS][:1]:
            yield None, named.replace(text, _BODY)
        for syntax, text in notations(self._one):
            yield syntax, named.replace(text, _BODY)

    def _one(self, arguments: dict[str, Any]) -> str:
        return with_words(self._written([(NAMES[0], arguments)]))

    def _waits_with(self, form: CallFormat) -> str:
        """The marker that follows calls, if it leads to their results and is in no answer."""
        calls = self._hard[:1]
        asked, answered = self._probe.calls(calls), self._probe.calls(calls, answered=True)
        rest = answered.removeprefix(asked) if answered.startswith(asked) else ""
        found = MARKER.match(rest.partition(RESULT)[0].lstrip())
        inside = [*form.layouts, *(self._thinking.layouts if self._thinking else ())]
        is_ended = self._probe.before_end(asked) != asked
        return found[0] if found and not is_ended and found[0] not in "".join(inside) else ""

    def _ids(self) -> str:
        """Short, if the template refuses a longer id or shows only a part of it."""
        usual, calls = "call_" + "a" * 24, self._hard[:1]
        shown = self._probe.calls(calls, ids=[usual])
        return "" if usual in shown or shown == self._probe.calls(calls) else "short"


def _format(syntax: Tagged | Literals | Envelope | None, outline: str) -> CallFormat:
    """What both calls have around them is each call's, and the rest is the section's."""
    first, *middle, last = outline.split(_BODY)
    if not middle:
        return CallFormat((first,), last, None, syntax=syntax, bare=not first)
    [between] = middle
    head = common_end(first, between)
    head = head.lstrip() if head.strip() else ""
    tail = common_start(last, between.removesuffix(head))
    tail = tail.rstrip() if tail.strip() else ""
    opener, closer = first.removesuffix(head), last.removeprefix(tail)
    separator, end = between.removeprefix(tail).removesuffix(head), ""
    if not opener.strip() and MARKER.fullmatch(closer.strip()):
        closer, end = "", closer.strip()  # It closes nothing, so it ends the turn.
    # Models often leave out an id that follows the name.
    plain = re.sub(rf"(?<={NAME})(?:{MARKER.pattern}){WORD}(?={MARKER.pattern})", "", head)
    heads, bare = tuple(dict.fromkeys([head, plain])), not (first or is_marked(last))
    return CallFormat(heads, tail, separator, opener, closer, syntax, end, bare)


def _objects_in(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each JSON object and its text, the outer ones first."""
    for brace in re.finditer(r'\{\s*"', text):
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield text[brace.start() : end], value


def _role(member: Any) -> str:
    return "name" if member == NAMES[0] else "arguments" if member == _ARGUMENTS else ""

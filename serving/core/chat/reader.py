"""Split an answer, as it arrives, into reasoning, text and tool calls."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from serving.core.chat.formats import CallFormat
from serving.core.chat.scanner import Scanner, Waiting

_NEWLINES, _WORD = re.compile(r"\n*"), re.compile(r"[\w.:-]*")
_REST_OF_VALUE = re.compile(r"[\s\w.+-]*")  # Whitespace, and any number or null.
_ARGUMENT_KEYS, _OTHER_KEYS = ("arguments", "parameters"), ("name", "type", "id")


class Thinking(NamedTuple):
    opener: str
    closer: str
    is_open: bool = False  # The prompt already ends with the opener.


class Calling(NamedTuple):
    format: CallFormat
    names: frozenset[str]
    several: bool = True
    after_text: bool = True  # False for structured output, whose strings may contain an opener.


@dataclass
class ToolCall:
    """A tool call, or a streamed delta of one. Only the first delta has an `id` and a `name`."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None

    def as_json(self, indexed: bool = False) -> dict[str, Any]:
        """OpenAI's format, for both replies and message histories."""
        index = {"index": self.index} if indexed else {}
        if not self.name:
            return index | {"function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return index | {"id": self.id, "type": "function", "function": function}


@dataclass(kw_only=True)
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, call: ToolCall) -> None:
        if self.tool_calls and (last := self.tool_calls[-1]).index == call.index:
            self.tool_calls[-1] = ToolCall(
                last.index, last.arguments + call.arguments, last.id, last.name
            )
        else:
            self.tool_calls.append(call)


class Reader:
    """An incremental parser. What looks like a call but names no offered tool stays in the text."""

    def __init__(self, thinking: Thinking | None, calling: Calling | None) -> None:
        self.calls = 0
        self._scanner, self._parts = Scanner(), Parts()
        self._spoken = self._muted = False
        self._steps = self._read(thinking, calling)

    def read(self, text: str, parts: Parts, is_last: bool) -> None:
        """Add to `parts` everything that later text can no longer change."""
        self._scanner.add(text)
        self._scanner.ended, self._parts = is_last, parts
        next(self._steps, None)

    def _read(self, thinking: Thinking | None, calling: Calling | None) -> Waiting[None]:
        scanner = self._scanner
        if thinking:
            yield from self._reasoning(thinking)
        while (yield from scanner.peek()):
            if calling and (calling.after_text or not self._spoken):
                yield from self._calls_or_text(calling)
            else:
                scanner.advance()
                self._say()
        self._say()

    def _say(self) -> None:
        text = self._scanner.take()
        self._parts.text += text
        self._spoken |= bool(text)

    def _reasoning(self, thinking: Thinking) -> Waiting[None]:
        scanner = self._scanner
        yield from scanner.skip()
        if not ((yield from scanner.accept(thinking.opener)) or thinking.is_open):
            return
        yield from scanner.skip()
        scanner.take()
        while True:
            yield from scanner.skip(_NEWLINES)
            if (yield from scanner.accept(thinking.closer)) or not (yield from scanner.peek()):
                break
            scanner.advance()
            self._parts.reasoning += scanner.take()
        yield from scanner.skip(_NEWLINES)
        scanner.take()

    def _calls_or_text(self, calling: Calling) -> Waiting[None]:
        """Whitespace is held back, because it is dropped if it turns out to surround a call."""
        scanner, form = self._scanner, calling.format
        yield from scanner.skip()
        char = yield from scanner.peek()
        opened = yield from scanner.accept(form.opener)
        if opened or (form.bare and not self._spoken and char == "{"):
            yield from self._calls(calling)
        elif char:
            scanner.advance()
        elif self.calls:
            scanner.take()
        self._say()

    def _calls(self, calling: Calling) -> Waiting[None]:
        """Parse tool calls. Anything scanned but not taken here is later emitted as text."""
        scanner = self._scanner
        yield from scanner.skip()
        listed = yield from scanner.accept("[")
        while (yield from self._call(calling)):
            yield from scanner.skip()
            more = (yield from scanner.accept(",")) or (yield from scanner.accept(";"))
            if not more:
                yield from scanner.accept("]" if listed else "")
                yield from scanner.skip()
                yield from scanner.accept(calling.format.closer)
            scanner.take()
            if not more:
                return

    def _call(self, calling: Calling) -> Waiting[bool]:
        scanner, form = self._scanner, calling.format
        yield from scanner.skip()
        if (yield from scanner.accept("{")):
            return (yield from self._object(calling))
        if not form.name_end or (name := (yield from scanner.skip(_WORD))) not in calling.names:
            return False
        if (yield from scanner.accept(form.id_start)):
            yield from scanner.skip(_WORD)
        if not (yield from scanner.accept(form.name_end)):
            return False
        yield from scanner.skip()
        self._begin(calling, name)
        yield from scanner.json_value(self._add_arguments)
        return True

    def _object(self, calling: Calling) -> Waiting[bool]:
        """Parse a call's JSON object. Arguments are streamed if they come after the name."""
        scanner, name, arguments, begun = self._scanner, None, "{}", False
        while True:
            yield from scanner.skip()
            key = _string((yield from scanner.json_value()))
            yield from scanner.skip()
            known = begun or key in _ARGUMENT_KEYS + _OTHER_KEYS
            if not (known and (yield from scanner.accept(":"))):
                return begun
            yield from scanner.skip()
            if key in _ARGUMENT_KEYS and name and not begun and (yield from scanner.peek()) == "{":
                begun = True
                self._begin(calling, name)
                yield from scanner.json_value(self._add_arguments)
            elif key in _ARGUMENT_KEYS:
                value = yield from scanner.json_value()
                arguments = _string(value) or value or arguments
            elif key == "name" and not begun:
                if (name := _string((yield from scanner.json_value()))) not in calling.names:
                    return False
            else:
                yield from scanner.json_value()
            yield from scanner.skip(_REST_OF_VALUE)
            if not (yield from scanner.accept(",")):
                break
        if (yield from scanner.accept("}")) and name and not begun:
            self._begin(calling, name)
            self._add_arguments(arguments)
            return True
        return begun

    def _begin(self, calling: Calling, name: str) -> None:
        self._scanner.take()
        self._muted = bool(self.calls) and not calling.several
        if not self._muted:
            self._parts.add_call(ToolCall(self.calls, "", calling.format.new_id(), name))
            self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._muted:
            self._parts.add_call(ToolCall(self.calls - 1, text))


def _string(literal: str) -> str | None:
    """The value of a JSON string, or None for anything else."""
    try:
        return json.loads(literal) if literal.startswith('"') else None
    except ValueError:
        return None

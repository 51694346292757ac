"""Read tool calls as they arrive. What names no offered tool is left as text."""

import json
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from serving.core.chat import arguments
from serving.core.chat.formats import CallFormat, Tagged
from serving.core.chat.layout import markers_in, pieces_of
from serving.core.chat.scanner import Scanner, Waiting
from serving.core.chat.value_types import Schema

_REST_OF_VALUE = re.compile(r"[\s\w.+-]*")  # Whitespace, and any number or null.
_ARGUMENT_KEYS, _OTHER_KEYS = ("arguments", "parameters"), ("name", "type", "id")


class Calling(NamedTuple):
    format: CallFormat
    parameters: Mapping[str, Schema]  # By the name of each tool that may be called.
    several: bool = True
    after_text: bool = True  # False for structured output, whose strings may contain an opener.
    quoted: Mapping[str, Container[str]] = {}  # Tagged arguments that the grammar makes JSON.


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


class CallReader:
    def __init__(self, scanner: Scanner, calling: Calling, add: Callable[[ToolCall], None]) -> None:
        self.count = 0
        self._scanner, self._calling, self._form = scanner, calling, calling.format
        self._add, self._muted = add, False

    def read(self, is_first: bool) -> Waiting[bool]:
        """Read any calls that come next. What is consumed and not taken is text."""
        scanner, form = self._scanner, self._form
        if not form.is_object:
            return (yield from self._headed_calls())
        is_bare = form.bare and is_first and (yield from scanner.peek()) == "{"
        if is_next := is_bare or (yield from scanner.accept(form.trigger)):
            yield from self._objects()
        return is_next

    def _headed_calls(self) -> Waiting[bool]:
        scanner, form, start = self._scanner, self._form, self._scanner.at
        is_open = (yield from scanner.layout(form.opener)) is not None
        if not (is_open and (name := (yield from self._head(skips_space=bool(form.opener))))):
            scanner.at = start
            return False
        while name:
            self._begin(name)
            yield from self._arguments(name)
            yield from self._drop(form.tail, form.end)
            start = scanner.at
            yield from scanner.layout(form.separator or "")
            if not (name := (yield from self._head(skips_space=True))):
                scanner.at = start
        yield from self._drop(form.closer, form.end)
        return True

    def _head(self, skips_space: bool) -> Waiting[str | None]:
        if skips_space:
            yield from self._scanner.skip()
        for head in self._form.heads:
            if name := (yield from self._scanner.layout(head, self._calling.parameters)):
                return name
        return None

    def _arguments(self, name: str) -> Waiting[None]:
        scanner, syntax, emit = self._scanner, self._form.syntax, self._add_arguments
        if isinstance(syntax, Tagged):
            tool = self._calling.parameters[name], self._calling.quoted.get(name, ())
            return (yield from arguments.tagged(scanner, syntax, self._form.tail, *tool, emit))
        yield from scanner.skip()
        scanner.take()
        if (char := (yield from scanner.peek())) != (syntax.brackets[0] if syntax else "{"):
            return emit("{}" if char else "")
        yield from arguments.literal(scanner, syntax, emit) if syntax else scanner.json_value(emit)
        return None

    def _drop(self, *layouts: str) -> Waiting[None]:
        """Take each piece that comes next, since a model may leave some out."""
        self._scanner.take()
        for piece in filter(str.strip, pieces_of("".join(layouts))):
            yield from self._scanner.skip()
            if (yield from self._scanner.accept(piece)):
                self._scanner.take()
            self._scanner.at = 0

    def _objects(self) -> Waiting[None]:
        scanner = self._scanner
        yield from scanner.skip()
        listed = yield from scanner.accept("[")
        while (yield from self._object()):
            yield from scanner.skip()
            more = (yield from scanner.accept(",")) or (yield from scanner.accept(";"))
            if not more:
                yield from scanner.accept("]" if listed else "")
                yield from scanner.skip()
                yield from scanner.accept("".join(markers_in(self._form.tail)))
            scanner.take()
            if not more:
                return

    def _object(self) -> Waiting[bool]:
        """Parse a call's JSON object. Arguments are streamed if they come after the name."""
        scanner, name, written, begun = self._scanner, None, "{}", False
        yield from scanner.skip()
        if not (yield from scanner.accept("{")):
            return False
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
                self._begin(name)
                yield from scanner.json_value(self._add_arguments)
            elif key in _ARGUMENT_KEYS:
                value = yield from scanner.json_value()
                written = _string(value) or value or written
            elif key == "name" and not begun:
                name = _string((yield from scanner.json_value()))
                if name not in self._calling.parameters:
                    return False
            else:
                yield from scanner.json_value()
            yield from scanner.skip(_REST_OF_VALUE)
            if not (yield from scanner.accept(",")):
                break
        if (yield from scanner.accept("}")) and name and not begun:
            self._begin(name)
            self._add_arguments(written)
            return True
        return begun

    def _begin(self, name: str) -> None:
        self._scanner.take()
        self._muted = bool(self.count) and not self._calling.several
        if not self._muted:
            self._add(ToolCall(self.count, "", self._form.new_id(), name))
            self.count += 1

    def _add_arguments(self, text: str) -> None:
        if text and not self._muted:
            self._add(ToolCall(self.count - 1, text))


def _string(literal: str) -> str | None:
    """The value of a JSON string, or None for anything else."""
    try:
        return json.loads(literal) if literal.startswith('"') else None
    except ValueError:
        return None

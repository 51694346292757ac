"""Turn arguments that stand between tags into JSON, as they arrive.

A value has no escapes, so it may hold tags of its own, and a model may leave one out. The two are
told apart by whether the tags in the rest of the answer balance.
"""

import contextlib
import json
import re
from collections.abc import Container, Iterator, Sequence, Set
from typing import Any

from serving.core.chat.formats import Spelling, Tagged
from serving.core.chat.layout import KEY, fixed_start, lacking_a_tag
from serving.core.chat.named_formats import PYTHON
from serving.core.chat.reading.balance import Balance
from serving.core.chat.reading.literals import literal
from serving.core.chat.reading.scanner import Emit, Scanner, Waiting, all_but
from serving.core.chat.value_types import Schema, argument_schema, listed_in, type_of, types_of
from serving.core.chat.writer import as_json

_LONGEST_SCALAR = 32  # Longer text is no number or constant, and need not be held back.
_DEEPEST = 32
_CLOSING_TAG = re.compile(r"</([\w:-]*)>?\s*\Z")


class _Argument:
    """What may end one argument's value."""

    def __init__(
        self, key: str, spelling: Spelling, endings: Sequence[str], unused: Set[str], start: int
    ) -> None:
        self.key, self.spelling, self.endings, self.start = key, spelling, endings, start
        self.unused = unused  # The listed keys that have not come yet.
        self.closer = spelling.closer(key)
        self.gap = spelling.after[len(spelling.after.rstrip()) :]
        own = spelling.before.replace(KEY, key) if KEY in spelling.after else spelling.before
        self.pair = fixed_start(own).rstrip(), self.closer
        self.quoted_until = 0  # Any tags before this place are a part of the value.


class TaggedReader:
    """Of one call. `quoted` are the arguments that a grammar makes JSON, or None without one."""

    def __init__(
        self,
        scanner: Scanner,
        balance: Balance,
        syntax: Tagged,
        parameters: Schema,
        quoted: Container[str] | None,
        emit: Emit,
    ) -> None:
        self._scanner, self._syntax, self._emit = scanner, syntax, emit
        self._balance, self._root, self._quoted = balance, parameters, quoted
        whole = sorted(syntax.spellings, key=lambda one: -len(one.before))
        self._befores = [(one.before, one) for one in whole]
        self._befores += [
            (lacking, one)
            for one in whole
            for lacking in lacking_a_tag(one.before)
            if not lacking.endswith(KEY)
        ]
        self.lacks_closer = False  # A value ended without its closing tag.
        self._has_stray_closer = False  # Which may have ended an argument that lacks its opener.
        self._is_garbled = False

    def arguments(self, endings: Sequence[str]) -> Waiting[bool]:
        """All but the last brace. False unless each is surely as the model meant it.

        `endings` are the layouts that may follow the last.
        """
        self._emit("{")
        if (given := (yield from self._members(self._root, endings, 0))) is None:
            return False
        if self.lacks_closer and (self._has_stray_closer or self._scanner.is_cut):
            return False
        unused = listed_in(self._root, self._root).keys() - given
        return not (self._is_garbled or (self._has_stray_closer and unused))

    def _members(
        self, schema: Any, endings: Sequence[str], depth: int, is_list: bool = False
    ) -> Waiting[dict[str, str] | None]:
        """Each one's text by its key, or None if one does not end."""
        scanner, given = self._scanner, dict[str, str]()
        while not (yield from scanner.sees(*endings)) and (opened := (yield from self._opening())):
            key, spelling = opened
            self._emit(", " * bool(given) + ("" if is_list else f"{as_json(key)}: "))
            own = argument_schema(schema, None if is_list else key, self._root)
            unused = listed_in(schema, self._root).keys() - given.keys() - {key}
            argument = _Argument(key, spelling, endings, unused, scanner.at)
            if not (yield from self._value(argument, own, depth)):
                return None
            text = scanner.since(argument.start).removesuffix(argument.closer).strip()
            self._is_garbled |= not is_list and given.get(key, text) != text
            given[key] = text
        return given

    def _opening(self) -> Waiting[tuple[str, Spelling] | None]:
        scanner, start = self._scanner, self._scanner.at
        yield from scanner.skip()
        yield from scanner.layout(self._syntax.comma)
        yield from scanner.skip()
        for before, spelling in self._befores:
            if key := (yield from scanner.layout(before)):
                yield from scanner.accept(before[len(before.rstrip()) :])
                return key.strip(), spelling
        scanner.at = start
        return None

    def _value(self, argument: _Argument, schema: Any, depth: int) -> Waiting[bool]:
        key, spelling, closer = argument.key, argument.spelling, argument.closer
        scanner, syntax, types = self._scanner, self._syntax, types_of(schema, self._root)
        if syntax.is_json or (self._quoted is not None and not depth and key in self._quoted):
            types = frozenset()
        elif self._quoted is None:  # A grammar holds the value to the schema, and not to its tag.
            types = types & spelling.types or types
        can_nest = syntax.item and types & {"array", "object"} and depth < _DEEPEST
        if can_nest and (yield from scanner.sees(spelling.before)):
            is_list = "array" in types and (
                yield from scanner.sees(spelling.before.replace(KEY, syntax.item))
            )
            self._emit("[" if is_list else "{")
            if (yield from self._members(schema, [closer], depth + 1, is_list)) is None:
                return False
            self._emit("]" if is_list else "}")
            yield from scanner.skip()
            return (yield from scanner.accept(closer))
        value = _Value(types, self._emit, nests=bool(syntax.item))
        is_whole = yield from self._text(argument, value)
        value.finish(is_whole)
        return is_whole

    def _text(self, argument: _Argument, value: "_Value") -> Waiting[bool]:
        """Pass a value's text on. False if it does not end."""
        scanner, closer = self._scanner, argument.closer
        plain = all_but([closer, *map(fixed_start, [argument.spelling.before, *argument.endings])])
        while (yield from scanner.peek()):
            here = scanner.at
            if not scanner.arrived(plain):
                if (yield from self._ends(argument)):
                    return True
                scanner.at = here + 1
            value.add(scanner.since(here))
        return not (closer or scanner.is_cut)

    def _ends(self, argument: _Argument) -> Waiting[bool]:
        """Whether the value ends here. Its closer, if it has one, is then consumed."""
        scanner, here = self._scanner, self._scanner.at
        is_padded = yield from scanner.accept(argument.spelling.trail)
        if scanner.at < argument.quoted_until:
            return False
        if not argument.closer:  # Then only a line that begins with a tag can end it.
            key = (yield from self._tag(argument.endings)) if is_padded else None
            is_last = (yield from scanner.sees_end()) and not scanner.is_cut
            return is_last or key == "" or key in argument.unused
        if (yield from scanner.accept(argument.closer)):
            return (yield from self._is_closed(argument, is_padded))
        yield from scanner.accept(argument.gap)
        if (key := (yield from self._tag(argument.endings))) is None:
            return False
        if (later := (yield from self._balance.unmatched_closer(*argument.pair))) is not None:
            argument.quoted_until = later
            return False
        # The tags do not balance, so the closer is missing, unless this one stands in a sentence.
        before = scanner.since(max(argument.start, scanner.at - 1))
        is_laid_out = before in ("", "\n") or not argument.gap
        if is_end := is_laid_out or not key or (key in argument.unused and before != " "):
            self.lacks_closer = True
            text = scanner.text[argument.start : here]
            self._is_garbled |= _ends_misclosed(text, argument.closer)
        return is_end

    def _is_closed(self, argument: _Argument, is_padded: bool) -> Waiting[bool]:
        """Whether the closer just consumed is the value's own, and not a part of it."""
        scanner = self._scanner
        if (yield from self._sees_more(argument.endings)):
            return True
        if (later := (yield from self._balance.unmatched_closer(*argument.pair))) is None:
            return True
        argument.quoted_until, opening = later, argument.closer.replace("/", "").rstrip(">")
        is_opened = (
            scanner.text.find(opening, argument.start, scanner.at - len(argument.closer)) >= 0
        )
        if is_padded and not is_opened and (yield from scanner.accept(argument.gap)):
            self._has_stray_closer = True
        return False

    def _tag(self, endings: Sequence[str]) -> Waiting[str | None]:
        """The key of an argument that begins here, or "" for an ending. Nothing is consumed."""
        scanner, start = self._scanner, self._scanner.at
        for layout in (*endings, *(one.before for one in self._syntax.spellings)):
            if (key := (yield from scanner.layout(layout))) is not None:
                scanner.at = start
                return key if KEY in layout else ""
        return None

    def _sees_more(self, endings: Sequence[str]) -> Waiting[bool]:
        """Whether what comes next may follow an argument."""
        scanner, start = self._scanner, self._scanner.at
        if (yield from scanner.sees(*endings)) or (yield from scanner.sees_end()):
            return True
        is_next, scanner.at = bool((yield from self._opening())), start
        return is_next


def _ends_misclosed(text: str, closer: str) -> bool:
    """Whether it ends with a part of its closer, or with a tag it never opened: `Leith</port>`."""
    lengths = range(2, len(closer))
    if any(text.endswith((closer[:length], closer[-length:])) for length in lengths):
        return True
    found = _CLOSING_TAG.search(text[-200:])
    return found is not None and not re.search(rf"<{re.escape(found[1])}[\s>]", text)


class _Value:
    """Plain text as the JSON of one of `types`. With none, the text is JSON already."""

    def __init__(self, types: frozenset[str], emit: Emit, nests: bool) -> None:
        self._types, self._emit, self._nests = types, emit, nests
        self._held, self._size, self._is_streaming = list[str](), 0, False
        self._is_text = "string" in types and not types & {"array", "object"}

    def add(self, text: str) -> None:
        self._held.append(text)
        self._size += len(text)
        if self._is_text and (self._types == {"string"} or self._size > _LONGEST_SCALAR):
            self._emit(as_json("".join(self._held))[self._is_streaming : -1])
            self._held, self._is_streaming = [], True

    def finish(self, is_whole: bool) -> None:
        if self._is_streaming:
            self._emit('"' * is_whole)
        elif self._nests and not self._size and self._types and "string" not in self._types:
            self._emit("[]" if "array" in self._types else "{}")
        else:
            self._emit(_typed("".join(self._held), self._types))


def _typed(text: str, types: frozenset[str]) -> str:
    """The JSON of another type than text only if the schema allows it, or allows no text."""
    for written in _as_json_and_as_python(text.strip()):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(written, parse_constant=int, strict=False)  # `int` refuses NaN.
            kind = type_of(value)
            if not types or (kind != "string" and (kind in types or "string" not in types)):
                return written if written.isprintable() else json.dumps(value)
    return as_json(text)


def _as_json_and_as_python(text: str) -> Iterator[str]:
    """Some templates write a value as Python does. That reading is far slower."""
    yield text
    scanner, parts = Scanner(text), list[str]()
    next(literal(scanner, PYTHON, parts.append), None)
    if not scanner.has_more:
        yield "".join(parts)

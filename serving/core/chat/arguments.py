"""Turn a call's arguments into JSON as they arrive, from the notations that are not JSON."""

import contextlib
import json
import re
from collections.abc import Callable, Container, Iterator

from serving.core.chat.formats import Literals, Tagged
from serving.core.chat.layout import pieces_of
from serving.core.chat.scanner import Scanner, Waiting
from serving.core.chat.value_types import Schema, argument_schema, type_of, types_of
from serving.core.chat.writer import as_json

Emit = Callable[[str], None]

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS |= {name: name for name in _CONSTANTS.values()}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE, _HEX = re.compile(r"""[^,:=(){}\[\]<"']*"""), re.compile(r"[0-9a-fA-F]")
_NAME = re.compile(r"[\w.:-]*")
_ESCAPES = dict(zip("ntrbf0\\'\"/\n", [*"\n\t\r\b\f\0\\'\"/", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_LONGEST_SCALAR = 32  # Longer text is no number or constant, and need not be held back.
_PYTHON = Literals("()", "=", ", ", "'", ("True", "False", "None"))


def tagged(
    scanner: Scanner,
    syntax: Tagged,
    tail: str,
    parameters: Schema,
    quoted: Container[str],
    emit: Emit,
) -> Waiting[None]:
    emit("{")
    comma = ""
    while True:
        start = scanner.at
        yield from scanner.skip()
        if not (key := (yield from scanner.layout(syntax.before))):
            scanner.at = start
            break
        emit(f"{comma}{as_json(key := key.strip())}: ")
        comma, types = ", ", types_of(argument_schema(parameters, key), parameters)
        types = frozenset() if key in quoted else types
        yield from scanner.accept(syntax.padding)
        if not (yield from _tagged_value(scanner, syntax, tail, types, emit)):
            return
    if (yield from scanner.peek()):  # A call that was cut short must not look whole.
        emit("}")


def _tagged_value(
    scanner: Scanner, syntax: Tagged, tail: str, types: frozenset[str], emit: Emit
) -> Waiting[bool]:
    """False if the text ended first. With no `types`, the value is JSON."""
    held, is_streaming = list[str](), False
    is_text = "string" in types and not types & {"array", "object"}
    most_held = 0 if types == {"string"} else _LONGEST_SCALAR
    while not (is_whole := (yield from _ends_value(scanner, syntax, tail))):
        if not (char := (yield from scanner.peek())):
            break
        scanner.advance()
        scanner.take()
        held.append(char)
        if is_streaming or (is_text and len(held) > most_held):
            emit(as_json("".join(held))[is_streaming:-1])
            held, is_streaming = [], True
    if is_streaming:
        emit('"' * is_whole)
    else:
        emit(_typed("".join(held), types))
    return is_whole


def _ends_value(scanner: Scanner, syntax: Tagged, tail: str) -> Waiting[bool]:
    """A value may hold its own closing tag, unless another argument or the tail follows that."""
    start = scanner.at
    yield from scanner.accept(syntax.padding)
    if (yield from scanner.accept(syntax.after.strip())):
        for following in pieces_of(syntax.before)[0], pieces_of(tail)[0]:
            if (yield from scanner.sees(following)):
                return True
    scanner.at = start
    return False


def _typed(text: str, types: frozenset[str]) -> str:
    """The JSON of another type than text only if the schema allows it, or allows no text."""
    for written in _as_json_and_as_python(text.strip()):
        with contextlib.suppress(ValueError, RecursionError):
            kind = type_of(json.loads(written, parse_constant=int))  # `int` refuses NaN.
            if not types or (kind != "string" and (kind in types or "string" not in types)):
                return written
    return as_json(text)


def _as_json_and_as_python(text: str) -> Iterator[str]:
    """Some templates write a value as Python does. That reading is far slower."""
    yield text
    scanner, parts = Scanner(), list[str]()
    scanner.add(text)
    scanner.ended = True
    next(literal(scanner, _PYTHON, parts.append, is_arguments=False), None)
    if not scanner.has_more:
        yield "".join(parts)


def literal(
    scanner: Scanner, syntax: Literals, emit: Emit, is_arguments: bool = True
) -> Waiting[None]:
    """One value, in `syntax`, Python or JSON. A word that is no number or constant is text."""
    closers, comma = list[str](), ""
    while True:
        yield from scanner.skip()
        char = yield from scanner.peek()
        if char in (",", ":", "="):
            scanner.advance()
            comma = ", " if char == "," else ": "  # Held, since a last comma is dropped.
            continue
        if char in (")", "]", "}") and closers:
            scanner.advance()
            emit(closers.pop())
        elif char in ("(", "[", "{"):
            scanner.advance()
            is_object = char == "{" or (is_arguments and not closers)
            closers.append("}" if is_object else "]")
            emit(comma + ("{" if is_object else "["))
        elif quote := (yield from _quote(scanner, syntax)):
            emit(comma + '"')
            is_own = quote == syntax.quote and syntax.is_raw
            is_raw = is_own and (len(quote) > 1 or len(closers) == 1)
            if not (yield from _string(scanner, quote, is_raw, emit)):
                return
        elif word := (yield from scanner.skip(_BARE)).strip():
            is_key = closers[-1:] == ["}"] and comma != ": "
            is_text = is_key or not (word in _CONSTANTS or _NUMBER.fullmatch(word))
            emit(comma + (as_json(word) if is_text else _CONSTANTS.get(word, word)))
        else:
            return
        comma = ""
        if not closers:
            return


def _quote(scanner: Scanner, syntax: Literals) -> Waiting[str]:
    for quote in syntax.quote, '"', "'":
        if (yield from scanner.accept(quote)):
            return quote
    return ""


def _string(scanner: Scanner, quote: str, is_raw: bool, emit: Emit) -> Waiting[bool]:
    while char := (yield from scanner.peek()):
        start = scanner.at
        if (yield from scanner.accept(quote)):
            if not is_raw or len(quote) > 1 or (yield from _ends_argument(scanner)):
                emit('"')
                return True
            scanner.at = start
        scanner.advance()
        is_escape = char == "\\" and not is_raw
        emit((yield from _escape(scanner)) if is_escape else as_json(char)[1:-1])
        if not scanner.has_more:
            scanner.take()
    return False


def _ends_argument(scanner: Scanner) -> Waiting[bool]:
    """With no escapes, only what follows a quote shows whether it is part of the text."""
    start = scanner.at
    if (yield from scanner.layout("),")) is not None:
        yield from scanner.skip()
        yield from scanner.skip(_NAME)
        is_end = yield from scanner.accept("(")
    elif (yield from scanner.accept(",")):
        yield from scanner.skip()
        is_end = bool((yield from scanner.skip(_NAME))) and (yield from scanner.accept("="))
    else:
        is_end = yield from scanner.sees(")]<")
    scanner.at = start
    return is_end


def _escape(scanner: Scanner) -> Waiting[str]:
    """What follows a backslash, as JSON. As in Python, an unknown escape stays as it is."""
    start, char, digits = scanner.at, (yield from scanner.peek()), ""
    if char in _ESCAPES:
        scanner.advance()
        return as_json(_ESCAPES[char])[1:-1]
    if char in _HEX_DIGITS:
        scanner.advance()
        while len(digits) < _HEX_DIGITS[char] and _HEX.match(digit := (yield from scanner.peek())):
            scanner.advance()
            digits += digit
        if len(digits) == _HEX_DIGITS[char] and int(digits, 16) <= 0x10FFFF:
            return json.dumps(chr(int(digits, 16)))[1:-1]
    scanner.at = start
    return "\\\\"

"""Turn a value into JSON as it arrives, from Python's notation or one like it."""

import json
import re
from collections.abc import Sequence

from serving.core.chat.formats import Literals
from serving.core.chat.reading.scanner import Emit, Scanner, Waiting
from serving.core.chat.writer import as_json

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
CONSTANTS |= {name: name for name in CONSTANTS.values()}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE, _HEX = re.compile(r"""[^,:=(){}\[\]<"']*"""), re.compile(r"[0-9a-fA-F]")
_NAME, _LIST_END = re.compile(r"[\w.-]*"), re.compile(r"[\s\]]*")
_ESCAPES = dict(zip("ntrbf0\\'\"/\n", [*"\n\t\r\b\f\0\\'\"/", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def literal(
    scanner: Scanner,
    syntax: Literals,
    emit: Emit,
    is_arguments: bool = False,
    after: Sequence[str] = (),
) -> Waiting[bool]:
    """One value, in `syntax`, Python or JSON. False if it does not end.

    A word that is no number or constant is text. The last brace of arguments is not emitted, and
    `after` has the tags that may follow it.
    """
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
            closer = closers.pop()
            emit(closer if closers or not is_arguments else "")
        elif char in ("(", "[", "{"):
            scanner.advance()
            is_object = char == "{" or (is_arguments and not closers)
            closers.append("}" if is_object else "]")
            emit(comma + ("{" if is_object else "["))
        elif quote := (yield from _quote(scanner, syntax)):
            emit(comma + '"')
            is_own = quote == syntax.quote and syntax.is_raw
            is_raw = is_own and (len(quote) > 1 or len(closers) == 1)
            if not (yield from _string(scanner, syntax, quote, is_raw, after, emit)):
                return False
        elif word := (yield from scanner.skip(_BARE)).strip():
            is_key = closers[-1:] == ["}"] and comma != ": "
            is_text = is_key or not (word in CONSTANTS or _NUMBER.fullmatch(word))
            emit(comma + (as_json(word) if is_text else CONSTANTS.get(word, word)))
        else:
            return False
        comma = ""
        if not closers:
            return True


def _quote(scanner: Scanner, syntax: Literals) -> Waiting[str]:
    for quote in syntax.quote, '"', "'":
        if (yield from scanner.accept(quote)):
            return quote
    return ""


def _string(
    scanner: Scanner, syntax: Literals, quote: str, is_raw: bool, after: Sequence[str], emit: Emit
) -> Waiting[bool]:
    while char := (yield from scanner.peek()):
        start = scanner.at
        if (yield from scanner.accept(quote)):
            if not is_raw or len(quote) > 1 or (yield from _ends_argument(scanner, syntax, after)):
                emit('"')
                return True
            scanner.at = start
        scanner.advance()
        is_escape = char == "\\" and not is_raw
        emit((yield from _escape(scanner)) if is_escape else as_json(char)[1:-1])
    return False


def _ends_argument(scanner: Scanner, syntax: Literals, after: Sequence[str]) -> Waiting[bool]:
    """With no escapes, only what follows a quote shows whether it is part of the text."""
    start = scanner.at
    if (yield from scanner.layout("),")) is not None:  # Another call may follow.
        yield from scanner.skip()
        yield from scanner.skip(_NAME)
        is_end = yield from scanner.accept("(")
    elif (yield from scanner.accept(",")):
        yield from scanner.skip()
        is_end = bool((yield from scanner.skip(_NAME))) and (
            yield from scanner.accept(syntax.assign)
        )
    else:
        is_end = yield from scanner.accept(syntax.brackets[1])
        if is_end:
            yield from scanner.skip(_LIST_END)
            is_end = (yield from scanner.sees(*after)) or not (yield from scanner.peek())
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

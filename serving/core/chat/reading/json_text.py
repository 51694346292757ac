"""Pass JSON on as it arrives, mending only the slips whose meaning is beyond doubt."""

import re

from serving.core.chat.named_formats import PYTHON
from serving.core.chat.reading.literals import CONSTANTS, literal
from serving.core.chat.reading.scanner import Emit, Scanner, Waiting
from serving.core.chat.writer import as_json

_PLAIN, _WORD = re.compile(r'[^"\\\x00-\x1f]*'), re.compile(r"[\w.+-]*")
_JSON_SPACE = re.compile(r"[ \t\r\n]*")


def json_value(scanner: Scanner, emit: Emit, is_arguments: bool = False) -> Waiting[bool]:
    """False if it does not end. The last brace of arguments is not emitted."""
    if (yield from scanner.sees("'", "{ '")):
        return (yield from literal(scanner, PYTHON, emit, is_arguments))
    depth, comma = 0, ""
    while char := (yield from scanner.peek()):
        if depth and (space := (yield from scanner.skip(_JSON_SPACE))):
            if comma:
                comma += space
            else:
                emit(space)
            continue
        if char in "}]" and depth:
            scanner.advance()
            depth -= 1
            emit("" if is_arguments and not depth else char)  # A last comma is dropped.
        elif char == "," and depth and not comma:
            scanner.advance()
            comma = char
            continue
        elif char in "{[" or (char in ",:" and depth):
            scanner.advance()
            depth += char in "{["
            emit(comma + char)
        elif char == '"':
            emit(comma)
            if not (yield from _string(scanner, emit)):
                return False
        elif word := (yield from scanner.skip(_WORD)):
            emit(comma + CONSTANTS.get(word, word))
        else:
            return False  # Perhaps a closing tag, after brackets that were left open.
        comma = ""
        if not depth:
            return True
    return False


def whole_json_value(scanner: Scanner) -> Waiting[str]:
    """Empty if it does not end."""
    parts = list[str]()
    return "".join(parts) if (yield from json_value(scanner, parts.append)) else ""


def _string(scanner: Scanner, emit: Emit) -> Waiting[bool]:
    """An unknown escape is not mended: a model that wrote one may not have meant the others."""
    scanner.advance()
    emit('"')
    while char := (yield from scanner.peek()):
        if plain := scanner.arrived(_PLAIN):
            emit(plain)
            continue
        scanner.advance()
        if char == '"':
            emit(char)
            return True
        if char != "\\":
            emit(as_json(char)[1:-1])
        elif escaped := (yield from scanner.peek()):
            scanner.advance()
            emit(escaped if escaped == "'" else char + escaped)
    return False

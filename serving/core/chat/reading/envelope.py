"""Read a call that is one JSON object, with the name and the arguments in any order."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from serving.core.chat.formats import Envelope
from serving.core.chat.reading.json_text import json_value, whole_json_value
from serving.core.chat.reading.scanner import Emit, Scanner, Waiting

_ARGUMENT_KEYS, _OTHER_KEYS = ("arguments", "parameters"), ("type", "id")


def enveloped(
    scanner: Scanner, syntax: Envelope, is_marked: bool, begin: Callable[[str], bool], emit: Emit
) -> Waiting[bool]:
    """Emits all of the arguments but their last brace, and returns whether they are whole.

    `begin` gets the name, and may refuse it. Without a marker before it, an object is a call only
    if it has arguments too.
    """
    name, written, is_streamed = "", None, False
    if not (yield from scanner.accept("{")):
        return False
    while True:
        yield from scanner.skip()
        start = scanner.at
        key = _text((yield from whole_json_value(scanner))) if (yield from _quote(scanner)) else ""
        is_arguments = key in (syntax.arguments_key, *_ARGUMENT_KEYS)
        is_own = key in _OTHER_KEYS or f'"{key}"' in syntax.before + syntax.after
        yield from scanner.skip()
        is_again = (is_arguments and written is not None) or (key == syntax.name_key and name)
        if is_again or not ((is_arguments or is_own) and (yield from scanner.accept(":"))):
            scanner.at, is_whole = start, not key and written is not None
            break
        yield from scanner.skip()
        if is_arguments and name and (yield from scanner.peek()) == "{":
            if not (begin(name) and (yield from json_value(scanner, emit, is_arguments=True))):
                return False
            written, is_streamed = "", True
        elif is_arguments:
            written = yield from whole_json_value(scanner)
        elif key == syntax.name_key:
            name = _text((yield from whole_json_value(scanner)))
        else:
            yield from whole_json_value(scanner)
        yield from scanner.skip()
        if not (yield from scanner.accept(",")):
            is_whole = True
            break
    is_closed = yield from scanner.accept("}")
    if is_streamed:
        return is_whole
    if not (name and (is_marked or written is not None) and begin(name)):
        return False
    arguments = _as_object(written or "")
    emit(arguments[:-1] if arguments else "{" if written is None else f"{{{written}")
    return is_whole and (bool(arguments) or (written is None and is_closed))


def _quote(scanner: Scanner) -> Waiting[bool]:
    return (yield from scanner.peek()) in ('"', "'")


def _loaded(written: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(written)
    return ...


def _text(written: str) -> str:
    return value if isinstance(value := _loaded(written), str) else ""


def _as_object(written: str) -> str:
    """Models also write null, and the object's text as a string. Empty if it is no object."""
    if (value := _loaded(written)) is None or value == "":
        return "{}"
    if isinstance(value, str):
        scanner, parts = Scanner(value.strip()), list[str]()
        next(json_value(scanner, parts.append), None)
        written = "" if scanner.has_more else "".join(parts)
    return written if isinstance(_loaded(written), dict) else ""

"""Short notes that stand in a prompt for what a model cannot take."""

import re
from collections.abc import Iterator, Mapping

_LONGEST = 600
_NOT_FOR_READING = re.compile(r"(^|_)id$|^encrypted|^(type|signature|data|cache_control|caller)$")
_ENCODED = re.compile(r"(data:[^,]{0,100},)?[A-Za-z0-9+/_=-]{100}")


def left_out(what: str, reason: str) -> str:
    return f"[{what} was left out here: {reason}]"


def note_on(part: Mapping[str, object]) -> str:
    """For a part of a kind that we do not know. It has the start of whatever can be read in it."""
    gist = ""
    for field in _fields(part, ""):
        if len(gist := f"{gist}; {field}" if gist else field) > _LONGEST:
            gist = gist[:_LONGEST] + "..."
            break
    kind = f"Content of type {part.get('type')!s:.40}"
    return f"[{kind}, in short: {gist}]" if gist else left_out(kind, "the model cannot take it")


def is_encoded(text: str) -> bool:
    """Whether it is base64 or a cipher's output, which would only fill the context."""
    return bool(_ENCODED.match(text))


def _fields(value: object, key: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if not _NOT_FOR_READING.search(name := f"{name!s:.40}"):
                yield from _fields(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, key)
    elif value not in (None, "") and not is_encoded(text := f"{value!s:.{_LONGEST}}"):
        yield f"{key}: {text}"

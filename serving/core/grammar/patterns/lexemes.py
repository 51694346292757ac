"""A JSON string whose text matches several patterns, as one of Lark's lexemes."""

import json
from collections.abc import Iterable

from serving.core.grammar.patterns import characters
from serving.core.grammar.patterns.rewriting import without_anchors, written
from serving.core.grammar.patterns.syntax import parse

_ESCAPED = '"\\\b\f\n\r\t'
_RAW = characters.ALL & ~(characters.span(0, 0x1F) | characters.QUOTING)


def json_string(patterns: Iterable[str]) -> str:
    """It raises `Unenforceable` unless they are all plain."""
    each = []
    for pattern in patterns:
        begins, inner, ends = without_anchors(parse(pattern))
        anything = f"{_in_json(characters.ALL)}*"
        each.append(f"/{anything * (not begins)}{written(inner, _in_json)}{anything * (not ends)}/")
    return f'"\\"" ({" & ".join(each)}) "\\""'


def _in_json(members: int) -> str:
    escapes = (json.dumps(one)[1:-1] for one in _ESCAPED if members >> ord(one) & 1)
    ways = [characters.written(members & _RAW), *(one.replace("\\", "\\\\") for one in escapes)]
    return f"(?:{'|'.join(ways)})"

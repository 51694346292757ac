"""The fixed text around reasoning and calls, which the reader and the grammar both follow.

A layout is text with slots: `{name}` for a tool's name, `{key}` for an argument's, and `{word}` for
one that means nothing to us. Its whitespace is how the model usually writes it.
"""

import re
from functools import cache

NAME, KEY, WORD = "{name}", "{key}", "{word}"
_MARKER = re.compile(r"<[^<>{}\s]+>|\[[A-Z_/]+\]")
_PIECE = re.compile(rf"({NAME}|{KEY}|{WORD}|\s+|{_MARKER.pattern})")


@cache
def pieces_of(layout: str) -> tuple[str, ...]:
    """Slots, runs of whitespace, markers, and the text between them."""
    return tuple(filter(None, _PIECE.split(layout)))


def markers_in(*layouts: str) -> list[str]:
    """Any of these may be one special token."""
    return list(dict.fromkeys(marker for one in layouts for marker in _MARKER.findall(one)))

"""The fixed text around reasoning and calls, which the reader and the grammar both follow.

A layout is text with slots: `{name}` for a tool's name, `{key}` for an argument's, and `{word}` for
one that means nothing to us. Its whitespace is how the model usually writes it.
"""

import re
from functools import cache

NAME, KEY, WORD = SLOTS = "{name}", "{key}", "{word}"
SLOT = re.compile("|".join(SLOTS))
_LEFT, _RIGHT = "«‹⟦⟨⟪⦃〈《「『【〔〖", "»›⟧⟩⟫⦄〉》」』】〕〗"  # noqa: RUF001
_WORD = r"/?[A-Za-z][\w|:-]*"
_BRACKETED = "|".join([
    "<<[^<>{0}]+>>", "<[^<>{0}]+>", rf"\[\[{_WORD}\]\]", rf"\[{_WORD}\]", rf"\({_WORD}\)",
    f"[{_LEFT}][^{_LEFT}{_RIGHT}{{0}}]+[{_RIGHT}]",
])  # fmt: skip
MARKER = re.compile(_BRACKETED.format(r"{}\s"))
_PIECE = re.compile(rf"({SLOT.pattern}|\s+|{MARKER.pattern})")
_TAG = re.compile(r"({}|\s*\n\s*)".format(_BRACKETED.format(r"\n")))
_PUNCTUATION = "[]{}(),:;\"' \n"


@cache
def pieces_of(layout: str) -> tuple[str, ...]:
    """Slots, runs of whitespace, markers, and the text between them."""
    return tuple(filter(None, _PIECE.split(layout)))


@cache
def tags_of(layout: str) -> tuple[str, ...]:
    """Markers with their attributes, line ends, and the text between them."""
    return tuple(filter(None, _TAG.split(layout)))


def markers_in(*layouts: str) -> list[str]:
    return list(dict.fromkeys(marker for one in layouts for marker in MARKER.findall(one)))


def is_marked(layout: str) -> bool:
    """Whether its fixed text tells it from prose and from plain JSON."""
    fixed = SLOT.sub("", layout).strip(_PUNCTUATION)
    return len(fixed) > 2 or not fixed.isascii() or any(map(str.isalnum, fixed))


def marked_tags(*layouts: str) -> list[str]:
    return [tag.strip() for one in layouts for tag in tags_of(one) if is_marked(tag)]


def fixed_start(layout: str) -> str:
    """What comes before its first slot."""
    return SLOT.split(layout.lstrip(), maxsplit=1)[0]


def lacking_a_tag(layout: str) -> list[str]:
    """Each way to leave out one tag, other than one with a name or a key."""
    tags = tags_of(layout)
    return [
        "".join(tags[:index] + tags[index + 1 :]).lstrip()
        for index, tag in enumerate(tags)
        if tag.strip() and NAME not in tag and KEY not in tag
    ]

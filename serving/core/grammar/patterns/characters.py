"""Sets of characters, as integers with a bit for each code point."""

import re
from functools import lru_cache

import numpy as np
import regex

_COUNT, _LAST_CASED = 0x110000, 0x2D2F


def span(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


ALL = span(0, _COUNT - 1) & ~span(0xD800, 0xDFFF)
NEWLINE = 1 << ord("\n")
QUOTING = 1 << ord('"') | 1 << ord("\\")
_LINE_ENDS = NEWLINE | 1 << ord("\r") | span(0x2028, 0x2029)


def dot(is_wide: bool) -> int:
    return ALL & ~(NEWLINE if is_wide else _LINE_ENDS)


@lru_cache(maxsize=64)
def named(escape: str, is_wide: bool) -> int:
    r"""Such as `\d`, which has other scripts' digits in Python and not in JavaScript."""
    if escape[1].isupper():
        return ALL & ~named(escape[:2].lower() + escape[2:], not is_wide)
    if escape == r"\w" and is_wide:  # Python's own takes kilobytes to write.
        return named(escape, False) | ALL & ~span(0, 0x7F)
    everything = np.arange(_COUNT, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    if escape[1] == "p":
        try:
            runs = [run.span() for run in regex.finditer(f"{escape}+", everything)]
        except regex.error as error:
            raise LookupError(escape) from error
    else:
        flags = re.UNICODE if is_wide else re.ASCII
        runs = [run.span() for run in re.finditer(f"{escape}+", everything, flags)]
    more = 1 << 0xFEFF if is_wide and escape == r"\s" else 0  # As in JavaScript.
    return ALL & sum(span(start, end - 1) for start, end in runs) | more


@lru_cache(maxsize=64)
def in_either_case(characters: int) -> int:
    bits = bin(characters & span(0, _LAST_CASED))[:1:-1]
    others = {chr(found.start()).swapcase() for found in re.finditer("1", bits)}
    return characters | sum(1 << ord(other) for other in others if len(other) == 1)


@lru_cache(maxsize=64)
def written(characters: int) -> str:
    """As one atom of a regex."""
    if not characters or characters == ALL:
        return r"[\s\S]" if characters else r"[^\s\S]"
    is_negated = characters.bit_length() == _COUNT
    listed = ALL & ~characters if is_negated else characters
    edges = [found.start() for found in re.finditer("1", bin(listed ^ listed << 1)[:1:-1])]
    runs = [
        _escaped(start) + f"-{_escaped(end - 1)}" * (end > start + 1)
        for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]
    if listed.bit_count() == 1 and not is_negated:
        return runs[0]
    return f"[{'^' * is_negated}{''.join(runs)}]"


def _escaped(code: int) -> str:
    if code < 0x100:
        return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

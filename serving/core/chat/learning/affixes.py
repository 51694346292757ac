"""What two renderings have in common at either end, with no tag or word cut in two."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from serving.core.chat.layout import MARKER, SLOT

_ATOM = re.compile(rf"{SLOT.pattern}|{MARKER.pattern}|\w+|.", re.DOTALL)


def common_start(one: str, other: str, cut: Callable[[str], Sequence[str]] = _ATOM.findall) -> str:
    return "".join(_shared(cut(one), cut(other)))


def common_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1])))


def _shared(one: Sequence[str], other: Sequence[str]) -> list[str]:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [atom for atom, _ in same]

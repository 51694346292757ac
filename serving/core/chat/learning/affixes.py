"""What two renderings have in common at either end, with no tag or word cut in two."""

import re
from itertools import takewhile

from serving.core.chat.layout import MARKER, SLOT

_ATOM = re.compile(rf"{SLOT.pattern}|{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms_of(text: str) -> list[str]:
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    return "".join(_shared([atoms_of(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(reversed(_shared([atoms_of(text)[::-1] for text in texts])))


def _shared(lists: list[list[str]]) -> list[str]:
    same = takewhile(lambda atoms: len(set(atoms)) == 1, zip(*lists, strict=False))
    return [atoms[0] for atoms in same]

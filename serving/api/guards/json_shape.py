"""Measure JSON without parsing it, in loops that run in C.

Parsers, templates and grammars all recurse, and a parser holds the GIL while it makes an object
for each value. So both depth and count are checked before anything else sees a body.
"""

from array import array
from itertools import accumulate

DEEPEST = 64

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.
_THE_REST = bytes(set(range(256)) - set(b'"[{]},'))


class JsonShape:
    def __init__(self, text: str) -> None:
        plain = text.replace("\\\\", "").replace('\\"', "").encode("ascii", "ignore")
        marks = plain.translate(_STEPS, _THE_REST)
        # Removing adjacent quotes moves no other mark into or out of a string.
        outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        self._steps = outside_strings.replace(b",", b"")
        self.values = outside_strings.count(b",") + 1  # Those that hold no others.
        self.objects = self._steps.count(1) + marks.count(b'"') // 2  # With arrays and strings.

    def nests_deeper(self, levels: int) -> bool:
        return levels + 1 in accumulate(array("b", self._steps))

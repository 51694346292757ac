"""Measure JSON without parsing it, in loops that run in C.

Parsers, templates and grammars all recurse, and a parser holds the GIL while it makes an object
for each value. So both depth and count are checked before anything else sees a body.
"""

from array import array
from functools import cached_property
from itertools import accumulate

DEEPEST, MOST_OBJECTS, MOST_VALUES = 64, 400_000, 2_000_000

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.
_THE_REST = bytes(set(range(256)) - set(b'"[{]},'))


def most_containers(size: int) -> int:
    """In a text of `size` bytes. Each takes over 200 bytes once Transformers has copied it."""
    return 8192 + size // 16


class JsonShape:
    def __init__(self, utf8: bytes | bytearray) -> None:
        plain = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._marks = bytes(plain.translate(_STEPS, _THE_REST))
        self.strings = self._marks.count(b'"') // 2

    @property
    def values(self) -> int:
        """Those that hold no others."""
        return self._outside_strings.count(b",") + 1

    @property
    def containers(self) -> int:
        return max(map(self._outside_strings.count, (1, 255)))

    @property
    def objects(self) -> int:
        """With arrays and strings."""
        return self.containers + self.strings

    def excess(self, objects: int, values: int, containers: int) -> str:
        """Which of these limits it passes, if any. Each check bounds the cost of the next."""
        if self.strings > objects or self.objects > objects:
            return f"has more than {objects} JSON objects, arrays and strings"
        if self.values > values:
            return f"has more than {values} JSON values"
        if self.containers > containers:
            return f"has more than {containers} JSON objects and arrays, the most for its size"
        return f"nests more than {DEEPEST} levels deep" * self.nests_deeper(DEEPEST)

    def nests_deeper(self, levels: int) -> bool:
        return levels + 1 in accumulate(array("b", self._outside_strings.replace(b",", b"")))

    @cached_property
    def _outside_strings(self) -> bytes:
        # Removing adjacent quotes moves no other mark into or out of a string.
        return b"".join(self._marks.replace(b'""', b"").split(b'"')[::2])

"""How deep JSON may nest. Parsers, templates and grammars all recurse."""

from array import array
from itertools import accumulate

DEEPEST = 64

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, 1 and -1.
_THE_REST = bytes(set(range(256)) - set(b'"[{]}'))


def nests_deeper(text: str, levels: int) -> bool:
    """Counts brackets in C without parsing, so a huge body does not stall the event loop."""
    plain = text.replace("\\\\", "").replace('\\"', "").encode("ascii", "ignore")
    outside_strings = plain.translate(_STEPS, _THE_REST).split(b'"')[::2]
    return levels + 1 in accumulate(array("b", b"".join(outside_strings)))

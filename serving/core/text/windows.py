"""Tokenize a long text in windows. A tokenizer takes over 200 bytes for each character."""

from collections.abc import Callable, Iterator

WINDOW = 32_768
_OVERLAP = 2048
_MOST_SHIFTS = 128  # A run of one character must be entered in step with its tokens.


def encode_in_windows(text: str, encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """The parts of `encode(text)`, in order.

    Two windows are joined in the middle of their overlap, and only if each has the tokens there
    that the overlap has by itself. Otherwise the first window grows.
    """
    start, end, skip = 0, WINDOW, 0
    ids = encode(text[:end])
    while end < len(text):
        for shift in range(_MOST_SHIFTS):
            overlap = encode(text[(begin := end - _OVERLAP - shift) : end])
            before, after = overlap[: len(overlap) // 2], overlap[len(overlap) // 2 :]
            if agrees := bool(before) and ids[skip:][-len(after) :] == after:
                break
        if agrees and (following := encode(text[begin : begin + WINDOW]))[: len(before)] == before:
            yield ids[skip : -len(after)]
            start, end, skip, ids = begin, begin + WINDOW, len(before), following
        else:
            end += end - start
            ids = encode(text[start:end])
    yield ids[skip:]

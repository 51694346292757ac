"""Find the closing tag that belongs to the value at hand, past any pairs that it quotes."""

import re
from bisect import bisect_left

from serving.core.chat.reading.scanner import Scanner, Waiting


class Balance:
    """Of one answer. Each pair of tags costs one pass over it, however often it is asked for."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        # Where each tag is, and the answer from there on. Places count back from the text's end.
        self._known: dict[tuple[str, str], tuple[list[int], list[int | None]]] = {}
        self._from: dict[tuple[str, str], int] = {}

    def unmatched_closer(self, opener: str, closer: str) -> Waiting[int | None]:
        """Where the next closer is that no opener from here on accounts for."""
        scanner, start, depth = self._scanner, self._scanner.at, 0
        tags = [closer, opener] if opener else [closer]
        while not scanner.ended and (tag := (yield from scanner.find(tags))):
            if (depth := depth + (1 if tag != closer else -1)) < 0:
                found, scanner.at = scanner.at, start
                return found
            scanner.at += len(tag)
        scanner.at = start
        here = start - len(scanner.text)
        if here < self._from.get((opener, closer), 1):
            self._from[opener, closer] = here
            self._known[opener, closer] = _table(scanner.text[start:], tags)
        places, answers = self._known[opener, closer]
        answer = answers[bisect_left(places, here)]
        return None if answer is None else places[answer] + len(scanner.text)


def _table(text: str, tags: list[str]) -> tuple[list[int], list[int | None]]:
    found = list(re.finditer("|".join(map(re.escape, tags)), text))
    answers: list[int | None] = [None] * (len(found) + 1)
    for index in reversed(range(len(found))):
        own = answers[index + 1]  # An opener's own closer, after which the search goes on.
        is_closer = found[index][0] == tags[0]
        answers[index] = index if is_closer else None if own is None else answers[own + 1]
    return [one.start() - len(text) for one in found], answers

"""Guess that the text goes on as it did the last time that it ended like this."""

from collections.abc import Sequence

from cluster.engine.request import Request
from cluster.engine.speculation.drafter import Guess

_CONFIDENCE = {8: 0.9, 5: 0.7, 3: 0.5, 2: 0.3, 1: 0.1}  # By the tokens that match.
_REACH = 16384  # Tokens to search, so that a long context holds up nobody.


class NgramDrafter:
    guess_s = 0.0

    def __init__(self) -> None:
        # One character for each token: searching a string is fast, and needs no index.
        self._texts: dict[Request, tuple[str, int]] = {}

    def guess(self, request: Request, guesses: Sequence[int]) -> Guess | None:
        text, read = self._texts.get(request, ("", 0))
        text = (text + _as_text(request.tokens[read:][-_REACH:]))[-_REACH:]
        self._texts[request] = text, len(request.tokens)
        text += _as_text(guesses)
        for length, confidence in _CONFIDENCE.items():
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                return Guess(ord(text[at + length]), confidence)
        return None

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))

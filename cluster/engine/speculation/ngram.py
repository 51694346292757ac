"""Propose the token that followed the last time that the text ended with the same n-gram."""

from collections.abc import Sequence

from cluster.engine.request import Request
from cluster.engine.speculation.drafter import Drafter, DraftToken, Run

_CONFIDENCE = {8: 0.9, 5: 0.7, 3: 0.5, 2: 0.3, 1: 0.1}  # By the length of the match.
_SEARCHED_TOKENS = 16384  # Bounded, so that a long context does not stall the event loop.


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        # One character for each token: searching a string is fast, and needs no index.
        self._texts: dict[Request, tuple[str, int]] = {}

    def propose(self, request: Request, draft_tokens: Sequence[int]) -> Run:
        text, read = self._texts.get(request, ("", 0))
        text = (text + _as_text(request.tokens[read:][-_SEARCHED_TOKENS:]))[-_SEARCHED_TOKENS:]
        self._texts[request] = text, len(request.tokens)
        text += _as_text(draft_tokens)
        while draft_token := _after_longest_match(text):
            yield draft_token
            text += chr(draft_token.token_id)

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


def _after_longest_match(text: str) -> DraftToken | None:
    for length, confidence in _CONFIDENCE.items():
        if (at := text.rfind(text[-length:], 0, -1)) >= 0:
            return DraftToken(ord(text[at + length]), confidence)
    return None


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))

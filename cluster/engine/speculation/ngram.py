"""Propose the token that followed the last time that the text ended with the same n-gram."""

from collections.abc import Sequence

from cluster.engine.request import Request
from cluster.engine.speculation.drafter import DraftToken
from cluster.messages import Sample

_CONFIDENCE = {8: 0.9, 5: 0.7, 3: 0.5, 2: 0.3, 1: 0.1}  # By the length of the match.
_SEARCHED_TOKENS = 16384  # Bounded, so that a long context does not stall the event loop.


class NgramDrafter:
    propose_s = 0.0

    def __init__(self) -> None:
        # One character for each token: searching a string is fast, and needs no index.
        self._texts: dict[Request, tuple[str, int]] = {}

    def propose(self, request: Request, draft_tokens: Sequence[int]) -> DraftToken | None:
        text, read = self._texts.get(request, ("", 0))
        text = (text + _as_text(request.tokens[read:][-_SEARCHED_TOKENS:]))[-_SEARCHED_TOKENS:]
        self._texts[request] = text, len(request.tokens)
        text += _as_text(draft_tokens)
        for length, confidence in _CONFIDENCE.items():
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                return DraftToken(ord(text[at + length]), confidence)
        return None

    def observe(self, request: Request, sample: Sample) -> None:
        """It reads the request's tokens when it is asked."""

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))

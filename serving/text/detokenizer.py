"""Turn a growing list of tokens into text that never has to be taken back."""

from collections.abc import Sequence

from serving.text.tokenizer import REPLACEMENT, Tokenizer

_MOST_PENDING = 64  # Tokens that wait for a character to end. Past this, it never will.


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._pending: list[int] = []
        self._passed = 0  # Characters of the pending tokens that were whole, and have moved on.
        self._held = ""

    def add(self, token_id: int) -> str:
        if token_id in self._tokenizer.special_ids:
            return ""
        self._pending.append(token_id)
        return self._release(self._whole_text(len(self._pending) >= _MOST_PENDING))

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        text = self._release(self._whole_text(everything=True))
        return text + self._held

    def _whole_text(self, everything: bool) -> str:
        text = self._tokenizer.decode(self._pending)
        whole = text if everything else text.rstrip(REPLACEMENT)
        new = whole[self._passed :]
        if whole == text:
            self._pending, self._passed = [], 0
        else:
            self._passed += len(new)
        return new

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        for at in range(len(text) if self._stops else 0):
            tail = text[at:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:at]
        self._held = ""
        return text

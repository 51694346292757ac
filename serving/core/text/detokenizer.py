"""Turn a growing list of tokens into text that never has to be taken back."""

from collections.abc import Sequence

from serving.core.text.tokenizer import REPLACEMENT, Tokenizer

_MOST_PENDING = 64  # Tokens buffered for an incomplete character. Past this, they are flushed.


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        keep_stop: bool,
        min_tokens: int,
        hidden_ids: frozenset[int],
    ) -> None:
        """Stops are ignored for the first `min_tokens`."""
        self.stopped: str | None = None  # The stop string that matched.
        self._tokenizer, self._stops, self._keep_stop = tokenizer, stops, keep_stop
        self._hidden_ids = hidden_ids
        self._too_soon = min_tokens + 1  # Counts down to the first token that may stop.
        self._pending: list[int] = []
        self._passed = 0  # Complete characters of the pending tokens that were already emitted.
        self._held = ""  # A possible start of a stop string. With `keep_stop`, already emitted.

    def add(self, token_id: int) -> str:
        self._too_soon -= 1
        if token_id in self._hidden_ids:
            return ""
        self._pending.append(token_id)
        return self._release(self._whole_text(len(self._pending) >= _MOST_PENDING))

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        text = self._release(self._whole_text(everything=True))
        return text if self._keep_stop else text + self._held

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
        if not self._stops:
            return new
        text, old = self._held + new, len(self._held)
        found = [
            (at, len(stop), stop)
            for stop in (self._stops if self._too_soon <= 0 else ())
            if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            at, length, self.stopped = min(found)
            self._held = ""
            return text[old : at + length] if self._keep_stop else text[:at]
        tails = (text[at:] for at in range(len(text) + 1))
        self._held = next(t for t in tails if any(stop.startswith(t) for stop in self._stops))
        return new if self._keep_stop else text[: len(text) - len(self._held)]

"""Work out a request's logits edits from its tokens so far: penalties, bans and a grammar mask."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol

from cluster.engine_client import Steering
from cluster.messages import LogitsEdits


class Constraint(Protocol):
    """A grammar that the answer must match."""

    def advance(self, token_id: int) -> None: ...

    def mask(self, may_end: bool) -> bytes:
        """The tokens that may come next. EOS is allowed if nothing else is, or `may_end`."""

    @property
    def problem(self) -> str | None:
        """Why the mask is empty, if it is."""


@dataclass(eq=False)
class LogitsProcessor:
    """Its state follows the request's tokens, which only grow, so a replay does not affect it."""

    prompt_length: int
    steering: Steering
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        self._read = 0
        self._seen: set[int] = set()
        self._seen_ids = array("i")
        self._counts = Counter[int]()

    def logits_edits(self, tokens: list[int], draft_tokens: Sequence[int] = ()) -> LogitsEdits:
        """`draft_tokens` follow `tokens` and change no state. A grammar allows none."""
        min_p, repetition, frequency, presence, bias, min_tokens = self.steering
        self._catch_up(tokens)
        may_end = len(tokens) + len(draft_tokens) - self.prompt_length >= min_tokens
        counts, seen = self._counts, self._seen_ids.tobytes()
        if draft_tokens and (frequency or presence):
            counts = counts + Counter(draft_tokens)
        if draft_tokens and repetition != 1:
            seen += array("i", set(draft_tokens) - self._seen).tobytes()
        shifts = {token: -presence - frequency * count for token, count in counts.items()}
        if not (may_end or self.constraint):
            shifts |= dict.fromkeys(self.stop_ids, -inf)
        mask = self.constraint.mask(may_end) if self.constraint else None
        if mask and not may_end:
            mask = _without(mask, self.stop_ids)
        return LogitsEdits(bias, seen, repetition, shifts, mask, min_p)

    def _catch_up(self, tokens: list[int]) -> None:
        if self.steering.repetition_penalty != 1:
            new = set(tokens[self._read :]) - self._seen
            self._seen |= new
            self._seen_ids.extend(new)
        for token in tokens[max(self._read, self.prompt_length) :]:
            if self.steering.frequency_penalty or self.steering.presence_penalty:
                self._counts[token] += 1
            if self.constraint:
                self.constraint.advance(token)
        self._read = len(tokens)


def _without(mask: bytes, tokens: frozenset[int]) -> bytes:
    """`mask` with these tokens forbidden, unless it allows no others."""
    bits = bytearray(mask)
    for token in tokens:
        bits[token // 8] &= ~(1 << token % 8)
    return bytes(bits) if bits.count(0) < len(bits) else mask

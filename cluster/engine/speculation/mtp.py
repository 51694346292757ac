"""Propose the token that the model's own MTP layer guessed, which came with the last sample."""

import math
from collections.abc import Sequence

from cluster.engine.request import Request
from cluster.engine.speculation.drafter import DraftToken, Proposal
from cluster.messages import Sample


class MtpDrafter:
    propose_s = 0.0

    def __init__(self) -> None:
        self._guesses: dict[Request, tuple[int, float] | None] = {}

    def propose(self, request: Request, draft_tokens: Sequence[int]) -> Proposal:
        if draft_tokens or not (guess := self._guesses.get(request)):
            return None
        return DraftToken(guess[0], math.exp(guess[1]))

    def observe(self, request: Request, sample: Sample) -> None:
        self._guesses[request] = sample.guess

    def forget(self, request: Request) -> None:
        self._guesses.pop(request, None)

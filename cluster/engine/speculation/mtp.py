"""Propose the token that the model's own MTP layer guessed, which came with the last sample."""

import math
from collections.abc import Sequence

from cluster.engine.request import Request
from cluster.engine.speculation.drafter import Drafter, DraftToken, Run
from cluster.messages import Sample


class MtpDrafter(Drafter):
    def __init__(self) -> None:
        self._guesses: dict[Request, tuple[int, float] | None] = {}

    def propose(self, request: Request, draft_tokens: Sequence[int]) -> Run:
        if not draft_tokens and (guess := self._guesses.get(request)):
            yield DraftToken(guess[0], math.exp(guess[1]))

    def observe(self, request: Request, sample: Sample) -> None:
        self._guesses[request] = sample.guess

    def forget(self, request: Request) -> None:
        self._guesses.pop(request, None)

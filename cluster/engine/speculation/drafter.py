"""What the engine needs of anything that guesses."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from cluster.engine.request import Request


class Guess(NamedTuple):
    token_id: int
    confidence: float  # From 0 to 1, by the drafter's own account.


# "soon" is worth waiting for. None is not, though there may be a guess later.
Answer = Guess | Literal["soon"] | None


class Drafter(Protocol):
    @property
    def guess_s(self) -> float:
        """How long one guess takes."""

    def guess(self, request: Request, guesses: Sequence[int]) -> Answer:
        """The token after the request's tokens and `guesses`. It never blocks: ask again."""

    def forget(self, request: Request) -> None: ...

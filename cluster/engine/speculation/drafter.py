"""The interface of whatever proposes draft tokens."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from cluster.engine.request import Request
from cluster.messages import Sample


class DraftToken(NamedTuple):
    token_id: int
    confidence: float  # From 0 to 1, by the drafter's own account.


# "soon" means that a token is coming and is worth waiting for. None means do not wait.
Proposal = DraftToken | Literal["soon"] | None


class Drafter(Protocol):
    @property
    def propose_s(self) -> float:
        """How long it takes to propose one token."""

    def propose(self, request: Request, draft_tokens: Sequence[int]) -> Proposal:
        """The token after the request's tokens and `draft_tokens`. It never blocks."""

    def observe(self, request: Request, sample: Sample) -> None:
        """`sample` is about to be appended to the request's tokens."""

    def forget(self, request: Request) -> None: ...

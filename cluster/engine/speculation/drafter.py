"""The interface of whatever proposes draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cluster.engine.request import Request
from cluster.messages import Sample


class DraftToken(NamedTuple):
    token_id: int
    confidence: float  # From 0 to 1, by the drafter's own account.


# It is read only as far as is worth it. "soon" ends it: more is coming, and is worth waiting for.
Run = Iterator[DraftToken | Literal["soon"]]


class Drafter(ABC):
    propose_s = 0.0  # How long it takes to propose one token.

    @abstractmethod
    def propose(self, request: Request, draft_tokens: Sequence[int]) -> Run:
        """The tokens after the request's own and `draft_tokens`. It never blocks."""

    def observe(self, request: Request, sample: Sample) -> None:  # noqa: B027
        """`sample` is about to become the request's last token."""

    @abstractmethod
    def forget(self, request: Request) -> None: ...

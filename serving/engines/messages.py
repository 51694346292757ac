"""What passes between a front and an engine's port."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

from msgspec import Struct

from cluster.checkpoint.source import ModelSource
from cluster.engine_client import Steering, Submission, TokenOutput
from cluster.engine_status import BatchTrace, EngineStatus

# The fields that may be large, and that a request's choices mostly share.
_BLANKS: dict[str, Any] = {
    "prompt": [],
    "stop_ids": frozenset(),
    "steering": Steering(),
    "grammar": None,
    "images": (),
}


class _Message(Struct, tag=True, array_like=True):
    pass


class Generate(_Message):
    number: int  # Each stream and each question has its own.
    submissions: list[Submission]
    repeated: list[list[str]]  # For each, the fields that are blank here, and as in the one before.

    @classmethod
    def of(cls, number: int, submissions: Sequence[Submission]) -> Self:
        made, before = cls(number, [], []), None
        for asked in submissions:
            same = [f for f in _BLANKS if before and getattr(asked, f) == getattr(before, f)]
            made.submissions.append(asked._replace(**{field: _BLANKS[field] for field in same}))
            made.repeated.append(same)
            before = asked
        return made

    def whole(self) -> list[Submission]:
        found: list[Submission] = []
        for asked, same in zip(self.submissions, self.repeated, strict=True):
            found.append(asked._replace(**{field: getattr(found[-1], field) for field in same}))
        return found


class Cancel(_Message):
    ids: list[int]


class Abandon(_Message):
    """A stream's reader has gone."""

    number: int


class Finishing(_Message):
    """The front is stopping. An engine that is stopping too stays until it has hung up."""


class Describe(_Message):
    number: int
    with_trace: bool = False


class SendFiles(_Message):
    number: int


class Repartition(_Message):
    number: int
    split: dict[str, Any]


class Drain(_Message):
    number: int
    node: str
    undo: bool


class Hello(_Message):
    """An engine's first message: what a front needs to turn this model's text into tokens."""

    route: str
    source: ModelSource
    chat_template: str | None
    vocab_size: int
    why_no_images: str | None


class Changed(_Message):
    status: EngineStatus
    load: int  # The open submissions of other fronts.


class Tokens(_Message):
    """All of a step's."""

    outputs: list[TokenOutput]


class Answer(_Message):
    number: int
    description: dict[str, Any]
    trace: list[BatchTrace] = []
    files: dict[str, bytes] = {}


class Failure(_Message):
    """It ends a stream or answers a question."""

    number: int
    why: str
    is_refusal: bool  # What was asked is at fault.


Question = Describe | SendFiles | Repartition | Drain
ToEngine = Generate | Cancel | Abandon | Finishing | Question
ToFront = Hello | Changed | Tokens | Answer | Failure

_Sent = TypeVar("_Sent", contravariant=True)
_Received = TypeVar("_Received", covariant=True)


class Connection(Protocol[_Sent, _Received]):
    """It keeps the order of messages, and may fall silent without ever closing."""

    def send(self, message: _Sent) -> None:
        """It never waits. Once the connection has ended, it does nothing."""

    async def receive(self) -> _Received:
        """Raises `PipelineError` once the connection has ended."""

    def close(self) -> None: ...

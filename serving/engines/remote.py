"""One replica's engine as a front sees it, over one connection after another."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import cast

from cluster.engine_client import Submission, TokenOutput
from cluster.engine_status import BatchTrace, Description, EngineStatus
from cluster.errors import ConfigError, PipelineError, RequestError, StagecoachError, one_line
from serving.engines.messages import (
    Abandon,
    Answer,
    Cancel,
    Changed,
    Connection,
    Describe,
    Drain,
    Failure,
    Finishing,
    Generate,
    Hello,
    Question,
    Repartition,
    SendFiles,
    ToEngine,
    ToFront,
    Tokens,
)

Connect = Callable[[str, int], Awaitable[Connection[ToEngine, ToFront]]]
_Arrivals = asyncio.Queue[TokenOutput | StagecoachError]

_RETRY_S = 0.5
_DESCRIBE_S = 3  # A silent head must not hold up the page that would show it.
_ENDED = "failed", "closed"


class EngineLostError(PipelineError):
    """The engine has ended or cannot be reached. Another may go on with its streams."""


class RemoteEngine:
    def __init__(
        self, connect: Connect, check: Callable[[Hello], None], on_change: Callable[[], None]
    ) -> None:
        """`check` raises if what answers is not this model's engine."""
        self._connect, self._check, self._on_change = connect, check, on_change
        self.port = 0
        self.status: EngineStatus | None = None  # While it is connected and has not ended.
        self.has_served = False  # The one that is connected has been seen ready.
        self.why_absent = ""
        self.absent_since = asyncio.get_running_loop().time()
        self.description: Description | None = None  # As of the last answer.
        self.timeline: list[BatchTrace] = []
        self._keeping: asyncio.Task[None] | None = None
        self._connection: Connection[ToEngine, ToFront] | None = None
        self._numbers, self._others_load, self._is_finishing = itertools.count(), 0, False
        self._streams: dict[int, _Arrivals] = {}  # By number.
        self._readers: dict[int, _Arrivals] = {}  # By submission.
        self._questions: dict[int, asyncio.Future[Answer]] = {}

    @property
    def load(self) -> int:
        return self._others_load + len(self._readers)

    def move_to(self, host: str, port: int) -> None:
        self.let_go("its engine has been replaced")
        self.port, self._keeping = port, asyncio.create_task(self._keep_connected(host, port))

    def let_go(self, why: str) -> None:
        if self._keeping:
            self._keeping.cancel()
        self.port, self._keeping = 0, None
        self._lose(why)

    def finish(self) -> None:
        self._is_finishing = True
        self._send(Finishing())

    async def generate(
        self, submissions: Sequence[Submission]
    ) -> AsyncGenerator[list[TokenOutput], None]:
        """As `EngineClient`'s, while it has a `status`. It may raise `EngineLostError`."""
        number, arrivals = next(self._numbers), _Arrivals()
        self._send(Generate.of(number, submissions))
        self._streams[number] = arrivals
        self._readers |= {asked.id: arrivals for asked in submissions}
        try:
            while True:
                arrived = [await arrivals.get()]
                arrived += (arrivals.get_nowait() for _ in range(arrivals.qsize()))
                if outputs := [one for one in arrived if isinstance(one, TokenOutput)]:
                    yield outputs
                for one in arrived[len(outputs) :]:
                    if isinstance(one, StagecoachError):
                        raise one
        finally:
            for asked in submissions:
                self._readers.pop(asked.id, None)
            if self._streams.pop(number, None):
                self._send(Abandon(number))

    def cancel(self, *ids: int) -> None:
        if open_ids := [id_ for id_ in ids if self._readers.pop(id_, None)]:
            self._send(Cancel(open_ids))

    async def refresh(self, with_trace: bool) -> None:
        with contextlib.suppress(PipelineError, TimeoutError):
            async with asyncio.timeout(_DESCRIBE_S):
                answer = await self._ask(partial(Describe, with_trace=with_trace))
                self.timeline = answer.trace if with_trace else self.timeline

    async def small_files(self) -> dict[str, bytes]:
        return (await self._ask(SendFiles)).files

    async def repartition(self, split: Mapping[str, object]) -> None:
        await self._ask(partial(Repartition, split=dict(split)))

    async def drain(self, node: str, undo: bool = False) -> None:
        await self._ask(partial(Drain, node=node, undo=undo))

    async def _ask(self, question: Callable[[int], Question]) -> Answer:
        if not self.status:
            raise EngineLostError(f"there is no engine: {self.why_absent or 'it is starting'}")
        self._send(question(number := next(self._numbers)))
        self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._questions[number]
        finally:
            del self._questions[number]

    def _send(self, message: ToEngine) -> None:
        if self._connection:
            self._connection.send(message)

    async def _keep_connected(self, host: str, port: int) -> None:
        while True:
            try:
                self._connection = connection = await self._connect(host, port)
                if self._is_finishing:
                    self.finish()
                while True:
                    self._take(await connection.receive())
            except PipelineError as error:
                self._lose(one_line(error))
            await asyncio.sleep(_RETRY_S)

    def _take(self, message: ToFront) -> None:
        match message:
            case Tokens(outputs):
                for output in outputs:
                    if reader := self._readers.get(output.id):
                        reader.put_nowait(output)
            case Hello():
                self._check(message)
            case Changed(status, load):
                if status.state in _ENDED:
                    raise EngineLostError(f"its engine has ended: {status.detail}")
                self.status, self._others_load, self.why_absent = status, load, ""
                self.has_served |= status.state == "ready"
                self._on_change()
            case Answer(number):
                self.description = cast(Description, message.description)
                if (asked := self._questions.get(number)) and not asked.done():
                    asked.set_result(message)
            case Failure(number, why, is_refusal):
                refusal = RequestError if number in self._streams else ConfigError
                self._fail(number, refusal(why) if is_refusal else PipelineError(why))

    def _fail(self, number: int, error: StagecoachError) -> None:
        if arrivals := self._streams.pop(number, None):
            arrivals.put_nowait(error)
        elif (asked := self._questions.get(number)) and not asked.done():
            asked.set_exception(error)

    def _lose(self, why: str) -> None:
        if self._connection:
            self._connection.close()
        if self.status:
            self.absent_since = asyncio.get_running_loop().time()
        if self.status or (self.port and not self.why_absent):  # The first reason is the cause.
            self.why_absent = why
        self._connection, self.status, self.has_served = None, None, False
        self._readers.clear()
        for number in [*self._streams, *self._questions]:
            self._fail(number, EngineLostError(why))
        self._on_change()

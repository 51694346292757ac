"""The engine's side of its fronts' connections. It does no I/O of its own."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from cluster.checkpoint import small_files
from cluster.engine_client import EngineClient, Submission, TokenOutput
from cluster.errors import ConfigError, PipelineError, RequestError, one_line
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

_LOOK_S = 0.2  # Between looks at the engine's status, which is sent only when it has changed.
_NEWS_S = 1  # A front may hear of a stop this much later than its engine.


class EnginePort:
    def __init__(self, engine: EngineClient, hello: Hello) -> None:
        self._engine, self._hello = engine, hello
        self._fronts: set[_Front] = set()
        # A front that connects again sends the same ids, perhaps before its old connection ends.
        self._ids = itertools.count()
        self._stopping_since: float | None = None

    async def serve(self, connection: Connection[ToFront, ToEngine]) -> None:
        """Until the connection ends, which cancels its streams."""
        connection.send(self._hello)
        front = _Front(self._engine, self._hello, connection, self._ids, self._load)
        self._fronts.add(front)
        try:
            with contextlib.closing(connection), contextlib.suppress(PipelineError):
                await front.serve()
        finally:
            self._fronts.remove(front)

    def is_in_use(self) -> bool:
        """Ask once the engine is stopping. A front may have requests that it has yet to submit."""
        now = asyncio.get_running_loop().time()
        self._stopping_since = self._stopping_since or now
        is_news = now - self._stopping_since < _NEWS_S
        return any(is_news or front.is_finishing or front.own_ids for front in self._fronts)

    def _load(self) -> int:
        return sum(len(front.own_ids) for front in self._fronts)


class _Front:
    def __init__(
        self,
        engine: EngineClient,
        hello: Hello,
        connection: Connection[ToFront, ToEngine],
        ids: Iterator[int],
        load: Callable[[], int],
    ) -> None:
        self._engine, self._hello, self._connection = engine, hello, connection
        self._ids, self._load = ids, load
        self.own_ids: dict[int, int] = {}  # The engine's id of each open submission.
        self.is_finishing = False
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._outputs: list[TokenOutput] = []
        self._told: Changed | None = None

    async def serve(self) -> None:
        telling = asyncio.create_task(self._keep_telling())
        try:
            while True:
                self._take(await self._connection.receive())
        finally:
            for task in telling, *self._tasks.values():
                task.cancel()

    def _take(self, message: ToEngine) -> None:
        match message:
            case Generate():
                self._start(message.number, self._stream(message.whole()))
            case Cancel(ids):
                self._engine.cancel(*(self.own_ids.pop(id_) for id_ in ids if id_ in self.own_ids))
            case Abandon(number):
                if task := self._tasks.get(number):
                    task.cancel()
            case Finishing():
                self.is_finishing = True
            case _:
                self._start(message.number, self._answer(message))

    def _start(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            del self._tasks[number]
            if not task.cancelled() and (error := task.exception()):
                is_refusal = isinstance(error, ConfigError | RequestError)
                self._send(Failure(number, one_line(error), is_refusal))

        self._tasks[number] = asyncio.create_task(work)
        self._tasks[number].add_done_callback(end)

    async def _stream(self, submissions: list[Submission]) -> None:
        own = [asked._replace(id=next(self._ids)) for asked in submissions]
        given = {mine.id: asked.id for mine, asked in zip(own, submissions, strict=True)}
        self.own_ids |= {theirs: mine for mine, theirs in given.items()}
        try:
            async with contextlib.aclosing(self._engine.generate(own)) as stream:
                async for outputs in stream:
                    if not self._outputs:  # The step's other streams have their turns first.
                        asyncio.get_running_loop().call_soon(self._flush)
                    self._outputs += (one._replace(id=given[one.id]) for one in outputs)
        finally:
            for mine, theirs in given.items():
                if self.own_ids.get(theirs) == mine:
                    del self.own_ids[theirs]

    async def _answer(self, question: Question) -> None:
        engine, answer = self._engine, Answer(question.number, {})
        match question:
            case Describe(with_trace=True):
                answer.trace = engine.trace()
            case SendFiles():
                answer.files = await asyncio.to_thread(small_files.read, self._hello.source)
            case Repartition(split=split):
                await engine.repartition(split)
            case Drain(node=node, undo=undo):
                await engine.drain(node, undo)
        answer.description = dict(engine.describe())
        self._send(answer)

    def _send(self, message: Answer | Failure) -> None:
        """After the tokens that came before it, and the status that explains it."""
        self._flush()
        self._tell()
        self._connection.send(message)

    def _flush(self) -> None:
        if outputs := self._outputs:
            self._outputs = []
            self._connection.send(Tokens(outputs))

    def _tell(self) -> None:
        if (now := Changed(self._engine.status(), self._load() - len(self.own_ids))) != self._told:
            self._told = now
            self._connection.send(now)

    async def _keep_telling(self) -> None:
        while True:
            self._tell()
            await asyncio.sleep(_LOOK_S)

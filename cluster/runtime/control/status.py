"""What a pipeline is doing and why, what has befallen it, and its work in the background."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from typing import Any, Literal

from cluster.errors import PipelineError, StagecoachError, one_line

logger = logging.getLogger("stagecoach")

State = Literal["starting", "ready", "recovering", "moving", "failed", "closed"]
Kind = Literal[
    "lost", "waiting", "recovered", "moving", "moved", "move_failed", "stopping",
    "draft_lost", "draft_replaced",
]  # fmt: skip

_BAD_NEWS = "lost", "waiting", "move_failed", "draft_lost"
_EVENTS = 100


class Status:
    def __init__(self) -> None:
        self.state: State = "starting"
        self.detail = "planning"
        self.is_stuck = False  # The latest try at recovery failed, and no other has begun.
        self.events: deque[dict[str, Any]] = deque(maxlen=_EVENTS)
        self.counts = Counter[Kind]()
        self._changed = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return self.state in ("failed", "closed")

    def set(self, state: State, detail: str = "", is_stuck: bool = False) -> None:
        if not self.has_ended:
            self.state, self.detail, self.is_stuck = state, detail, is_stuck
            self._changed.set()
            self._changed.clear()

    def record(self, kind: Kind, detail: str) -> None:
        last = self.events[-1] if self.events else {}
        if (last.get("kind"), last.get("detail")) == (kind, detail):
            return  # A try that fails every second is news only once.
        self.events.append({"time": time.time(), "kind": kind, "detail": detail})
        self.counts[kind] += 1
        level = logging.WARNING if kind in _BAD_NEWS else logging.INFO
        logger.log(level, "%s: %s", kind.replace("_", " "), detail)

    async def changed(self) -> None:
        await self._changed.wait()


class Tasks:
    """A task that raises has met a bug, and ends the pipeline rather than leave it hanging."""

    def __init__(self, on_bug: Callable[[str], None]) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_bug = on_bug

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    async def see_through(self, work: Coroutine[Any, Any, None]) -> None:
        """The work goes on if the caller leaves. Its errors are the caller's, if they are ours."""

        async def outcome() -> StagecoachError | None:
            try:
                await work
            except StagecoachError as error:
                return error
            return None

        await asyncio.wait([task := self.spawn(outcome())])
        if task.cancelled() or task.exception():
            raise PipelineError("the pipeline has ended")
        if error := task.result():
            raise error

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("The engine failed.", exc_info=error)
            self._on_bug(f"the engine failed: {one_line(error)}")

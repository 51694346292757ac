"""A pipeline's background tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

from cluster.errors import PipelineError, StagecoachError, one_line

logger = logging.getLogger("stagecoach")
_T = TypeVar("_T")


class Tasks:
    """An exception in a task is a bug. It ends the pipeline, which would otherwise hang."""

    def __init__(self, on_bug: Callable[[str], None]) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._on_bug = on_bug

    def spawn(self, work: Coroutine[None, None, _T]) -> asyncio.Task[_T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    async def run_shielded(self, work: Awaitable[None]) -> None:
        """Await `work`, which goes on if the caller is cancelled. It may raise our own errors."""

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

    def _on_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("The engine failed.", exc_info=error)
            self._on_bug(f"the engine failed: {one_line(error)}")

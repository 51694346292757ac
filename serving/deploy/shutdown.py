"""Stop without cutting a stream short."""

import asyncio
import math
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.engine_client import EngineClient

_POLL_S = 0.1
_FLUSH_S = 2  # For the error that ends a stream to reach its client.


class Shutdown:
    """Counts open responses, not the scheduler's requests, since a client may be slow to read."""

    def __init__(self, pipeline: EngineClient) -> None:
        self._pipeline, self._open = pipeline, 0
        self.is_in_use: Callable[[], bool] = lambda: False  # By fronts in other processes.
        self._wait_s = math.inf
        self._task: asyncio.Task[None] | None = None

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            counts = scope.get("method") == "POST"
            self._open += counts
            try:
                await app(scope, receive, send)
            finally:
                self._open -= counts

        return counted

    @property
    def is_done(self) -> bool:
        return bool(self._task and self._task.done())

    def begin(self, wait_s: float) -> asyncio.Task[None]:
        """Calling it again changes nothing, unless `wait_s` is shorter."""
        if not self._task or wait_s < self._wait_s:
            if self._task:
                self._task.cancel()
            self._task, self._wait_s = asyncio.create_task(self._run(wait_s)), wait_s
        return self._task

    async def _run(self, wait_s: float) -> None:
        grace = f"have {wait_s:g} s to finish" if wait_s else "are ended now"
        self._pipeline.stop_admitting(f"open requests {grace}")
        await self._until_idle(wait_s)
        after = f", after giving requests {wait_s:g} s to finish" if wait_s else ""
        self._pipeline.close(f"the server stopped{after}")
        await self._until_idle(_FLUSH_S)

    async def _until_idle(self, most_s: float) -> None:
        deadline = time.monotonic() + most_s
        while (self._open or self.is_in_use()) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)

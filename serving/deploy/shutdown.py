"""Stop without cutting a stream short."""

import asyncio
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.runtime.pipeline import Pipeline

_POLL_S = 0.1
_FLUSH_S = 2  # For the error that ends a stream to reach its client.


class Shutdown:
    """Counts open responses, not the scheduler's requests, since a client may be slow to read."""

    def __init__(self, pipeline: Pipeline, wait_s: float) -> None:
        self._pipeline, self._wait_s, self._open = pipeline, wait_s, 0

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            counts = scope.get("method") == "POST"
            self._open += counts
            try:
                await app(scope, receive, send)
            finally:
                self._open -= counts

        return counted

    async def run(self) -> None:
        wait_s = self._wait_s
        self._pipeline.stop_admitting(f"open requests have {wait_s:g} s to finish")
        await self._until_idle(wait_s)
        self._pipeline.close(f"the server stopped, after giving requests {wait_s:g} s to finish")
        await self._until_idle(_FLUSH_S)

    async def _until_idle(self, most_s: float) -> None:
        deadline = time.monotonic() + most_s
        while self._open and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)

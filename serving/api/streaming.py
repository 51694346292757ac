"""A stream of server-sent events that is never silent for long, as proxies would close it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, Protocol

from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from serving.core.generation import Generator

KEEP_ALIVE_S = 5.0

Events = AsyncGenerator[bytes, None]


class Streamed(Protocol):
    def events(self) -> Events: ...


def _comment() -> bytes:
    return b": keep-alive\n\n"


async def event_stream(
    generator: Generator,
    prepare: Coroutine[Any, Any, Streamed],
    on_error: Callable[[Exception], bytes],
    keep_alive: Callable[[], bytes] = _comment,
    end: bytes = b"",
) -> StreamingResponse:
    """A refusal by `prepare` is raised, unless it has first had to wait long for the pipeline."""
    preparing = asyncio.ensure_future(prepare)
    try:
        while not preparing.done():
            await asyncio.wait([preparing], timeout=KEEP_ALIVE_S)
            if generator.engine.status().state != "ready":
                break
    except asyncio.CancelledError:
        preparing.cancel()
        raise
    if preparing.done():
        preparing.result()

    async def events() -> Events:
        try:
            async with contextlib.aclosing((await preparing).events()) as stream:
                async for chunk in stream:
                    yield chunk
        except Exception as error:  # The status has been sent, so the error goes in the stream.
            yield on_error(error)
        if end:
            yield end

    return EventStream(events(), keep_alive, preparing.cancel)


class EventStream(StreamingResponse):
    """Closes its source however it ends, which is what frees a request whose client left."""

    def __init__(
        self, events: Events, keep_alive: Callable[[], bytes], on_close: Callable[[], object]
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._events, self._keep_alive, self._on_close = events, keep_alive, on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock, turn = asyncio.get_running_loop().time, asyncio.Lock()
        due_s, has_ended = clock() + KEEP_ALIVE_S, False

        async def send_in_turn(message: Message) -> None:
            nonlocal due_s, has_ended
            async with turn:
                await send(message)
                due_s, has_ended = clock() + KEEP_ALIVE_S, message.get("more_body") is False

        async def fill_silences() -> None:
            with contextlib.suppress(OSError):  # The client has left, as the stream will find.
                while not has_ended:
                    if clock() >= due_s and not turn.locked():
                        body = {"body": self._keep_alive(), "more_body": True}
                        await send_in_turn({"type": "http.response.body", **body})
                    await asyncio.sleep(max(due_s - clock(), KEEP_ALIVE_S / 10))

        filling = asyncio.create_task(fill_silences())
        try:
            async with contextlib.aclosing(self._events):
                await super().__call__(scope, receive, send_in_turn)
        finally:
            filling.cancel()
            self._on_close()

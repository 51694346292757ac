"""Bound what clients can make the server hold: requests, their bodies and unread answers."""

import asyncio
import json
import logging

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.api.guards.refusal import Guard, Refusal, changes_pipeline, only_reads
from serving.core.generation import Generator
from serving.core.text.json_shape import MOST_OBJECTS, MOST_VALUES, JsonShape, most_containers
from serving.core.threads import in_thread_if_large

logger = logging.getLogger("stagecoach")

_SLICE_BYTES = 1 << 16
_ADMIN_BODY_BYTES = 1 << 16
_BASE_BYTES = 8 << 20  # A higher limit on a body's size raises those on its counts in proportion.


class QueueLimit(Guard):
    def __init__(self, app: ASGIApp, generator: Generator, max_queued: int) -> None:
        super().__init__(app)
        self._generator, self._max_queued, self._open = generator, max_queued, 0

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if only_reads(scope) or changes_pipeline(scope):  # These matter most under overload.
            return await self.app(scope, receive, send)
        status = self._generator.engine.status()
        # The scheduler counts each of `n` choices, but no request that waits for a recovery.
        queued = max(self._open - status.max_running, status.waiting)
        if queued >= self._max_queued:
            problem = f"the queue is full, with {queued} waiting: try again shortly"
            raise Refusal(429, problem, {"Retry-After": "1"})
        self._open += 1
        try:
            return await self.app(scope, receive, send)
        finally:
            self._open -= 1


class BodyLimit(Guard):
    def __init__(self, app: ASGIApp, most_bytes: int, timeout_s: float) -> None:
        super().__init__(app)
        self._most_bytes, self._timeout_s = most_bytes, timeout_s

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if only_reads(scope):
            return await self.app(scope, receive, send)
        headers, most_bytes = Headers(scope=scope), self._most_bytes
        if (encoding := headers.get("content-encoding", "").lower()) not in ("", "identity"):
            problem = f"the body has the Content-Encoding {encoding!r:.40}: send it uncompressed"
            raise Refusal(415, problem, {"Accept-Encoding": "identity"})
        if changes_pipeline(scope):
            most_bytes = min(most_bytes, _ADMIN_BODY_BYTES)
        if (declared := headers.get("content-length", "")).isdecimal():
            _check_size(int(declared), most_bytes)
        unread = [await self._read(receive, most_bytes)]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)

    async def _read(self, receive: Receive, most_bytes: int) -> Message:
        """The whole body as one message, or the message that the client left."""
        body, more = bytearray(), True
        while more:
            try:
                async with asyncio.timeout(self._timeout_s):
                    message = await receive()
            except TimeoutError:
                problem = f"no more of the body came for {self._timeout_s:g} s"
                raise Refusal(408, problem, {"Connection": "close"}) from None
            if message["type"] != "http.request":
                return message
            body += message.get("body", b"")
            _check_size(len(body), most_bytes)
            more = message.get("more_body", False)
        await in_thread_if_large(len(body), self._check_shape, body)
        return {"type": "http.request", "body": bytes(body)}

    def _check_shape(self, body: bytearray) -> None:
        shape = JsonShape(body.decode(json.detect_encoding(body), "replace").encode())
        scale = max(1.0, self._most_bytes / _BASE_BYTES)
        limits = int(scale * MOST_OBJECTS), int(scale * MOST_VALUES), most_containers(len(body))
        if excess := shape.excess(*limits):
            raise Refusal(400, f"the body {excess}")


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise Refusal(413, f"the body is larger than {most_bytes} bytes")


class StallLimit(Guard):
    """Cancels a request whose client has stopped reading, as if it had left."""

    def __init__(self, app: ASGIApp, timeout_s: float) -> None:
        super().__init__(app)
        self._timeout_s = timeout_s

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline, clock = asyncio.timeout(None), asyncio.get_running_loop().time

        def reschedule(when: float | None) -> None:
            if not deadline.expired():
                deadline.reschedule(when)

        async def send_in_time(message: Message) -> None:
            for part in _slices(message):
                reschedule(clock() + self._timeout_s)
                await send(part)
            reschedule(None)

        try:
            async with deadline:
                await self.app(scope, receive, send_in_time)
        except TimeoutError:
            if not deadline.expired():
                raise
            logger.warning("A client read nothing for %g s, and was dropped.", self._timeout_s)


def _slices(message: Message) -> list[Message]:
    """uvicorn takes any one message without waiting, and would hold it after the request ended."""
    body = message.get("body", b"")
    if len(body) <= _SLICE_BYTES:
        return [message]
    parts: list[Message] = [
        {**message, "body": body[start : start + _SLICE_BYTES], "more_body": True}
        for start in range(0, len(body), _SLICE_BYTES)
    ]
    parts[-1]["more_body"] = message.get("more_body", False)
    return parts

"""JSON and server-sent events. Both are ASCII, since some clients split lines at U+2028."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def event(content: Any) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content).encode()


class EventStream(StreamingResponse):
    """Closes its source however it ends, which is what frees a request whose client left."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super().__call__(scope, receive, send)

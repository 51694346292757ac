"""Give each request an id, and log one line when it ends. No body or query is ever logged."""

import asyncio
import logging
import re
import uuid
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.api.guards.refusal import path_of

logger = logging.getLogger("stagecoach")

_HEADER = b"x-request-id"
_SANE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_POLLED = {"/health", "/metrics", "/v1/pipeline"}
_CLIENT_LEFT = 499  # The status that nginx and Serve use for a disconnect.


@dataclass(slots=True)
class Exchange:
    """What one HTTP request generated. Times are by the monotonic clock."""

    start_s: float = field(default_factory=monotonic)
    first_token_s: float | None = None
    prompt_tokens: int = 0
    generated_tokens: int = 0
    endings: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        text = f"time_s={monotonic() - self.start_s:.3f}"
        if self.first_token_s:
            text += f" first_token_s={self.first_token_s - self.start_s:.3f}"
        if self.endings:
            text += f" prompt_tokens={self.prompt_tokens} generated_tokens={self.generated_tokens}"
            text += f" finish={','.join(sorted(self.endings))}"
        return text


current_exchange = ContextVar[Exchange | None]("exchange", default=None)


class RequestLog:
    """Plain ASGI, since Starlette's `BaseHTTPMiddleware` would hide client disconnects."""

    def __init__(self, app: ASGIApp, statuses: Counter[str], in_serve: bool) -> None:
        self._app, self._statuses, self._in_serve = app, statuses, in_serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        request_id = given if _SANE_ID.fullmatch(given) else str(uuid.uuid4()).encode()
        echoed = self._in_serve and request_id == given  # Serve echoes the client's id itself.
        status, exchange = 0, Exchange()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if not echoed:
                    message["headers"] = [*message.get("headers", ()), (_HEADER, request_id)]
            await send(message)

        token = current_exchange.set(exchange)
        try:
            return await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:
            status = status or _CLIENT_LEFT
            raise
        finally:
            current_exchange.reset(token)
            self._log(scope, request_id.decode(), status or 500, exchange)

    def _log(self, scope: Scope, request_id: str, status: int, exchange: Exchange) -> None:
        method, path = scope["method"], scope["path"]
        is_page_file = status == 200 and path_of(scope).startswith("/dashboard/")
        if method == "GET" and (is_page_file or path_of(scope) in _POLLED):
            return
        self._statuses[str(status)] += 1
        path = quote(path[:200], errors="replace")  # So that a path cannot forge a log line.
        logger.info("%s %s %d id=%s %s", method, path, status, request_id, str(exchange))

"""Parse a large body on a thread, since FastAPI would hold up every stream meanwhile."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from serving.core.threads import LARGE, in_thread


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            return await handle(_Request(request.scope, request.receive))

        return answer


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        return json.loads(body) if len(body) < LARGE else await in_thread(len(body), _parse, body)


def _parse(body: bytes) -> Any:
    # The parser gives up the GIL only while it calls Python code.
    return json.loads(body, parse_float=lambda text: float(text), parse_int=lambda text: int(text))

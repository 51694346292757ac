"""Errors in the shape that TGI's clients read."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response

from serving.api.encoding import JsonResponse
from serving.api.openai import errors
from serving.api.parsing import JsonRoute

_TYPES = {
    401: "unauthorized", 404: "not_found", 424: "generation", 429: "overloaded", 503: "overloaded"
}  # fmt: skip


def status_and_body(error: Exception) -> tuple[int, dict[str, str]]:
    status, body = errors.status_and_body(error)
    status = {400: 422, 500: 424}.get(status, status)
    return status, {
        "error": body["error"]["message"],
        "error_type": _TYPES.get(status, "validation"),
    }


class Route(JsonRoute):
    """Returns errors in TGI's format, even for a bad body, before the app's handlers see them."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handle(request)
            except Exception as error:
                status, body = status_and_body(error)
                return JsonResponse(body, status, getattr(error, "headers", None))

        return answer

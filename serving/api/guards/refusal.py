"""Reject a request in the error format of the API that it called."""

from abc import ABC, abstractmethod

from starlette._utils import get_route_path
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.api.anthropic import errors as anthropic_errors
from serving.api.encoding import JsonResponse
from serving.api.openai import errors as openai_errors
from serving.api.tgi import errors as tgi_errors

_TGI_PATHS = {"", "/generate", "/generate_stream", "/info"}


def path_of(scope: Scope) -> str:
    """The path without the route prefix, from the router's own function so that both agree."""
    return get_route_path(scope)


def only_reads(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD")


def changes_pipeline(scope: Scope) -> bool:
    return not only_reads(scope) and path_of(scope).startswith("/v1/pipeline/")


def error_response(scope: Scope, error: Exception) -> JsonResponse:
    path = path_of(scope).rstrip("/")
    dialect = tgi_errors if path in _TGI_PATHS else openai_errors
    if f"{path}/".startswith("/v1/messages/"):
        dialect = anthropic_errors
    status, body = dialect.status_and_body(error)
    return JsonResponse(body, status, getattr(error, "headers", None))


class Refusal(HTTPException):
    """A guard's rejection, sent before the application has seen the request."""


class Guard(ABC):
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (self.handle if scope["type"] == "http" else self.app)(scope, receive, send)
        except Refusal as refusal:
            await error_response(scope, refusal)(scope, receive, send)

    @abstractmethod
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Call `self.app`, or raise `Refusal`."""

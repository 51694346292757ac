"""Errors in the shape that Anthropic's clients read."""

from typing import Any

from cluster.errors import ContextLengthError
from serving.api.openai import errors

_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error",
    413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error",
}  # fmt: skip


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = errors.status_and_body(error)
    message = body["error"]["message"]
    if isinstance(error, ContextLengthError):  # At these words, Claude Code shortens its history.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}

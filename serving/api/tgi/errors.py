"""Errors in the shape that TGI's clients read."""

from serving.api.openai import errors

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

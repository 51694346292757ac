"""Errors in the shape that OpenAI's clients read."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from cluster.errors import (
    ContextLengthError,
    PipelineError,
    RequestError,
    StagecoachError,
    one_line,
)
from serving.core.options import explain

logger = logging.getLogger("stagecoach")

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class UnknownModelError(RequestError):
    """The request names a model other than the one served."""


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, RequestValidationError):
        error = explain(error.errors())
    status, message, code = 500, one_line(error), None
    if isinstance(error, UnknownModelError):
        status, code = 404, "model_not_found"
    elif isinstance(error, ContextLengthError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, RequestError):
        status = 400
    elif isinstance(error, PipelineError):
        status, code = 503, "pipeline_unavailable"
    elif isinstance(error, HTTPException):
        status, message, code = error.status_code, error.detail, _CODES.get(error.status_code)
    elif not isinstance(error, StagecoachError):
        logger.error("A request failed.", exc_info=error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    param = getattr(error, "param", None)
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

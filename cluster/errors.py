"""Errors whose message alone tells a user what is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager


class StagecoachError(Exception):
    """The base of every error that Stagecoach raises on purpose."""


class ConfigError(StagecoachError, ValueError):
    """A setting that is misspelt, malformed or impossible."""


class ModelError(StagecoachError):
    """A model that cannot be found, read or served correctly."""


class CapacityError(StagecoachError):
    """The cluster has too few free devices, or too little memory. More nodes may cure it."""


class RequestError(StagecoachError, ValueError):
    """A request that was refused before it was scheduled."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """Agents shorten their history when they recognise this, so it has OpenAI's wording."""

    limit = tokens = 0

    @classmethod
    def of(cls, limit: int, tokens: int, requested: str, param: str) -> "ContextLengthError":
        """`requested` describes the `tokens`, with `{}` for their number."""
        error = cls(
            f"This model's maximum context length is {limit} tokens. However, you requested "
            f"{requested.format(tokens)}. Please reduce the length of the messages or completion.",
            param,
        )
        error.limit, error.tokens = limit, tokens
        return error


class GenerationError(StagecoachError):
    """One request failed while it ran. Others are unharmed."""


class PipelineError(StagecoachError):
    """The pipeline cannot serve: it did not start, it cannot recover, or it was closed."""


class BatchError(StagecoachError):
    """A batch file that cannot be read or written, or an output that belongs to another run."""


@contextmanager
def os_errors_as(kind: type[StagecoachError], what: str, advice: str = "") -> Iterator[None]:
    """`what` says what failed, such as "cannot read X". The system's reason follows it."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error.strerror or error}{advice and '. '}{advice}") from error


def one_line(error: BaseException) -> str:
    """Any error as a single line. Another library's gets its type in front."""
    text = " ".join(str(error).split())
    if isinstance(error, StagecoachError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

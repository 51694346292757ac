"""Ask the Hub again after an error that passes, and wait as long as its rate limit says."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Protocol, TypeVar

from huggingface_hub.errors import HfHubHTTPError

from cluster.errors import ModelError

_T = TypeVar("_T")
Say = Callable[[str], None]

log_wait: Say = logging.getLogger("stagecoach").warning

_PASSING = 408, 429, 500, 502, 503, 504
_TRIES, _LONGEST_BACKOFF_S = 7, 30
_LONGEST_WAIT_S = 3600


class _Response(Protocol):
    @property
    def status_code(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]: ...


def retried(call: Callable[[], _T], say: Say = log_wait) -> _T:
    """The Hub's client retries a broken connection, but not every server error."""
    import tenacity  # A folder needs neither of these.
    from huggingface_hub.utils import get_session

    def wait_s(state: tenacity.RetryCallState) -> float:
        assert state.outcome
        told_s = _told_s(_passing(state.outcome.exception()))
        return told_s or tenacity.wait_exponential(max=_LONGEST_BACKOFF_S)(state)

    # The client waits by itself in some calls, and in silence. This sees those answers too.
    def on_response(response: _Response) -> None:
        if (told_s := _told_s(response)) is None:
            return
        if told_s > _LONGEST_WAIT_S:
            raise ModelError(f"it limits requests for another {told_s:,} s: set HF_TOKEN, or wait")
        say(f"the Hub limits requests: waiting {told_s} s, as it asks")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _passing(error) is not None),
        wait=wait_s,
        stop=tenacity.stop_after_attempt(_TRIES),
        reraise=True,
    )
    (hooks := get_session().event_hooks["response"]).append(on_response)
    try:
        return retrying(call)
    finally:
        hooks.remove(on_response)


def _passing(error: BaseException | None) -> _Response | None:
    if isinstance(error, HfHubHTTPError):
        return error.response if error.response.status_code in _PASSING else None
    return _passing(error.__cause__) if error else None


def _told_s(response: _Response | None) -> int | None:
    """A second more than it says, since it rounds down."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if response is None or response.status_code != 429:
        return None
    told = [limit.reset_in_seconds] if (limit := parse_ratelimit_headers(response.headers)) else []
    with contextlib.suppress(ValueError, OverflowError):
        if (after := response.headers.get("Retry-After", "")).isdecimal():
            told.append(int(after))
        else:
            told.append(math.ceil(parsedate_to_datetime(after).timestamp() - time.time()))
    return max(0, *told) + 1 if told else None

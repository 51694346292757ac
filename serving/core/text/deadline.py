"""Limit the CPU time of a chat template. Some take time in the square of their messages."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from serving.core.threads import checkpoint

_LOOK_UPS_PER_CHECK = 64  # Reading the clock is a system call.
_deadline = ContextVar("deadline", default=math.inf)


class TemplateTimeout(BaseException):
    """Not an `Exception`, so that no handler of a template's errors takes it for one."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def obey_time_limit(source: str) -> None:
    """Jinja has no timeout, but its sandbox sees each look-up that a template makes."""
    from jinja2.sandbox import SandboxedEnvironment
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template(source).environment  # Transformers caches it.
    # Templates written for llama.cpp change their own lists, which Transformers' sandbox forbids.
    sandbox.is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, sandbox)
    for name in {"getattr", "getitem"} - vars(sandbox).keys():
        setattr(sandbox, name, _checked(getattr(sandbox, name)))


def _checked(look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    look_ups = itertools.count()

    def checked(value: Any, key: Any) -> Any:
        if not next(look_ups) % _LOOK_UPS_PER_CHECK:
            checkpoint()
            if time.thread_time() > _deadline.get():
                raise TemplateTimeout
        return look_up(value, key)

    return checked

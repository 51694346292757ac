"""Limits on llguidance's work. A schema that overflowed its stack would end the whole process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from llguidance import LLParserLimits

from cluster.errors import RequestError

_T = TypeVar("_T")

MOST_VALUES = 10_000  # The compiler may recurse once for each, as along a chain of `$ref`.
MOST_PROPERTIES = 400  # Per object. Compile time is quadratic in their number.
# Verbose errors quote the answer. A string with several look-aheads and bounds on its length needs
# more fuel than the default for one mask. This much takes a few tens of milliseconds.
PARSER_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=2_000_000)
_STACK_BYTES = 256 << 20  # Only the pages that are touched use memory.
_starting = threading.Lock()


def count_values(schema: dict[str, Any], so_far: int) -> int:
    """Add the schema's count of JSON values to `so_far`. Scalars in an `enum` are not counted."""
    unseen: list[Any] = [schema]
    while unseen:
        if (so_far := so_far + 1) > MOST_VALUES:
            raise too_many_values()
        if isinstance(value := unseen.pop(), list | tuple):
            unseen += value
        for key, item in value.items() if isinstance(value, dict) else ():
            is_many = isinstance(item, dict | list) and len(item) > MOST_PROPERTIES
            if is_many and key in ("properties", "required"):
                raise RequestError(
                    f"a schema's object may have {MOST_PROPERTIES} properties at most"
                )
            if key == "enum" and isinstance(item, list):
                item = [one for one in item if isinstance(one, dict | list)]
            unseen.append(item)
    return so_far


def too_many_values() -> RequestError:
    return RequestError(f"a request's schemas may hold {MOST_VALUES} JSON values at most")


def on_deep_stack(work: Callable[[], _T]) -> _T:
    with ThreadPoolExecutor(1) as pool:
        with _starting:  # `threading.stack_size` is process-wide.
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()

"""What a kernel must do differently in Triton's interpreter."""

# mypy: disable-error-code="import-untyped, import-not-found"

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret


def _interpreted_range(start: Any, end: Any, step: int) -> Iterator[Any]:
    while start < end:
        yield start
        start += step


# Triton 3.6 cannot interpret a `range` of loaded values under NumPy 2.4, and compiles a `while`
# without overlapping its loads and its arithmetic.
kernel_range = _interpreted_range if INTERPRETED else tl.range


def must_widen(dtype: torch.dtype) -> bool:
    """The interpreter would multiply the bits of bfloat16 values as integers."""
    return INTERPRETED and dtype == torch.bfloat16

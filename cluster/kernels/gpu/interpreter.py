"""What a kernel must do differently in Triton's interpreter."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret


def _interpreted_range(start: tl.tensor, end: tl.tensor, step: int) -> Iterator[tl.tensor]:
    while start < end:
        yield start
        start += step


# Triton 3.6 cannot interpret a `range` over loaded values under NumPy 2.4. A `while` works there,
# but compiles without overlapping its loads and its arithmetic.
kernel_range = _interpreted_range if INTERPRETED else tl.range


def must_widen(dtype: torch.dtype) -> bool:
    """Whether to cast to float32 first: the interpreter multiplies bfloat16 bits as integers."""
    return INTERPRETED and dtype == torch.bfloat16

"""What every part of a layer, such as its attention or its experts, has in common.

A part is a routine that a team of threads runs in steps:

    routine(record, part, parts, step, batch, x, out, scratch)

`x` has rows of the hidden size, and `out` the same rows in whole panels. `scratch` is shared by the
threads, and keeps its contents from the routine's first step to its last.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.routine import record_reader
from cluster.kernels.cpu.dense.matmul import fill_panels
from cluster.messages import BatchLayout

# All but `rows`, `chunks` and `angles` are addresses. The layouts are `paged.layout_words`.
# `positions` are RoPE's. `cos` and `sin` have `angles` floats for each row.
_FIELDS = "rows chunks layout window_layout positions tokens slots cos sin angles"
BATCH = np.dtype([(name, np.int64) for name in _FIELDS.split()])
batch_at = record_reader(BATCH)
_BAND_ROWS = 128  # A product reads its weights again for about so many rows anyway.


class Routine(NamedTuple):
    function: CFunc
    record: np.ndarray  # An array of one.
    steps: int
    row_floats: int  # Of scratch memory, for each row.
    kv_steps: int = 0  # How many steps store all that later tokens need.
    fixed_floats: int = 0  # Of further scratch memory.
    has_state: bool = False  # It calls `chunk_of`.
    reads_tokens: bool = False  # Otherwise the batch may have no `tokens`.
    # Called before each run, in the parts' order. What it returns is held until the run ends.
    before: Callable[[BatchLayout], object] | None = None


@helper()
def chunk_of(batch: np.record, index: int) -> tuple[int, int, int, int]:
    """Its first row and its end, the state slot that it reads or -1, and the one that it writes."""
    words = simd.integers_at(batch.slots + 32 * index)
    return words[0], words[1], words[2], words[3]


@helper()
def fill_share(x: np.ndarray, matrix: np.record, out: np.ndarray, part: int, parts: int) -> bool:
    """This part's block of a product, for a later step to read. False for want of memory.

    A part prepares every row that it takes. So many rows are divided too, into bands.
    """
    bands = max(1, min(parts, len(x) // _BAND_ROWS))
    while parts % bands:
        bands -= 1
    top, end = team.share(len(x), part % bands, bands)
    first, last = team.share(matrix.panels, part // bands, parts // bands)
    return fill_panels(x[top:end], matrix, out[top:end], first, last)

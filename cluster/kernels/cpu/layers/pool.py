"""Keep each token's pending row, and make one row of each group that ends in the batch."""

import numpy as np
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.kernels.cpu.attention.online_attention import CHUNKS, POSITIONS, STARTS, table_of
from cluster.kernels.cpu.attention.rows import PAGES, store_row
from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import call_routine, compile_routine
from cluster.kernels.cpu.base.simd import floats_at, integers_at
from cluster.kernels.cpu.layers.part import batch_at
from cluster.kernels.cpu.layers.vectors import copy
from cluster.messages import BLOCK_TOKENS

# `pending` is the address of rows of `width` floats. The rows of `pooled` begin at `first`.
# A group is pooled by `count` records of row work, as a batch of `one` row, in buffers of `floats`.
# Among those are its `span` of rows, its first position and the result.
_NUMBERS = "pending width span stride first routine work count one floats rows position result"
POOL = np.dtype([("pooled", PAGES)] + [(name, np.int64) for name in _NUMBERS.split()])
STEPS = 2


@helper()
def slot_at(entries: CPointer, position: int, stride: int) -> int:
    """As `Pages.slots_at`."""
    block, within = divmod(position, BLOCK_TOKENS)
    return entries[block] * -(-BLOCK_TOKENS // stride) + within // stride


def _step(
    pool: np.record, part: int, parts: int, step: int, batch_address: int, x: int, _: int, __: int
) -> int:
    batch, size, one = batch_at(batch_address), 4 * pool.width, np.int64(1)
    words, (top, end) = integers_at(batch.layout), team.share(batch.rows, part, parts)
    starts, positions = integers_at(words[STARTS]), integers_at(words[POSITIONS])
    memory, buffers = simd.aligned_bytes(4 * pool.floats * step)
    for chunk in range(words[CHUNKS]):
        recent = table_of(integers_at(batch.window_layout), chunk)
        for row in range(max(top, starts[chunk]), min(end, starts[chunk + 1])):
            position = positions[row]
            if not step:
                target = pool.pending + size * slot_at(recent, position, one)
                copy(x + row * size, pool.width, target)
            elif (position + 1) % pool.stride == 0:
                for i in range(pool.span):
                    slot = slot_at(recent, max(0, position + 1 - pool.span + i), one)
                    copy(pool.pending + size * slot, pool.width, buffers + 4 * pool.rows + i * size)
                floats_at(buffers)[pool.position] = position + 1 - pool.stride
                call_routine(pool.routine, pool.work, (0, 1, pool.count, pool.one, buffers, 0, 0))
                slot = pool.first + slot_at(table_of(words, chunk), position, pool.stride)
                store_row(pool.pooled, slot, buffers + 4 * pool.result)
    simd.keep(memory)
    return 1


@compiled_once
def routine() -> CFunc:
    return compile_routine(_step, "pool", POOL)

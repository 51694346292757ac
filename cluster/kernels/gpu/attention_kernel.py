"""The Triton kernel for causal attention over a paged KV cache, and its compile-time sizes."""

# Triton has no type stubs, and interprets a kernel's annotations itself.
# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"

from functools import cache
from typing import Any

import triton
import triton.language as tl

from cluster.kernels.gpu.interpreter import kernel_range
from cluster.messages import BLOCK_TOKENS, AttentionShape

_MIN_SIDE = 16  # The smallest side of a tensor-core matmul.
_OPERAND_BYTES = 16 << 10  # Several of these must fit in 99 KiB of shared memory.


@cache
def constants(shape: AttentionShape, itemsize: int, decoding: bool) -> dict[str, Any]:
    """A layer compiles twice: once for decode-only batches, and once for all others."""
    width = max(_MIN_SIDE, triton.next_power_of_2(shape.head_size))
    side = max(_MIN_SIDE, min(64, _OPERAND_BYTES // (width * itemsize)))
    return {
        "GROUP": shape.heads // shape.kv_heads,
        "KV_HEADS": shape.kv_heads,
        "SIZE": shape.head_size,
        "WIDTH": width,
        "WINDOW": shape.window,
        "SOFT_CAP": float(shape.soft_cap),
        "BLOCK": BLOCK_TOKENS,
        "ROWS": _MIN_SIDE if decoding else side,
        "KEYS": side,
    }


@triton.jit
def paged_attention(
    query,  # [tokens, heads, SIZE]
    keys,  # [slots, KV_HEADS, SIZE]
    values,  # [slots, KV_HEADS, SIZE]
    sinks,  # [heads], or None
    out,  # [tokens, heads, SIZE]
    positions,
    tiles,
    blocks,
    scale,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
):
    """One program handles `ROWS` rows of a tile for one KV head. A row is one head of one token.

    So the query heads of a GQA group share one pass over their keys and values.
    """
    tile, kv_head, top = tiles + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    rows = tl.load(tile + 1).to(tl.int32) * GROUP
    if top >= rows:
        return
    first_token, table = tl.load(tile), blocks + tl.load(tile + 2)
    first_position = tl.load(positions + first_token).to(tl.int32)

    unclamped_row = top + tl.arange(0, ROWS)
    row = tl.minimum(unclamped_row, rows - 1)  # Padding rows repeat the last, and are not stored.
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    position = (first_position + token)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    in_head = column < SIZE
    row_at = (((first_token + token) * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + column
    q = tl.load(query + row_at, in_head, 0.0)
    if WIDEN:
        q = q.to(tl.float32)

    # Online softmax: keep the running maximum, and the sums scaled to it.
    attended = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    if sinks is None:
        # Finite, since a sliding window can mask a row for a whole iteration of the loop.
        peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    else:
        peak, total = tl.load(sinks + head).to(tl.float32), tl.full((ROWS,), 1.0, tl.float32)

    begin = 0
    if WINDOW > 0:
        begin = tl.maximum(first_position + top // GROUP + 1 - WINDOW, 0)
    end = first_position + (tl.minimum(top + ROWS, rows) - 1) // GROUP + 1
    for start in kernel_range(begin, end, KEYS):
        key_position = start + tl.arange(0, KEYS)
        # Slots past the end hold another request's stale values, and 0 * NaN is not 0.
        filled = key_position < end
        slot = tl.load(table + key_position // BLOCK, filled, 0) * BLOCK + key_position % BLOCK
        slot_at = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + column
        readable = filled[:, None] & in_head
        k = tl.load(keys + slot_at, readable, 0.0).to(q.dtype)
        v = tl.load(values + slot_at, readable, 0.0).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP - 2 * SOFT_CAP / (tl.exp(scores * (2 / SOFT_CAP)) + 1)  # tanh
        visible = key_position[None, :] <= position
        if WINDOW > 0:
            visible &= key_position[None, :] > position - WINDOW
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * rescale + tl.sum(weights, 1)
        attended = tl.dot(
            weights.to(q.dtype), v, attended * rescale[:, None], input_precision="ieee"
        )

    tl.store(out + row_at, attended / total[:, None], (unclamped_row < rows)[:, None] & in_head)

"""The Triton kernels for causal attention over a paged KV cache, and their compile-time sizes."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from cluster.kernels.gpu.interpreter import kernel_range
from cluster.messages import AttentionShape

MIN_SIDE = 16  # The smallest side of a tensor-core matmul.
_OPERAND_BYTES = 16 << 10  # Several of these must fit in 99 KiB of shared memory.
MOST_SPLITS = 64
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, which a GPU raises quickest.


class Tile(NamedTuple):
    """A launch config, for 16-bit heads of up to 128 columns. `benchmarks.gpu.tune` ranks them."""

    rows: int
    keys: int
    warps: int
    stages: int
    programs: int  # Contexts are split to make about this many,
    least_split: int  # but into no fewer tokens than this.


DECODE = Tile(rows=MIN_SIDE, keys=64, warps=4, stages=3, programs=2048, least_split=256)
PROMPT = Tile(rows=128, keys=64, warps=8, stages=3, programs=512, least_split=1024)


def side_for(size: int) -> int:
    return max(MIN_SIDE, triton.next_power_of_2(size))


@cache
def constants(shape: AttentionShape, itemsize: int, tile: Tile, is_int8: bool) -> dict[str, Any]:
    """A layer compiles twice: once for decodes, and once for prompts."""
    width, rest = side_for(shape.value_size), shape.head_size - shape.value_size
    group = shape.heads // shape.kv_heads
    rows, keys, warps = tile[:3]
    if width * itemsize > 256 or itemsize > 2 or is_int8 or group == 1:
        side = max(MIN_SIDE, min(64, _OPERAND_BYTES // (width * itemsize)))
        # For prompts, a square tile on four warps would spill registers.
        rows, keys = (rows, side) if rows == MIN_SIDE else (side, max(MIN_SIDE, side // 2))
        # Wide sums, or a prompt's widened keys, would fill the registers of four warps.
        warps = 8 if width > 256 or (is_int8 and rows > MIN_SIDE) else 4
    elif shape.window and rows > MIN_SIDE:
        keys //= 2  # Every iteration then has a mask, which takes registers too.
    return {
        "GROUP": group,
        "KV_HEADS": shape.kv_heads,
        "SIZE": shape.value_size,
        "WIDTH": width,
        "REST": rest,
        "REST_WIDTH": side_for(rest),
        "CHUNKED": shape.is_chunked,
        "SOFT_CAP": float(shape.soft_cap),
        "ROWS": rows,
        "KEYS": keys,
        "LEAST": tile.least_split,
        "num_warps": warps,
        # Left to choose for wide heads, the assembler spills in order to fit one more program.
        "maxnreg": 255 if width == 256 and tile.rows > MIN_SIDE else None,
        "num_stages": tile.stages,
    }


@triton.jit
def _load_as(pointers, mask, like):
    return tl.load(pointers, mask, 0).to(like.dtype)


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    first = position * 0
    if CHUNKED:
        first = position - position % WINDOW
    elif WINDOW > 0:
        first = tl.maximum(position + 1 - WINDOW, 0)
    return first


@triton.jit(do_not_specialize=["splits", "tokens"])
def paged_attention(
    query,  # [tokens, heads, SIZE + REST]
    keys,  # [slots, KV_HEADS, SIZE + REST]
    values,  # [slots, KV_HEADS, SIZE], or None if they are the keys' first columns
    key_scales,  # [slots, KV_HEADS] if the keys are int8, or None
    value_scales,
    sinks,  # [heads], or None
    out,  # [tokens, heads, SIZE], if there is one split. Otherwise the next two are written.
    parts,  # float32 [tiles, tokens, heads, splits, SIZE]
    log_totals,  # float32 [tiles, tokens, heads, splits]
    positions,
    tiles,
    blocks,
    scale,
    splits,
    tokens,  # The most in a tile.
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    REST: tl.constexpr,
    REST_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST: tl.constexpr,
    WIDEN: tl.constexpr,
):
    """One program handles `ROWS` rows of a tile for one KV head. A row is one head of one token.

    So the query heads of a GQA group share one pass over their keys and values. If the tiles are
    too few to fill a GPU, their contexts are split among programs, and `merge_splits` follows.
    """
    tile, kv_head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    top, split = tl.program_id(2) // splits * ROWS, tl.program_id(2) % splits
    rows = tl.load(tile + 1).to(tl.int32) * GROUP
    if top >= rows:
        return
    first_token, table = tl.load(tile), blocks + tl.load(tile + 2)
    first_position = tl.load(positions + first_token).to(tl.int32)

    begin = _first_seen(first_position + top // GROUP, WINDOW, CHUNKED)
    end = first_position + (tl.minimum(top + ROWS, rows) - 1) // GROUP + 1
    length = tl.maximum((end - begin + KEYS * splits - 1) // (KEYS * splits) * KEYS, LEAST)
    begin += split * length
    end = tl.minimum(end, begin + length)

    is_row = top + tl.arange(0, ROWS) < rows
    row = tl.minimum(top + tl.arange(0, ROWS), rows - 1)  # Padding rows repeat the last.
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    part = ((tl.program_id(0) * tokens + token) * (KV_HEADS * GROUP) + head) * splits + split
    if begin >= end:
        tl.store(log_totals + part, float("-inf"), is_row)
        return

    position = (first_position + token)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    in_head = column < SIZE
    query_row = ((first_token + token) * (KV_HEADS * GROUP) + head)[:, None]
    q = tl.load(query + query_row * (SIZE + REST) + column, in_head, 0.0)
    if WIDEN:
        q = q.to(tl.float32)
    if REST > 0:  # Apart, since 512 + 64 columns would be padded to 1,024.
        rest = SIZE + tl.arange(0, REST_WIDTH)[None, :]
        q_rest = tl.load(query + query_row * (SIZE + REST) + rest, rest < SIZE + REST, 0.0)
        q_rest = q_rest.to(q.dtype)

    # Online softmax: keep the running maximum, and the sums scaled to it.
    attended = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    # Finite, since a mask can hide all of an iteration's keys from a row.
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, peak)
        total = tl.where(split == 0, total + 1, total)

    # Every row sees the keys before `masked_from`, so a first loop takes those with no mask.
    TWO_LOOPS: tl.constexpr = WINDOW == 0 and ROWS > 16
    masked_from = begin
    if TWO_LOOPS:
        seen = tl.minimum(end, first_position + top // GROUP + 1)
        masked_from += tl.maximum(seen - begin, 0) // KEYS * KEYS
    for masked in tl.static_range(0 if TWO_LOOPS else 1, 2):
        for start in kernel_range(
            masked_from if masked else begin, end if masked else masked_from, KEYS
        ):
            key_position = start + tl.arange(0, KEYS)
            # Slots past the end hold another request's stale values, and 0 * NaN is not 0.
            filled = key_position < end if masked else tl.full((KEYS,), True, tl.int1)
            block = tl.load(table + key_position // BLOCK, filled, 0)
            key_row = (block * BLOCK + key_position % BLOCK) * KV_HEADS + kv_head
            key_at, readable = (key_row * (SIZE + REST))[:, None], filled[:, None] & in_head
            k = _load_as(keys + key_at + column, readable, q)
            if values is None:  # noqa: SIM108, since Triton would compile both sides
                v = k
            else:
                v = _load_as(values + key_at + column, readable, q)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if REST > 0:
                k_rest = _load_as(keys + key_at + rest, filled[:, None] & (rest < SIZE + REST), q)
                scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
            if key_scales is not None:
                scores *= tl.load(key_scales + key_row, filled, 0.0)[None, :]
            factor = scale * _LOG2_E
            if SOFT_CAP > 0:
                scores = 1 - 2 / (tl.exp2(scores * (factor * 2 / SOFT_CAP)) + 1)  # tanh
                factor = factor * 0 + SOFT_CAP * _LOG2_E
            if masked:
                visible = key_position[None, :] <= position
                if WINDOW > 0:
                    visible &= key_position[None, :] >= _first_seen(position, WINDOW, CHUNKED)
                scores = tl.where(visible, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_peak[:, None])
            rescale = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * rescale + tl.sum(weights, 1)
            if value_scales is not None:
                weights *= tl.load(value_scales + key_row, filled, 0.0)[None, :]
            attended = tl.dot(
                weights.to(q.dtype), v, attended * rescale[:, None], input_precision="ieee"
            )

    total = tl.maximum(total, 1e-30)  # A row may see none of a split's keys.
    attended *= (1 / total)[:, None]
    if splits == 1:
        tl.store(out + query_row * SIZE + column, attended, is_row[:, None] & in_head)
    else:
        tl.store(log_totals + part, peak + tl.log2(total), is_row)
        at = (part.to(tl.int64) * SIZE)[:, None] + column
        tl.store(parts + at, attended, is_row[:, None] & in_head)


@triton.jit(do_not_specialize=["splits", "tokens"])
def merge_splits(
    out,
    parts,
    log_totals,
    tiles,
    splits,
    tokens,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MOST: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One program weighs the splits of `COLUMNS` columns of one row, in a fixed order."""
    tile, token = tiles + 3 * (tl.program_id(0) // tokens), tl.program_id(0) % tokens
    head, split = tl.program_id(1), tl.arange(0, MOST)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    part = (tl.program_id(0).to(tl.int64) * HEADS + head) * splits + split
    log_total = tl.load(log_totals + part, split < splits, float("-inf"))
    row = (tl.load(tile) + token) * HEADS + head
    if token >= tl.load(tile + 1):
        return
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    readable = (weights != 0)[:, None] & (split < splits)[:, None] & (column < SIZE)[None, :]
    attended = tl.load(parts + (part * SIZE)[:, None] + column[None, :], readable, 0.0)
    merged = tl.sum(attended * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * SIZE + column, merged, column < SIZE)


@triton.jit(do_not_specialize=["longest"])
def index_scores(
    query,  # [tokens, HEADS, SIZE]
    weights,  # [tokens, HEADS]
    keys,  # [slots, SIZE]
    blocks,
    starts,  # [tokens]
    counts,  # [tokens]
    out,  # float32 [tokens, longest]
    longest,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
):
    """One program scores `KEYS` keys for one token."""
    token, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * KEYS
    count = tl.load(counts + token)
    if first >= count:
        return
    head, column, key = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :], first + tl.arange(0, KEYS)
    is_query = (head < HEADS)[:, None] & (column < SIZE)
    q = tl.load(query + ((token * HEADS + head) * SIZE)[:, None] + column, is_query, 0.0)
    if WIDEN:
        q = q.to(tl.float32)
    last, filled = (key + 1) * STRIDE - 1, key < count
    block = tl.load(blocks + tl.load(starts + token) + last // BLOCK, filled, 0)
    slot = block * ((BLOCK + STRIDE - 1) // STRIDE) + last % BLOCK // STRIDE
    k = _load_as(keys + (slot * SIZE)[:, None] + column, filled[:, None] & (column < SIZE), q)
    products = tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0)
    factors = tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    tl.store(out + token * longest + key, tl.sum(products * factors[:, None], 0), filled)

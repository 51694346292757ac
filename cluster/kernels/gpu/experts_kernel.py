"""Triton kernels for a layer of experts.

A pair is one token and one of its chosen experts, numbered token by token. A tile is up to `ROWS`
pairs of one expert, as three values: the expert, its first index in `order`, and its pair count.
"""

import triton
import triton.language as tl

from cluster.kernels.gpu.interpreter import kernel_range
from cluster.kernels.gpu.quantized_kernel import tile_sums


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    choices,  # [pairs]
    order,  # [pairs]: the pairs, sorted stably by expert.
    tiles,  # [pairs // ROWS + min(experts, pairs), 3]
    pairs,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One program places one expert's pairs and tiles, and needs nothing from the others.

    If s pairs chose an earlier expert than e, then e's tiles begin at s // ROWS + min(e, s). That
    always leaves it room. A tile that is left over gets a count of zero or less.
    """
    expert = tl.program_id(0)
    first = expert * 0
    for start in kernel_range(expert * 0, pairs, WIDTH):
        pair = start + tl.arange(0, WIDTH)
        first += tl.sum((tl.load(choices + pair, pair < pairs, expert) < expert).to(tl.int32), 0)
    end = first
    for start in kernel_range(expert * 0, pairs, WIDTH):
        pair = start + tl.arange(0, WIDTH)
        is_own = tl.load(choices + pair, pair < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)

    first_tile = first // ROWS + tl.minimum(expert, first)
    end_tile = end // ROWS + tl.minimum(expert + 1, end)
    for start in kernel_range(first_tile, end_tile, WIDTH):
        tile = start + tl.arange(0, WIDTH)
        top = first + (tile - first_tile) * ROWS
        tl.store(tiles + 3 * tile, expert, tile < end_tile)
        tl.store(tiles + 3 * tile + 1, top, tile < end_tile)
        tl.store(tiles + 3 * tile + 2, tl.minimum(end - top, ROWS), tile < end_tile)


@triton.jit
def _float_sums(x, in_batch, weights, column, columns, depth, FORM: tl.constexpr):
    sums = tl.full((x.shape[0], column.shape[1]), 0.0, tl.float32)
    weights += column.to(tl.int64) * depth
    for start in kernel_range(tl.program_id(0) * 0, depth, FORM.step):
        k = start + tl.arange(0, FORM.step)
        inputs = tl.load(x + k[None, :], in_batch & (k < depth)[None, :], 0.0)
        tile = tl.load(weights + k[:, None], (k < depth)[:, None] & (column < columns), 0.0)
        if FORM.widens:
            inputs, tile = inputs.to(tl.float32), tile.to(tl.float32)
        sums = tl.dot(inputs, tile, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["repeats", "scale_rows"])
def multiply(
    x,  # [pairs / repeats, depth]
    weights,  # [experts, lanes, depth or bytes]: floats, or codes.
    table,  # The codec's, or None.
    scales,  # [experts, scale count, columns], or None for floats.
    zeros,  # As `scales`, or None.
    gains,  # float32 [experts, columns], or None
    biases,  # [experts, columns], or None
    out,  # [pairs, columns]
    order,
    tiles,
    repeats,  # Consecutive pairs that share a row of `x`.
    columns,
    depth,
    scale_rows,  # The scale count.
    FORM: tl.constexpr,
):
    """One program handles some lanes of one tile, so an unchosen expert is never read."""
    tile, first_lane = tiles + 3 * tl.program_id(1), tl.program_id(0) * FORM.lanes
    count = tl.load(tile + 2)
    if count <= 0:
        return
    expert, in_tile = tl.load(tile).to(tl.int64), tl.arange(0, FORM.rows) < count
    pair = tl.load(order + tl.load(tile + 1) + tl.arange(0, FORM.rows), in_tile, 0)
    x += (pair // repeats).to(tl.int64) * depth
    weights += expert * ((columns + FORM.pack - 1) // FORM.pack) * (depth * FORM.size // FORM.per)
    column = (first_lane * FORM.pack + tl.arange(0, FORM.lanes * FORM.pack))[None, :]

    if scales is None:
        sums = _float_sums(x[:, None], in_tile[:, None], weights, column, columns, depth, FORM)
    else:
        factors = expert * scale_rows * columns
        scales += factors
        if zeros is not None:
            zeros += factors
        sums = tile_sums(
            x[None, :], in_tile[None, :], weights, table, scales, zeros, first_lane,
            first_lane * 0, (depth + FORM.step - 1) // FORM.step, columns, depth, columns, FORM,
        )  # fmt: skip
    if gains is not None:
        sums *= tl.load(gains + expert * columns + column, column < columns, 0.0)
    if biases is not None:
        sums += tl.load(biases + expert * columns + column, column < columns, 0.0).to(tl.float32)
    at = pair.to(tl.int64)[:, None] * columns + column
    tl.store(out + at, sums, in_tile[:, None] & (column < columns))


@triton.jit(do_not_specialize=["tokens"])
def combine(
    rows,  # [tokens, CHOSEN, size]
    weights,  # [tokens, CHOSEN]
    out,  # [tokens, size]
    tokens,
    size,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each token's weighted sum, in the order of its own choices."""
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    token, column = at // size, at % size
    sums = tl.full((WIDTH,), 0.0, tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        weight = tl.load(weights + pair, token < tokens, 0.0).to(tl.float32)
        sums += weight * tl.load(rows + pair * size + column, token < tokens, 0.0).to(tl.float32)
    tl.store(out + at, sums, token < tokens)

"""Triton kernels for quantized weights, which dequantize only in registers.

A lane is a row of `codes`: one column of 8-bit codes, or two neighbouring columns of 4-bit codes
with the even one in the low bits. Both halves of a byte thus multiply the same activation.
"""

# Triton has no type stubs, and interprets a kernel's annotations itself.
# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"

import triton
import triton.language as tl

from cluster.kernels.gpu.dequantize import widen
from cluster.kernels.gpu.interpreter import kernel_range


@triton.jit
def _add_span(sums, values, x, scales, zeros, at, present, SCALE_SUMS: tl.constexpr):
    """`sums + weights @ x`. `at` indexes a scale and a zero point for each lane, or each code."""
    scale = tl.load(scales + at, present, 0.0).to(tl.float32)
    if zeros is not None:
        zero = tl.load(zeros + at, present, 0.0).to(tl.float32)
    if SCALE_SUMS:
        unscaled = tl.dot(values, x, input_precision="ieee")
        if zeros is not None:
            # Summing `x` with a matmul leaves the sums in the threads that need them.
            ones = tl.full(values.shape, 1.0, x.dtype)
            unscaled -= zero * tl.dot(ones, x, input_precision="ieee")
        sums += unscaled * scale
    else:
        weights = values.to(tl.float32)
        if zeros is not None:
            weights -= zero
        sums = tl.dot((weights * scale).to(x.dtype), x, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows", "steps"])
def multiply(
    x,  # [rows, depth]
    codes,  # [lanes, depth]
    scales,  # [groups, columns]
    zeros,  # [groups, columns], or None
    bias,  # [columns], or None
    out,  # [rows, columns]
    partials,  # float32 [splits, rows, columns]: replaces `out` if the depth is split.
    rows,
    columns,
    depth,
    steps,  # Per split.
    KIND: tl.constexpr,
    PACK: tl.constexpr,  # Columns in a lane.
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,  # The depth that is loaded at once.
    SPAN: tl.constexpr,  # The depth that is multiplied at once.
    SCALE_SUMS: tl.constexpr,
    WIDEN: tl.constexpr,
):
    """One program handles `ROWS` rows and `LANES` lanes over one split of the depth.

    Weights are the left operand, since tensor cores read that one from registers and prefer it to
    be the taller.
    """
    # Neighbouring programs share their weights, and so find them in the cache.
    row_tiles, split = (rows + ROWS - 1) // ROWS, tl.program_id(1)
    row = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first_lane = tl.program_id(0) // row_tiles * LANES
    lane = (first_lane + tl.arange(0, LANES))[:, None]
    column = lane * PACK
    x += row[None, :] * depth
    codes += lane.to(tl.int64) * depth

    even, odd = tl.full((LANES, ROWS), 0.0, tl.float32), tl.full((LANES, ROWS), 0.0, tl.float32)
    end = tl.minimum((split + 1) * steps, (depth + STEP - 1) // STEP)
    for step in kernel_range(split * steps, end, 1):
        for part in tl.static_range(STEP // SPAN):
            start = step * STEP + part * SPAN
            k = start + tl.arange(0, SPAN)
            inputs = tl.load(x + k[:, None], (k < depth)[:, None] & (row < rows)[None, :], 0.0)
            if WIDEN:
                inputs = inputs.to(tl.float32)
            packed = tl.load(codes + k[None, :], (k < depth)[None, :] & (column < columns), 0)
            # A span that lies within a group needs only the scales of its first code.
            scaled = start if GROUP % SPAN == 0 else k[None, :]
            at, inside = (scaled // GROUP).to(tl.int64) * columns + column, scaled < depth
            present = inside & (column < columns)
            low = widen(packed, 0, KIND, inputs.dtype if SCALE_SUMS else tl.float16)
            even = _add_span(even, low, inputs, scales, zeros, at, present, SCALE_SUMS)
            if PACK == 2:
                high, present = widen(packed, 4, KIND, low.dtype), inside & (column + 1 < columns)
                odd = _add_span(odd, high, inputs, scales, zeros, at + 1, present, SCALE_SUMS)

    if PACK == 2:
        sums = tl.reshape(tl.permute(tl.join(even, odd), (1, 0, 2)), (ROWS, 2 * LANES))
    else:
        sums = tl.trans(even)
    out_column = (first_lane * PACK + tl.arange(0, LANES * PACK))[None, :]
    in_matrix = out_column < columns
    if bias is not None:
        sums += tl.load(bias + out_column, in_matrix & (split == 0), 0.0).to(tl.float32)
    in_bounds = (row < rows)[:, None] & in_matrix
    if tl.num_programs(1) == 1:
        tl.store(out + row[:, None] * columns + out_column, sums, in_bounds)
    else:
        tl.store(partials + (split * rows + row[:, None]) * columns + out_column, sums, in_bounds)


@triton.jit(do_not_specialize=["size", "splits"])
def add_partials(partials, out, size, splits, WIDTH: tl.constexpr):
    """Add up the splits in a fixed order, which atomic additions would not keep."""
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.full((WIDTH,), 0.0, tl.float32)
    for split in kernel_range(0, splits, 1):
        sums += tl.load(partials + split * size + at, at < size, 0.0)
    tl.store(out + at, sums, at < size)


@triton.jit
def look_up(
    ids,
    codes,
    scales,
    zeros,
    out,  # [ids, depth]
    columns,
    depth,
    KIND: tl.constexpr,
    PACK: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One program dequantizes `WIDTH` weights of one column. An id out of range yields NaN."""
    index, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    column = tl.load(ids + index).to(tl.int64)
    present = (k < depth) & (column >= 0) & (column < columns)
    packed = tl.load(codes + column // PACK * depth + k, present, 0)
    if PACK == 2:
        packed = tl.where(column % 2 == 0, packed, packed >> 4)
    at = (k // GROUP).to(tl.int64) * columns + column
    weights = widen(packed, 0, KIND, tl.float16).to(tl.float32)
    if zeros is not None:
        weights -= tl.load(zeros + at, present, 0.0).to(tl.float32)
    weights *= tl.load(scales + at, present, 0.0).to(tl.float32)
    tl.store(out + index * depth + k, tl.where(present, weights, float("nan")), k < depth)

"""Triton kernels for quantized weights.

A lane is a row of `codes`: one column of 8-bit codes, or two neighbouring columns of 4-bit codes
with the even one in the low bits. Both halves of a byte thus multiply the same activation.
"""

# Triton has no type stubs, and interprets a kernel's annotations itself.
# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"

import triton
import triton.language as tl

from cluster.kernels.gpu.dequantize import widen
from cluster.kernels.gpu.interpreter import kernel_range
from cluster.quantization import BLOCK

_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def scale_rows(scales, depth, GROUP: tl.constexpr):
    """As `Scheme.scale_count`."""
    rows = (depth + GROUP - 1) // GROUP
    if scales.dtype.element_ty == tl.int8:
        rows += depth // _BLOCK * 2
    return rows


@triton.jit
def _factor(factors, k, column, stride, present, GROUP: tl.constexpr):
    """The scale, zero point or min of these columns at depth `k`, or 0 where there is none."""
    if factors.dtype.element_ty == tl.int8:
        block = factors + (k // _BLOCK * (2 + _BLOCK // GROUP)).to(tl.int64) * stride + column
        low = tl.load(block, present, 0).to(tl.int32) & 0xFF
        high = tl.load(block + stride, present, 0).to(tl.int32) & 0xFF
        outer = (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        inner = tl.load(block + (2 + k % _BLOCK // GROUP) * stride, present, 0)
        value = outer.to(tl.float32) * inner.to(tl.float32)
    else:
        at = (k // GROUP).to(tl.int64) * stride + column
        value = tl.load(factors + at, present, 0.0).to(tl.float32)
    return value


@triton.jit
def _add_span(
    sums,
    values,
    x,
    scales,
    zeros,
    k,
    column,
    stride,
    present,
    GROUP: tl.constexpr,
    MINS: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
):
    """`sums + weights @ x`. `k` is the depth of the whole span's factors, or of each code's."""
    scale = _factor(scales, k, column, stride, present, GROUP)
    if zeros is not None:
        zero = _factor(zeros, k, column, stride, present, GROUP)
    if SCALE_SUMS:
        unscaled = tl.dot(values, x, input_precision="ieee")
        if zeros is not None:
            # Summing `x` with a matmul leaves the sums in the threads that need them.
            offset = zero * tl.dot(tl.full(values.shape, 1.0, x.dtype), x, input_precision="ieee")
            if MINS:
                sums -= offset
            else:
                unscaled -= offset
        sums += unscaled * scale
    else:
        weights = _dequantized(values, scale, None if zeros is None else zero, MINS)
        sums = tl.dot(weights.to(x.dtype), x, sums, input_precision="ieee")
    return sums


@triton.jit
def _dequantized(values, scale, zero, MINS: tl.constexpr):
    if zero is None:
        weights = values.to(tl.float32) * scale
    elif MINS:
        weights = values.to(tl.float32) * scale - zero
    else:
        weights = (values.to(tl.float32) - zero) * scale
    return weights


@triton.jit
def tile_sums(
    x,  # [1, ROWS]: where each row begins.
    in_batch,  # [1, ROWS]
    codes,  # [lanes, depth]
    scales,  # [scale count, columns], with `stride` between rows.
    zeros,  # As `scales`, or None. With `MINS`, these are the mins.
    first_lane,
    first_step,
    end_step,
    columns,
    depth,
    stride,
    KIND: tl.constexpr,
    PACK: tl.constexpr,  # Columns in a lane.
    GROUP: tl.constexpr,
    MINS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,  # The depth that is loaded at once.
    SPAN: tl.constexpr,  # The depth that is multiplied at once.
    WIDEN: tl.constexpr,
):
    """`[ROWS, LANES * PACK]` sums over some steps of the depth. It dequantizes only in registers.

    Weights are the left operand, since tensor cores read that one from registers and prefer it to
    be the taller.
    """
    # A span within one group has one scale. With few rows it is cheapest to apply that to the
    # sums. With more, the second set of sums would spill registers.
    ONE_SCALE: tl.constexpr = GROUP % SPAN == 0
    SCALE_SUMS: tl.constexpr = ONE_SCALE and ROWS <= 16
    lane = (first_lane + tl.arange(0, LANES))[:, None]
    column = lane * PACK
    codes += lane.to(tl.int64) * depth

    even, odd = tl.full((LANES, ROWS), 0.0, tl.float32), tl.full((LANES, ROWS), 0.0, tl.float32)
    for step in kernel_range(first_step, end_step, 1):
        for part in tl.static_range(STEP // SPAN):
            start = step * STEP + part * SPAN
            k = start + tl.arange(0, SPAN)
            inputs = tl.load(x + k[:, None], (k < depth)[:, None] & in_batch, 0.0)
            if WIDEN:
                inputs = inputs.to(tl.float32)
            packed = tl.load(codes + k[None, :], (k < depth)[None, :] & (column < columns), 0)
            at = start if ONE_SCALE else k[None, :]
            inside = at < depth
            present = inside & (column < columns)
            low = widen(packed, 0, KIND, inputs.dtype if SCALE_SUMS else tl.float16)
            even = _add_span(
                even, low, inputs, scales, zeros, at, column, stride, present,
                GROUP, MINS, SCALE_SUMS,
            )  # fmt: skip
            if PACK == 2:
                high, present = widen(packed, 4, KIND, low.dtype), inside & (column + 1 < columns)
                odd = _add_span(
                    odd, high, inputs, scales, zeros, at, column + 1, stride, present,
                    GROUP, MINS, SCALE_SUMS,
                )  # fmt: skip

    if PACK == 2:
        sums = tl.reshape(tl.permute(tl.join(even, odd), (1, 0, 2)), (ROWS, 2 * LANES))
    else:
        sums = tl.trans(even)
    return sums


@triton.jit(do_not_specialize=["rows", "steps"])
def multiply(
    x,  # [rows, depth]
    codes,
    scales,
    zeros,
    bias,  # [columns], or None
    out,  # [rows, columns]
    partials,  # float32 [splits, rows, columns], if the depth is split.
    arrivals,  # A count for each tile, which is zero between launches.
    rows,
    columns,
    depth,
    stride,
    steps,  # Per split.
    KIND: tl.constexpr,
    PACK: tl.constexpr,
    GROUP: tl.constexpr,
    MINS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    WIDEN: tl.constexpr,
):
    """One program handles `ROWS` rows and `LANES` lanes over one split of the depth."""
    # Neighbouring programs share their weights, and so find them in the cache.
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row_tiles = (rows + ROWS - 1) // ROWS
    row, first_lane = tile % row_tiles * ROWS + tl.arange(0, ROWS), tile // row_tiles * LANES
    end_step = tl.minimum((split + 1) * steps, (depth + STEP - 1) // STEP)
    sums = tile_sums(
        x + row[None, :] * depth, (row < rows)[None, :], codes, scales, zeros,
        first_lane, split * steps, end_step, columns, depth, stride,
        KIND, PACK, GROUP, MINS, ROWS, LANES, STEP, SPAN, WIDEN,
    )  # fmt: skip

    column = (first_lane * PACK + tl.arange(0, LANES * PACK))[None, :]
    if bias is not None:
        sums += tl.load(bias + column, (column < columns) & (split == 0), 0.0).to(tl.float32)
    at, inside = row[:, None] * columns + column, (row < rows)[:, None] & (column < columns)
    if splits == 1:
        tl.store(out + at, sums, inside)
    else:
        # The last split to arrive adds them all in a fixed order, as atomic additions would not.
        tl.store(partials + split * rows * columns + at, sums, inside)
        tl.debug_barrier()  # One thread counts, once all have stored.
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1:
            total = tl.full((ROWS, LANES * PACK), 0.0, tl.float32)
            for each in kernel_range(split * 0, splits, 1):
                stored = partials + each * rows * columns + at
                total += tl.load(stored, inside, 0.0, cache_modifier=".cg")
            tl.store(out + at, total, inside)
            tl.store(arrivals + tile, 0)


@triton.jit(do_not_specialize=["first", "count"])
def widen_columns(
    ids,  # [count], or None for the columns from `first` on.
    codes,
    scales,
    zeros,
    out,  # [count, depth]
    first,
    count,
    columns,
    depth,
    stride,
    KIND: tl.constexpr,
    PACK: tl.constexpr,
    GROUP: tl.constexpr,
    MINS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """One program dequantizes `STEP` weights of some columns. An id out of range yields NaN."""
    index = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    start = tl.program_id(1) * STEP
    k = (start + tl.arange(0, STEP))[None, :]
    column = first + index if ids is None else tl.load(ids + index, index < count, 0).to(tl.int64)
    exists = (column >= 0) & (column < columns)
    packed = tl.load(codes + column // PACK * depth + k, exists & (k < depth), 0)
    if PACK == 2:
        packed = tl.where(column % 2 == 0, packed, packed >> 4)
    at = start if GROUP % STEP == 0 else k
    present = exists & (at < depth)
    scale = tl.where(present, _factor(scales, at, column, stride, present, GROUP), float("nan"))
    zero = None if zeros is None else _factor(zeros, at, column, stride, present, GROUP)
    weights = _dequantized(widen(packed, 0, KIND, tl.float16), scale, zero, MINS)
    tl.store(out + index * depth + k, weights, (index < count) & (k < depth))

"""Triton kernels for quantized weights. `FORM` is a `quantized.Form`.

A row of `codes` is one lane of its codec, which may hold two neighbouring columns.
"""

import triton
import triton.language as tl

from cluster.kernels.gpu.interpreter import kernel_range
from cluster.quantization import BLOCK

_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _factor(factors, k, column, stride, present, FORM: tl.constexpr):
    """The scale, zero point or min of these columns at depth `k`, or 0 where there is none."""
    if factors.dtype.element_ty == tl.int8:
        block = factors + (k // _BLOCK * FORM.block_rows).to(tl.int64) * stride + column
        low = tl.load(block, present, 0).to(tl.int32) & 0xFF
        high = tl.load(block + stride, present, 0).to(tl.int32) & 0xFF
        outer = (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        group = k % _BLOCK // FORM.group
        if FORM.has_nibbles:
            inner = tl.load(block + (2 + group // 2) * stride, present, 0) >> group % 2 * 4 & 15
            if FORM.is_odd:
                inner = 2 * inner + 1
        else:
            inner = tl.load(block + (2 + group) * stride, present, 0)
        value = outer.to(tl.float32) * inner.to(tl.float32)
    else:
        held = tl.load(factors + (k // FORM.group).to(tl.int64) * stride + column, present, 0)
        if factors.dtype.element_ty != tl.uint8:
            value = held.to(tl.float32)
        elif FORM.is_e8m0:
            value = tl.maximum(held.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        else:
            half = ((held & 0x7F).to(tl.uint16) << 7).to(tl.float16, bitcast=True)
            value = tl.where(held == 0x7F, 0.0, half.to(tl.float32) * 256)
    return value


@triton.jit
def _add_span(sums, values, x, scales, zeros, k, column, stride, present, FORM: tl.constexpr):
    """`sums + weights @ x`. `k` is the depth of the whole span's factors, or of each code's."""
    scale = _factor(scales, k, column, stride, present, FORM)
    zero = None if zeros is None else _factor(zeros, k, column, stride, present, FORM)
    if FORM.scales_sums:
        unscaled = tl.dot(values, x, input_precision="ieee")
        if zeros is not None:
            # Summing `x` with a matmul leaves the sums in the threads that need them.
            offset = zero * tl.dot(tl.full(values.shape, 1.0, x.dtype), x, input_precision="ieee")
            if FORM.has_mins:
                sums -= offset
            else:
                unscaled -= offset
        sums += unscaled * scale
    else:
        weights = _dequantized(values, scale, zero, FORM.has_mins)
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
    x,  # [1, rows]: where each row begins.
    in_batch,  # [1, rows]
    codes,  # [lanes, bytes]
    table,  # The codec's.
    scales,  # [scale count, columns], with `stride` between rows.
    zeros,  # As `scales`, or None. They may be mins.
    first_lane,
    first_step,
    end_step,
    columns,
    depth,
    stride,
    FORM: tl.constexpr,
):
    """`[rows, lanes * pack]` sums over some steps of the depth. It dequantizes only in registers.

    Weights are the left operand, since tensor cores read that one from registers and prefer it to
    be the taller.
    """
    lane = (first_lane + tl.arange(0, FORM.lanes))[:, None]
    column = lane * FORM.pack
    codes += lane.to(tl.int64) * (depth * FORM.size // FORM.per)

    even = tl.full((FORM.lanes, FORM.rows), 0.0, tl.float32)
    odd = even
    INPUTS: tl.constexpr = tl.float32 if FORM.widens else x.dtype.element_ty
    DTYPE: tl.constexpr = INPUTS if FORM.scales_sums else tl.float16
    for step in kernel_range(first_step, end_step, 1):
        for part in tl.static_range(FORM.step // FORM.span):
            start = step * FORM.step + part * FORM.span
            k = start + tl.arange(0, FORM.span)
            inputs = tl.load(x + k[:, None], (k < depth)[:, None] & in_batch, 0.0).to(INPUTS)
            packed = FORM.fetch(FORM.codec, codes, start, FORM.span, depth, column < columns, table)
            at = start if FORM.group % FORM.span == 0 else k[None, :]
            inside = at < depth
            present = inside & (column < columns)
            low = FORM.values(FORM.codec, packed, 0, DTYPE).to(DTYPE)
            even = _add_span(even, low, inputs, scales, zeros, at, column, stride, present, FORM)
            if FORM.pack == 2:
                high = FORM.values(FORM.codec, packed, 4, DTYPE).to(DTYPE)
                present = inside & (column + 1 < columns)
                odd = _add_span(
                    odd, high, inputs, scales, zeros, at, column + 1, stride, present, FORM
                )

    if FORM.pack == 2:
        sums = tl.reshape(tl.permute(tl.join(even, odd), (1, 0, 2)), (FORM.rows, 2 * FORM.lanes))
    else:
        sums = tl.trans(even)
    return sums


@triton.jit(do_not_specialize=["rows", "steps"])
def multiply(
    x,  # [rows, depth]
    codes,
    table,
    scales,
    zeros,
    gains,  # float32 [columns], or None
    bias,  # [columns], or None
    out,  # [rows, columns]
    partials,  # float32 [splits, rows, columns], if the depth is split.
    arrivals,  # A count for each tile, which is zero between launches.
    rows,
    columns,
    depth,
    stride,
    steps,  # Per split.
    FORM: tl.constexpr,
):
    """One program handles a tile of rows and lanes over one split of the depth."""
    # Neighbouring programs share their weights, and so find them in the cache.
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row_tiles = (rows + FORM.rows - 1) // FORM.rows
    row = tile % row_tiles * FORM.rows + tl.arange(0, FORM.rows)
    first_lane = tile // row_tiles * FORM.lanes
    end_step = tl.minimum((split + 1) * steps, (depth + FORM.step - 1) // FORM.step)
    sums = tile_sums(
        x + row[None, :] * depth, (row < rows)[None, :], codes, table, scales, zeros,
        first_lane, split * steps, end_step, columns, depth, stride, FORM,
    )  # fmt: skip

    column = (first_lane * FORM.pack + tl.arange(0, FORM.lanes * FORM.pack))[None, :]
    if gains is not None:
        sums *= tl.load(gains + column, column < columns, 0.0)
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
            total = tl.full(sums.shape, 0.0, tl.float32)
            for each in kernel_range(split * 0, splits, 1):
                stored = partials + each * rows * columns + at
                total += tl.load(stored, inside, 0.0, cache_modifier=".cg")
            tl.store(out + at, total, inside)
            tl.store(arrivals + tile, 0)


@triton.jit(do_not_specialize=["first", "count"])
def widen_columns(
    ids,  # [count], or None for the columns from `first` on.
    codes,
    table,
    scales,
    zeros,
    gains,
    out,  # [count, depth]
    first,
    count,
    columns,
    depth,
    stride,
    FORM: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """One program dequantizes `STEP` weights of some columns. An id out of range yields NaN."""
    index = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    start = tl.program_id(1) * STEP
    k = (start + tl.arange(0, STEP))[None, :]
    column = first + index if ids is None else tl.load(ids + index, index < count, 0).to(tl.int64)
    exists = (column >= 0) & (column < columns)
    codes += column // FORM.pack * (depth * FORM.size // FORM.per)
    packed = FORM.fetch(FORM.codec, codes, start, STEP, depth, exists, table)
    if FORM.pack == 2:
        packed = tl.where(column % 2 == 0, packed, packed >> 4)
    at = start if FORM.group % STEP == 0 else k
    present = exists & (at < depth)
    scale = _factor(scales, at, column, stride, present, FORM)
    scale = tl.where(present, scale, float("nan"))
    zero = None if zeros is None else _factor(zeros, at, column, stride, present, FORM)
    weights = _dequantized(
        FORM.values(FORM.codec, packed, 0, tl.float16), scale, zero, FORM.has_mins
    )
    if gains is not None:
        weights *= tl.load(gains + column, exists, 1.0)
    tl.store(out + index * depth + k, weights, (index < count) & (k < depth))

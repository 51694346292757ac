"""The product with weights in 16 or 32 bits, in blocks that suit this processor's cache.

Blocks end where a run does, so their sizes change no sum. A matrix with `passes` has its inputs
rounded to bfloat16. Each further pass takes what the last left out, so three are exact.
"""

from functools import partial
from pathlib import Path

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team, tile
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, PANEL, RUN
from cluster.kernels.cpu.dense.float_tile import (
    MAX_PANELS,
    MOST_WIDE_ROWS,
    PAIRS,
    ROWS,
    STRIDE,
    WIDE,
    float_tile,
)

_MOST_ROWS, _MOST_RUNS = 144, 4  # In a block. Larger ones gain nothing.
_USUAL_CACHE_BYTES = 512 << 10
# Prefetch distance, by cache level and then by row count. L2 holds more, and needs its prefetches
# issued earlier.
_PREFETCH_BYTES = {
    1: (0, 1024, 1024, *[2048] * 4, *[4096] * 6),
    2: (0, 4096, 1024, *[4096] * 4, *[8192] * 6),
}[tile.BUSY_LEVEL]


def _emit_rounded(builder: IRBuilder, values: Value) -> Value:
    """To the nearest bfloat16, or the even one. Denormals become zero, as in the instruction."""
    bits = builder.bitcast(values, WORDS)
    is_odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    rounded = builder.and_(builder.add(builder.add(bits, WORDS(0x7FFF)), is_odd), WORDS(-1 << 16))
    is_denormal = builder.icmp_signed("==", builder.and_(bits, WORDS(0xFF << 23)), WORDS(0))
    floats = builder.bitcast(builder.select(is_denormal, WORDS(0), rounded), FLOATS)
    return builder.select(builder.fcmp_unordered("uno", values, values), FLOATS(np.nan), floats)


def _emit_paired(builder: IRBuilder, rounded: Value) -> Value:
    """The pairs fill the first half of the vector."""
    halves = builder.bitcast(rounded, ir.VectorType(ir.IntType(16), 2 * LANES))
    order = [2 * (i ^ 1) + 1 for i in range(LANES)] * 2
    mask = ir.Constant(ir.VectorType(INT32, 2 * LANES), order)
    return builder.bitcast(builder.shuffle_vector(halves, halves, mask), FLOATS)


def _emit_deal(words: int, builder: IRBuilder, address: Value, step: Value, vector: Value) -> None:
    """Store its first `words`, `STRIDE` at a time and `step` bytes apart."""
    for first in range(0, words, STRIDE):
        lanes = ir.Constant(ir.VectorType(INT32, STRIDE), list(range(first, first + STRIDE)))
        piece = builder.shuffle_vector(vector, vector, lanes)
        builder.store(piece, tile.pointer(builder, address, piece.type), align=4)
        address = builder.add(address, step)


_VECTOR = simd.VectorType()
_rounded = simd.operation(_VECTOR(_VECTOR), _emit_rounded)
_paired = simd.operation(_VECTOR(_VECTOR), _emit_paired)
_deal, _deal_half = (
    simd.operation(types.void(types.int64, types.int64, _VECTOR), partial(_emit_deal, words))
    for words in (LANES, LANES // 2)
)


@helper()
def _gather(x: int, x_step: int, rows: int, depth: int, to: int, turn: int, pairs: bool) -> None:
    """`turn` counts passes from 1, and is 0 for no rounding. It writes whole vectors."""
    step = 4 * STRIDE * rows
    for first in range(0, depth, LANES):
        for row in range(rows):
            source, start, left = (
                simd.floats_at(x + row * x_step),
                to + 4 * STRIDE * row,
                depth - first,
            )
            rest = (
                simd.load_first(source, first, left) if left < LANES else simd.load(source, first)
            )
            values = rest
            for _ in range(turn):
                values = _rounded(rest)
                rest = rest - values
            if pairs:
                _deal_half(start + 2 * rows * first, step, _paired(values))
            else:
                _deal(start + 4 * rows * first, step, values)


def _own_cache_bytes() -> int:
    """One thread's share of its second cache."""
    folder = Path("/sys/devices/system/cpu/cpu0/cache/index2")
    try:
        size, sharers = ((folder / name).read_text() for name in ("size", "shared_cpu_map"))
        return 1024 * int(size.rstrip("K\n")) // int(sharers.replace(",", ""), 16).bit_count()
    except (OSError, ValueError, ZeroDivisionError):
        return _USUAL_CACHE_BYTES


@compiled_once
def routine(kind: int) -> CFunc:
    """For a kind of `tile`, or `PAIRS`."""
    line, per = tile.line_bytes(kind), 1 + (kind == PAIRS)
    # A block of the inputs stays in the cache while the weights stream past.
    held_runs = max(2 * ROWS, _own_cache_bytes() * 2 // 5 // (4 * RUN // per))

    def fill(
        matrix: np.record, rows: int, first: int, last: int, x: int, x_step: int, out: int,
        out_step: int,
    ) -> int:  # fmt: skip
        depth, passes = matrix.depth, simd.integers_at(matrix.passes)[0] if matrix.passes else 0
        all_runs, blocks = -(-depth // RUN), -(-rows // min(_MOST_ROWS, held_runs))
        height = -(-rows // blocks)
        is_whole = rows <= max(ROWS, MOST_WIDE_ROWS)  # Tiles of several panels take all lines.
        slices = 1 if is_whole else -(-all_runs // min(_MOST_RUNS, held_runs // height))
        row_bytes = -(-all_runs // slices) * 4 * RUN // per
        memory, gathered = simd.aligned_bytes(height * row_bytes)
        # A tile's panels are far apart, so each read stream continues into the next tile.
        spread, pieces = -(-(last - first) // MAX_PANELS[min(rows, ROWS)]), blocks * slices
        wide_end = last - (last - first) % 3 if ROWS < rows <= MOST_WIDE_ROWS else first
        apart = spread if rows <= ROWS else 1
        for number in range(pieces * max(passes, 1)):
            done, piece = divmod(number, pieces)
            top, bottom = team.share(rows, piece // slices, blocks)
            first_run, end_run = team.share(all_runs, piece % slices, slices)
            start, end = RUN * first_run, min(RUN * end_run, depth)
            tiles, turn = -(-(bottom - top) // ROWS), min(done + 1, passes)
            for panel in range(first, first + spread):
                panels, lead = -(-(last - panel) // spread), 1
                if panel < wide_end:
                    panels, lead = WIDE + (panel - first) % 3, 3
                    if panels > WIDE + 1:
                        continue
                lines = matrix.weights + (panel * depth + start) * line
                following = lines + lead * depth * line
                if panel + lead >= last and piece < pieces - 1:
                    following += ((first - last) * depth + end % depth - start) * line
                for index in range(tiles):
                    begin, stop = team.share(bottom - top, index, tiles)
                    inputs, row = gathered + begin * row_bytes, top + begin
                    if panel == first:
                        source = x + row * x_step + 4 * start
                        _gather(source, x_step, stop - begin, end - start, inputs, turn, per > 1)
                    operands = (
                        inputs, 0, lines, per * line, (end - start) // per, apart,
                        out + row * out_step + 4 * PANEL * panel, out_step,
                    )  # fmt: skip
                    # Each tile prefetches a share of the next panel, so memory is never idle.
                    step = -(-line // tiles)
                    ahead = following + index * step * (end - start)
                    if rows <= ROWS:
                        ahead = lines + _PREFETCH_BYTES[rows]
                    extra = start + done, ahead, per * step
                    float_tile(kind, stop - begin, panels, operands, extra)
        simd.keep(memory)
        return 1

    return compile_routine(fill, f"floats{kind}")

"""Products of weights whose codec has integers with inputs that are rounded to 8 bits.

Integers add exactly, and each output's floats are added in the order of the depth. So a row's
result does not depend on its tile, its batch or the threads.
"""

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import compiled_once
from cluster.kernels.cpu.base.routine import compile_routine, emitter
from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.base.tile import INT64, PANEL
from cluster.kernels.cpu.quantized import rounded_rows
from cluster.kernels.cpu.quantized.forms import FORMS, Form
from cluster.kernels.cpu.quantized.rounded_rows import SPAN
from cluster.kernels.cpu.quantized.rounded_tile import Place, RoundedTile
from cluster.kernels.cpu.quantized.rounded_weights import (
    LINES,
    Span,
    Weights,
    new_buffer,
    rounding_of,
)
from cluster.quantization import Scheme

EXACT_PASSES = rounded_rows.EXACT_PASSES
# The tile that decodes is short, which leaves it registers for that, and takes less compiling.
_DECODING_ROWS, _TILE_ROWS = 2, 6 if LANES == 16 else 4
_ROW_BLOCK, _PREFETCH_BYTES = 128, 4096


def supports(scheme: Scheme, depth: int) -> bool:
    fits = scheme.group == 16 or scheme.group >= depth or not scheme.group % LINES
    return fits and not depth % LINES and scheme.codec.integers is not None


def fields(form: Form, depth: int) -> dict[str, int | None]:
    """Those of a `MATRIX` that say how it is multiplied."""
    rounding = rounding_of(form)
    return {
        "routine": routine(form).address,
        "prepare": rounded_rows.routine(rounding).address,
        "row_bytes": rounding.row_bytes(depth),
    }


def _emit(name: str, builder: IRBuilder, rows: Value, is_first: Value, *numbers: Value) -> None:
    """Jump to the tile for so many rows. `numbers` are a `Span` and a `Place`."""
    span, at = Span(*numbers[: len(Span._fields)]), Place(*numbers[len(Span._fields) :])
    buffer, done = new_buffer(builder), builder.append_basic_block()
    cases = builder.switch(builder.add(builder.shl(rows, INT64(1)), is_first), done)
    for decodes, most in (True, _DECODING_ROWS), (False, _TILE_ROWS):
        for height in range(1, most + 1):
            cases.add_case(INT64(2 * height + decodes), case := builder.append_basic_block())
            builder.position_at_end(case)
            # A first tile is shorter than it could be only if it is the last too.
            weights = Weights(builder, FORMS[name], span, buffer, decodes, keeps=height == most)
            RoundedTile(builder, height, at, weights).emit()
            builder.branch(done)
    builder.position_at_end(done)


_tile = emitter(_emit)


@compiled_once
def routine(form: Form) -> CFunc:
    name, (line, per), (scale_line, zero_line) = form.register(), form.line_bytes, form.factor_bytes
    record_bytes, span_bytes = rounding_of(form).record_bytes, SPAN * line // per

    def fill(
        matrix: np.record, rows: int, first: int, last: int, x: int, x_step: int, out: int,
        out_step: int,
    ) -> int:  # fmt: skip
        depth, groups = matrix.depth, -(-matrix.depth // matrix.group)
        passes, blocks = simd.integers_at(matrix.passes)[0], -(-rows // _ROW_BLOCK)
        for turn in range(blocks * passes):
            block, done = divmod(turn, passes)
            top, bottom = rows * block // blocks, rows * (block + 1) // blocks
            decoding = min(bottom - top, _DECODING_ROWS)
            others = -(-(bottom - top - decoding) // _TILE_ROWS)
            low, taller = divmod(bottom - top - decoding, max(others, 1))
            share = -(-span_bytes // (others + 1))  # Of a later span, for each tile to prefetch.
            for panel in range(first, last):
                codes = matrix.weights + panel * line * (depth // per)
                scales = matrix.scales + panel * groups * scale_line
                zeros = matrix.zeros + panel * groups * zero_line
                records = x + done * -(-depth // SPAN) * record_bytes
                ahead = codes + _PREFETCH_BYTES
                for begin in range(0, depth, SPAN):
                    row, ahead = top, ahead + span_bytes
                    for index in range(others + 1):
                        height = low + (index <= taller) if index else decoding
                        own, following = records + row * x_step, records + (row + height) * x_step
                        if index == others:  # The next span's first tile follows.
                            following = records + record_bytes + top * x_step
                        _tile(name, (
                            height, index == 0, codes, scales, zeros, matrix.group, begin,
                            own, x_step, out + row * out_step + 4 * PANEL * panel, out_step,
                            following, ahead + index * share, share * LINES // SPAN,
                            min(SPAN, depth - begin) // LINES, -np.int64(done + begin > 0),
                        ))  # fmt: skip
                        row += height
                    records += record_bytes
        return 1

    return compile_routine(fill, f"rounded_{name}")

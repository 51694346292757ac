"""Quantized weights, packed into panels with their scales and zero points beside them."""

import numpy as np
import torch
from numba.core.ccallback import CFunc
from numba.types import CPointer

from cluster.codecs.base import WORD
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_of, row_at
from cluster.kernels.cpu.base.tile import PANEL, RUN, TILE_ROWS
from cluster.kernels.cpu.dense.matmul import Panels, padded
from cluster.kernels.cpu.quantized import integer_tile, quantized_tile, rounded
from cluster.kernels.cpu.quantized.factors import FLOAT32, Factors
from cluster.kernels.cpu.quantized.forms import Form
from cluster.kernels.cpu.quantized.repack import moves_of, repack
from cluster.kernels.cpu.quantized.runs import STATS, TOTAL
from cluster.quantization import BLOCK, Blocks, Piece, QuantizedWeight, Scheme

_ROW_BLOCK = 8 * TILE_ROWS


class QuantizedMatrix(Panels):
    def __init__(
        self,
        columns: int,
        depth: int,
        scheme: Scheme,
        arena: Arena,
        passes: np.ndarray | None = None,
    ) -> None:
        """With `passes`, inputs are rounded to 8 bits, as many times over as it says just then."""
        self._passes = passes if rounded.supports(scheme, depth) else None
        self.columns, self.depth, self._scheme = columns, depth, scheme
        self._in_integers = self._passes is not None or integer_tile.supports(scheme, depth)
        codec = scheme.codec
        word = WORD if self._in_integers or codec.step > WORD else 1
        panels, lanes = padded(columns) // PANEL, PANEL // codec.columns
        shape = panels, codec.lane_bytes(depth) // word, lanes, word
        self._lines = torch.from_numpy(arena.zeros(shape, np.uint8))
        self._scales = Factors(columns, depth, scheme, arena)
        self._mins = Factors(columns, depth, scheme, arena) if scheme.has_mins else None
        halves = Scheme(codec, scheme.group, torch.float16)
        self._zeros = Factors(columns, depth, halves, arena) if scheme.has_zeros else None
        self._gains = None
        if scheme.has_gains:
            self._gains = torch.from_numpy(arena.zeros((padded(columns),), np.float32))
        parts = self._lines, self._scales, self._mins, self._zeros, self._gains
        self.nbytes = sum(part.nbytes for part in parts if part is not None)

    def write(self, piece: Piece, column: int = 0, depth: int = 0) -> None:
        if isinstance(piece, Blocks) and (moves := moves_of(piece.kind, self._lines.shape[-1])):
            kind, rows, size = piece.kind, piece.rows, sum(piece.kind.sizes)
            assert kind.scheme._replace(has_gains=piece.gains is not None) == self._scheme
            fits = column + len(rows) <= self.columns and not depth
            assert fits and rows.shape[1] * kind.weights == self.depth * size
            held = self._lines.numpy(), *(f.memory for f in (self._scales, self._mins) if f)
            repack(moves, rows, size, [array[column // PANEL :] for array in held])
        else:
            self._pack(piece.unpacked(), column, depth)
        if self._gains is not None and piece.gains is not None:
            self._gains[column : column + len(piece.gains)] = piece.gains

    def _pack(self, piece: QuantizedWeight, column: int, depth: int) -> None:
        codec, (*_, lanes, word) = self._scheme.codec, self._lines.shape
        codes = torch.nn.functional.pad(piece.codes, (0, 0, 0, -len(piece.codes) % PANEL))
        packed = codec.pack(*codes.unflatten(0, (-1, codec.columns, lanes)).unbind(1))
        lines = packed.unflatten(2, (-1, word)).transpose(1, 2)
        rest = self._lines[column // PANEL :, codec.lane_bytes(depth) // word :]
        rest[: len(lines), : lines.shape[1]] = lines
        parts = self._scales, self._zeros, self._mins
        for own, factors in zip(parts, (piece.scales, piece.zeros, piece.mins), strict=True):
            if own and factors is not None:
                own.write(factors, column, depth // self._scheme.group)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        lines, scheme = self._lines.numpy(), self._scheme
        panels, words, count, word = lines.shape
        panel, column, lane = np.unravel_index(ids, (panels, scheme.codec.columns, count))
        lanes = lines[panel, :, lane].reshape(len(ids), words * word)
        values = scheme.codec.decode(scheme.codec.unpack(lanes, column[:, None]))

        def spread(factors: Factors) -> np.ndarray:
            return factors.rows(ids).repeat(scheme.group, axis=1)[:, : self.depth]

        if self._zeros:
            values -= spread(self._zeros)
        if self._gains is not None:
            values *= self._gains.numpy()[ids, None]
        values *= spread(self._scales)
        return values - spread(self._mins) if self._mins else values

    def fields(self) -> dict[str, int | None]:
        scheme, passes, offsets = self._scheme, self._passes, self._zeros or self._mins
        form = Form(scheme.codec, self._scales.kind, scheme.has_zeros, scheme.has_mins)
        if passes is not None and scheme.group in (16, BLOCK):
            form = form._replace(group=scheme.group)
        if passes is None and scheme.scale_dtype.is_floating_point and not scheme.has_mins:
            form = form._replace(scale_kind=None)
        if passes is None:
            own = {"routine": routine(form, self._in_integers).address}
        else:
            own = rounded.fields(form, self.depth) | {"passes": passes.ctypes.data}
        return {
            **own,
            "weights": self._lines.data_ptr(),
            "scales": self._scales.address,
            "zeros": offsets.address if offsets else 0,
            "gains": 0 if self._gains is None else self._gains.data_ptr(),
            "group": self._scheme.group,
            "scale_kind": self._scales.kind,
        }


@helper()
def _sum_run(values: CPointer, first: int, last: int) -> float:
    whole, lanes = last - (last - first) % LANES, simd.splat(0)
    for i in range(first, whole, LANES):
        lanes = lanes + simd.load(values, i)
    total = simd.lane_sum(lanes)
    for i in range(whole, last):
        total += values[i]
    return total


@helper()
def _compute_stats(
    matrix: np.record, x: int, x_step: int, stats: np.ndarray, digits: np.ndarray
) -> None:
    """Fill `stats` for as many input rows as it has, and `digits` too unless it is empty."""
    depth, group = matrix.depth, matrix.group
    for row in range(len(stats)):
        values, run = simd.floats_at(x + row * x_step), 0
        for begin in range(0, depth, group):
            for first in range(begin, min(begin + group, depth), RUN):
                last, run_stats = min(first + RUN, begin + group, depth), floats_of(stats, row, run)
                if len(digits):
                    integer_tile.split_run(
                        values, first, last, floats_of(digits, row, 0), run_stats
                    )
                else:
                    run_stats[TOTAL] = _sum_run(values, first, last)
                run += STATS


@compiled_once
def routine(form: Form, in_integers: bool) -> CFunc:
    name, (line, per), (known_line, zero_line) = form.register(), form.line_bytes, form.factor_bytes
    max_panels = (integer_tile if in_integers else quantized_tile).MAX_PANELS
    # With only 16 registers, one for a mask costs a row.
    max_rows = len(max_panels) - 1 - (LANES == 8 and form.codec.takes_a_register)

    def fill(
        matrix: np.record, rows: int, first: int, last: int, x: int, x_step: int, out: int,
        out_step: int,
    ) -> int:  # fmt: skip
        depth, groups = matrix.depth, -(-matrix.depth // matrix.group)
        scale_line = known_line or PANEL * (4 if matrix.scale_kind == FLOAT32 else 2)
        blocks = -(-rows // _ROW_BLOCK)
        for block in range(blocks):
            top = rows * block // blocks
            height = rows * (block + 1) // blocks - top
            stats = np.empty((height, STATS * groups * -(-matrix.group // RUN)), np.float32)
            digits = np.empty((height * in_integers, depth), np.float32)
            if in_integers or matrix.zeros:
                _compute_stats(matrix, x + top * x_step, x_step, stats, digits)
            tiles = -(-height // max_rows)
            spread = -(-(last - first) // max_panels[min(height, max_rows)])
            for panel in range(first, first + spread):
                panels = -(-(last - panel) // spread)
                zeros = matrix.zeros + panel * groups * zero_line if matrix.zeros else 0
                scales = matrix.scales + panel * groups * scale_line
                grouping = matrix.group, scales, matrix.scale_kind, zeros
                for index in range(tiles):
                    begin, end = height * index // tiles, height * (index + 1) // tiles
                    rest = (
                        matrix.weights + panel * line * (depth // per), line, depth, spread,
                        out + (top + begin) * out_step + 4 * PANEL * panel, out_step,
                    )  # fmt: skip
                    factors = grouping + row_at(stats, begin)
                    if in_integers:
                        operands = row_at(digits, begin) + rest
                        integer_tile.integer_tile(name, end - begin, panels, operands, factors)
                    else:
                        floats = x + (top + begin) * x_step, x_step
                        quantized_tile.quantized_tile(
                            name, end - begin, panels, floats + rest, factors
                        )
        return 1

    return compile_routine(fill, f"{'integers' if in_integers else 'quantized'}_{name}")

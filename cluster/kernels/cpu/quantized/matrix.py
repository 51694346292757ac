"""Quantized weights, packed into panels with their scales and zero points beside them."""

from functools import cache
from typing import Any

import numpy as np
import torch

from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.routine import compile_routine
from cluster.kernels.cpu.base.simd import LANES, floats_of, row_at
from cluster.kernels.cpu.base.tile import PANEL, RUN, TILE_ROWS
from cluster.kernels.cpu.dense.matmul import PackedMatrix, Panels, padded
from cluster.kernels.cpu.quantized import integer_tile, quantized_tile, rounded
from cluster.kernels.cpu.quantized.factors import FORMS, STATS, TOTAL, ZERO_KIND, Form
from cluster.kernels.cpu.quantized.nested_factors import NestedFactors, group_bytes
from cluster.quantization import Kind, QuantizedWeight, Scheme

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
        interleave = integer_tile.INTERLEAVED if self._in_integers else 1
        shape = padded(columns) // PANEL, depth // interleave, PANEL * scheme.bits // 8, interleave
        self._lines = torch.from_numpy(arena.zeros(shape, np.uint8))
        groups = scheme.groups(depth)

        def factors() -> NestedFactors | PackedMatrix:
            if scheme.is_nested:
                return NestedFactors(columns, depth, scheme.group, arena)
            return PackedMatrix(columns, groups, scheme.scale_dtype, arena)

        self._scales, self._mins = factors(), factors() if scheme.has_mins else None
        self._zeros = (
            PackedMatrix(columns, groups, torch.float16, arena) if scheme.has_zeros else None
        )
        self._gains = None
        if scheme.has_gains:
            self._gains = torch.from_numpy(arena.zeros((padded(columns),), np.float32))
        parts = self._lines, self._scales, self._mins, self._zeros, self._gains
        self.nbytes = sum(part.nbytes for part in parts if part is not None)

    def write(self, piece: QuantizedWeight, column: int = 0, depth: int = 0) -> None:
        codes = torch.nn.functional.pad(piece.codes, (0, 0, 0, -len(piece.codes) % PANEL))
        codes = codes.unflatten(0, (-1, PANEL))
        if self._scheme.bits == 4:
            codes = codes[:, :LANES] | codes[:, LANES:] << 4
        panels = slice(column // PANEL, column // PANEL + len(codes))
        interleave = self._lines.shape[3]
        codes, first = codes.unflatten(2, (-1, interleave)).transpose(1, 2), depth // interleave
        self._lines[panels, first : first + codes.shape[1]] = codes
        self._scales.write(piece.scales, column, depth // self._scheme.group)
        if self._zeros and piece.zeros is not None:
            self._zeros.write(piece.zeros, column, depth // self._scheme.group)
        if self._mins and piece.mins is not None:
            self._mins.write(piece.mins, column, depth // self._scheme.group)
        if self._gains is not None and piece.gains is not None:
            self._gains[column : column + len(piece.gains)] = piece.gains

    def rows(self, ids: np.ndarray) -> np.ndarray:
        lines, scheme = self._lines.numpy(), self._scheme
        codes = lines[ids // PANEL, :, ids % lines.shape[2]].reshape(len(ids), self.depth)
        if scheme.bits == 4:
            codes = np.where((ids % PANEL < LANES)[:, None], codes & 15, codes >> 4)
        values = _values(scheme.kind).take(codes)

        def spread(factors: NestedFactors | PackedMatrix) -> np.ndarray:
            return factors.rows(ids).repeat(scheme.group, axis=1)[:, : self.depth]

        if self._zeros:
            values -= spread(self._zeros)
        if self._gains is not None:
            values *= self._gains.numpy()[ids, None]
        values *= spread(self._scales)
        return values - spread(self._mins) if self._mins else values

    def fields(self) -> dict[str, int]:
        scheme, passes, offsets = self._scheme, self._passes, self._zeros or self._mins
        form = Form(scheme.kind, self._scales.kind, scheme.has_mins)
        if passes is not None:
            own = rounded.routine(form)
        else:
            is_usual = not (scheme.is_nested or scheme.has_mins)
            own = routine(Form(scheme.kind) if is_usual else form, self._in_integers)
        return {
            "routine": own.address,
            "passes": 0 if passes is None else passes.ctypes.data,
            "weights": self._lines.data_ptr(),
            "scales": self._scales.address,
            "zeros": offsets.address if offsets else 0,
            "gains": 0 if self._gains is None else self._gains.data_ptr(),
            "group": self._scheme.group,
            "scale_kind": self._scales.kind,
        }


@cache
def _values(kind: Kind) -> np.ndarray:
    """The value of each code, before zero point and scale."""
    scheme = Scheme(kind, 1, torch.float32)
    codes = torch.arange(1 << scheme.bits).to(torch.uint8)[:, None]
    return QuantizedWeight(codes, torch.ones(codes.shape)).widened(scheme).numpy().ravel()


@helper()
def _sum_run(values: Any, first: int, last: int) -> Any:
    whole, lanes = last - (last - first) % LANES, simd.splat(0)
    for i in range(first, whole, LANES):
        lanes = lanes + simd.load(values, i)
    total = simd.lane_sum(lanes)
    for i in range(whole, last):
        total += values[i]
    return total


@helper()
def _compute_stats(matrix: Any, x: int, x_step: int, stats: Any, digits: Any) -> None:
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


@cache
def routine(form: Form, in_integers: bool) -> Any:
    kind, number = form.kind, FORMS.index(form)
    line = quantized_tile.code_line_bytes(kind)
    known_line = 0 if form.scale_kind is None else group_bytes(form.scale_kind)
    zero_line = known_line if form.has_mins else group_bytes(ZERO_KIND)
    max_panels = (integer_tile if in_integers else quantized_tile).MAX_PANELS
    max_rows = len(max_panels) - 1 if in_integers else quantized_tile.max_rows(kind)

    def fill(
        matrix: Any, rows: int, first: int, last: int, x: int, x_step: int, out: int, out_step: int
    ) -> int:
        depth, groups = matrix.depth, -(-matrix.depth // matrix.group)
        scale_line = known_line or PANEL * (4 if matrix.scale_kind == tile.FLOAT32 else 2)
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
                        matrix.weights + panel * line * depth, line, depth, spread,
                        out + (top + begin) * out_step + 4 * PANEL * panel, out_step,
                    )  # fmt: skip
                    factors = grouping + row_at(stats, begin)
                    if in_integers:
                        operands = row_at(digits, begin) + rest
                        integer_tile.integer_tile(number, end - begin, panels, operands, factors)
                    else:
                        floats = x + (top + begin) * x_step, x_step
                        quantized_tile.quantized_tile(
                            number, end - begin, panels, floats + rest, factors
                        )
        return 1

    return compile_routine(fill, f"{'integers' if in_integers else 'quantized'}{number}")

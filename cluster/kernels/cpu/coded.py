"""Quantized weights, packed into panels with their scales and zero points beside them."""

from functools import cache
from typing import Any

import numpy as np
import torch

from cluster.coding import Coded, Kind, Scheme
from cluster.kernels.cpu import tile
from cluster.kernels.cpu.coded_tile import (
    KINDS,
    MOST_PANELS,
    ZERO_KIND,
    code_line_bytes,
    coded_tile,
)
from cluster.kernels.cpu.matmul import PackedMatrix, Panels, padded
from cluster.kernels.cpu.memory import Arena
from cluster.kernels.cpu.routine import compile_routine
from cluster.kernels.cpu.simd import LANES
from cluster.kernels.cpu.tile import PANEL, TILE_ROWS

_ROW_BLOCK = 8 * TILE_ROWS
_ZERO_LINE = tile.line_bytes(ZERO_KIND)


class CodedMatrix(Panels):
    def __init__(self, columns: int, depth: int, scheme: Scheme, arena: Arena) -> None:
        self.columns, self.depth, self._scheme = columns, depth, scheme
        shape = padded(columns) // PANEL, depth, PANEL * scheme.bits // 8
        self._lines = torch.from_numpy(arena.zeros(shape, np.uint8))
        groups = scheme.groups(depth)
        self._scales = PackedMatrix(columns, groups, scheme.scale_dtype, arena)
        self._zeros = (
            PackedMatrix(columns, groups, torch.float16, arena) if scheme.has_zeros else None
        )
        self.nbytes = sum(
            p.nbytes for p in (self._lines, self._scales, self._zeros) if p is not None
        )

    def write(self, piece: Coded, column: int = 0, depth: int = 0) -> None:
        codes = torch.nn.functional.pad(piece.codes, (0, 0, 0, -len(piece.codes) % PANEL))
        codes = codes.unflatten(0, (-1, PANEL))
        if self._scheme.bits == 4:
            codes = codes[:, :LANES] | codes[:, LANES:] << 4
        panels = slice(column // PANEL, column // PANEL + len(codes))
        self._lines[panels, depth : depth + codes.shape[2]] = codes.transpose(1, 2)
        self._scales.write(piece.scales, column, depth // self._scheme.group)
        if self._zeros and piece.zeros is not None:
            self._zeros.write(piece.zeros, column, depth // self._scheme.group)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        flat = ids.flatten()
        codes = self._lines[flat // PANEL, :, flat % self._lines.shape[2]]
        if self._scheme.bits == 4:
            codes = torch.where((flat % PANEL < LANES)[:, None], codes & 15, codes >> 4)
        zeros = self._zeros.lookup(flat) if self._zeros else None
        rows = Coded(codes, self._scales.lookup(flat), zeros).widened(self._scheme)
        return rows.reshape(*ids.shape, self.depth).contiguous()

    def fields(self) -> dict[str, int]:
        return {
            "routine": routine(self._scheme.kind).address,
            "weights": self._lines.data_ptr(),
            "scales": self._scales.address,
            "zeros": self._zeros.address if self._zeros else 0,
            "group": self._scheme.group,
            "scale_kind": self._scales.kind,
        }


@cache
def routine(kind: Kind) -> Any:
    number, line = KINDS.index(kind), code_line_bytes(kind)

    def fill(
        matrix: Any, rows: int, first: int, last: int, x: int, x_step: int,
        out: int, out_step: int, totals: int, totals_step: int,
    ) -> None:  # fmt: skip
        depth, groups = matrix.depth, -(-matrix.depth // matrix.group)
        scale_line = PANEL * (4 if matrix.scale_kind == tile.FLOAT32 else 2)
        blocks = -(-rows // _ROW_BLOCK)
        for block in range(blocks):
            top = rows * block // blocks
            height = rows * (block + 1) // blocks - top
            tiles = -(-height // TILE_ROWS)
            spread = -(-(last - first) // MOST_PANELS[min(height, TILE_ROWS)])
            for panel in range(first, first + spread):
                for index in range(tiles):
                    begin, end = top + height * index // tiles, top + height * (index + 1) // tiles
                    operands = (
                        x + begin * x_step, x_step, matrix.weights + panel * line * depth, line,
                        depth, spread, out + begin * out_step + 4 * PANEL * panel, out_step,
                    )  # fmt: skip
                    zeros = matrix.zeros + panel * groups * _ZERO_LINE if matrix.zeros else 0
                    factors = (
                        matrix.group, matrix.scales + panel * groups * scale_line,
                        matrix.scale_kind, zeros, totals + begin * totals_step, totals_step,
                    )  # fmt: skip
                    coded_tile(number, end - begin, -(-(last - panel) // spread), operands, factors)

    return compile_routine(fill, kind)

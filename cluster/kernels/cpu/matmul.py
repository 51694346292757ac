"""Matrix products over weights that were packed once into panels."""

from typing import Any

import numpy as np
import torch
from numba import prange

from cluster.kernels.cpu import simd, tile
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.memory import Arena
from cluster.kernels.cpu.simd import LANES
from cluster.kernels.cpu.tile import (
    BULK_PANELS,
    BULK_ROWS,
    PANEL,
    TILE_ROWS,
    WIDE_PANELS,
    WIDE_ROWS,
)

# What a kernel knows of a matrix. `weights` and `bias` are addresses; no bias is 0.
MATRIX = np.dtype([(name, np.int64) for name in ("weights", "bias", "kind", "panels", "depth")])

_KINDS = {torch.bfloat16: tile.BFLOAT16, torch.float16: tile.FLOAT16, torch.float32: tile.FLOAT32}
_ROW_BLOCK = 72  # These rows stay in the cache while the panels stream past.
_PREFETCH_BYTES = 2048


def padded(columns: int) -> int:
    return columns + -columns % PANEL


class PackedMatrix:
    """The weight of a linear layer or an embedding, `[columns, depth]` before packing."""

    def __init__(self, columns: int, depth: int, dtype: torch.dtype, arena: Arena) -> None:
        if dtype == torch.float16 and not simd.WIDENS_FLOAT16:
            dtype = torch.float32
        self.columns, self.depth = columns, depth
        panels = padded(columns) // PANEL
        memory = arena.zeros((panels, depth, PANEL * dtype.itemsize), np.uint8)
        lines = torch.from_numpy(memory).view(dtype)
        self.nbytes = memory.nbytes
        # The same memory as [panel, half, lane, depth], the order of the original's rows.
        if dtype == torch.bfloat16:
            self._by_column = lines.view(panels, depth, LANES, 2).permute(0, 3, 2, 1)
        else:
            self._by_column = lines.view(panels, depth, 2, LANES).permute(0, 2, 3, 1)
        self._record = (memory.ctypes.data, 0, _KINDS[dtype], panels, depth)

    def write(self, piece: torch.Tensor, column: int = 0, depth: int = 0) -> None:
        """Pack `piece` as `weight[column:, depth:]`. `column` must begin a panel."""
        if short := -len(piece) % PANEL:
            piece = torch.nn.functional.pad(piece, (0, 0, 0, short))
        panels = slice(column // PANEL, (column + len(piece)) // PANEL)
        lines = slice(depth, depth + piece.shape[1])
        self._by_column[panels, :, :, lines] = piece.unflatten(0, (-1, 2, LANES))

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """`weight[ids]` in float32, so that a tied embedding needs no second copy."""
        return self._by_column[ids // PANEL, ids // LANES % 2, ids % LANES].float().contiguous()

    def record(self, bias: torch.Tensor | None) -> Any:
        """A `MATRIX`. It holds addresses: keep this matrix and the padded `bias` alive."""
        record = np.array([self._record], MATRIX)[0]
        if bias is not None:
            record["bias"] = bias.data_ptr()
        return record


def linear(x: torch.Tensor, matrix: Any, columns: int, threads: int) -> torch.Tensor:
    """`x @ weight.T + bias` for a `MATRIX` record."""
    rows = x.reshape(-1, x.shape[-1]).contiguous().numpy()
    if rows.dtype != np.float32 or rows.shape[1] != matrix["depth"]:
        raise ValueError(f"expected float32 rows of {matrix['depth']}, got {x.dtype} {x.shape}")
    out = torch.empty(len(rows), padded(columns))
    multiply(rows, matrix, out.numpy(), threads)
    return out[:, :columns].contiguous().view(*x.shape[:-1], columns)


@kernel()
def _multiply_panels(x: Any, matrix: Any, out: Any, first: int, last: int) -> None:
    kind, depth = matrix.kind, matrix.depth
    line = PANEL * (4 if kind == tile.FLOAT32 else 2)
    x_step, out_step, panel_bytes = x.strides[0], out.strides[0], line * depth
    blocks = -(-len(x) // _ROW_BLOCK)
    for block in range(blocks):
        top = len(x) * block // blocks
        rows, panel = len(x) * (block + 1) // blocks - top, first
        while panel < last:
            lines = matrix.weights + panel * panel_bytes
            source = np.int64(x.ctypes.data) + top * x_step
            target = np.int64(out.ctypes.data) + top * out_step + 4 * PANEL * panel
            if rows <= WIDE_ROWS and panel + WIDE_PANELS <= last:
                tile.wide_weight_tile(
                    kind, rows, source, x_step, lines, line, depth, target, out_step,
                    0, lines + _PREFETCH_BYTES, line,
                )  # fmt: skip
                panel += WIDE_PANELS
                continue
            bulk = rows > TILE_ROWS and panel + BULK_PANELS <= last
            tiles, panels = (
                -(-rows // (BULK_ROWS if bulk else TILE_ROWS)),
                BULK_PANELS if bulk else 1,
            )
            # Each tile fetches its share of the next panels, so memory is never left idle.
            share = -(-line * panels // tiles)
            ahead = lines + (panels * panel_bytes if tiles > 1 else 2 * _PREFETCH_BYTES)
            for index in range(tiles):
                begin, end = rows * index // tiles, rows * (index + 1) // tiles
                work = (
                    kind, end - begin, source + begin * x_step, x_step, lines, line, depth,
                    target + begin * out_step, out_step, 0, ahead + index * share * depth, share,
                )  # fmt: skip
                if bulk:
                    tile.bulk_weight_tile(*work)
                else:
                    tile.weight_tile(*work)
            panel += panels
    if matrix.bias:
        bias = simd.floats_at(matrix.bias)
        for row in range(len(x)):
            sums = simd.floats_at(np.int64(out.ctypes.data) + row * out_step)
            for i in range(first * PANEL, last * PANEL, LANES):
                simd.store(sums, i, simd.load(sums, i) + simd.load(bias, i))


@kernel(parallel=True)
def multiply(x: Any, matrix: Any, out: Any, threads: int) -> None:
    """Fill `out`, which is padded to whole panels. Columns of `x` past the depth are unread."""
    panels = matrix.panels
    if threads == 1:
        _multiply_panels(x, matrix, out, np.int64(0), panels)
        return
    boxed = np.empty(1, MATRIX)  # Numba hands arrays to its threads, but not records.
    boxed[0] = matrix
    for thread in prange(threads):
        share = np.int64(thread) * panels
        _multiply_panels(x, boxed[0], out, share // threads, (share + panels) // threads)

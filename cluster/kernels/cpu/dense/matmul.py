"""Matrix products over weights that were packed once into panels."""

import numpy as np
import torch
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd, team, tile
from cluster.kernels.cpu.base.jit import compiled_once, helper
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.routine import (
    MATRIX,
    MATRIX_BYTES,
    address_of,
    call_routine,
    compile_routine,
    matrix_at,
)
from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.float_tile import HAS_PAIRS, PAIRS
from cluster.kernels.cpu.dense.floats import routine

KINDS = {torch.bfloat16: tile.BFLOAT16, torch.float16: tile.FLOAT16, torch.float32: tile.FLOAT32}
Rows = tuple[int, int]  # The first one's address, and their stride in bytes.
_PREPARED_ROWS = 256


def padded(columns: int) -> int:
    return columns + -columns % PANEL


class Panels:
    """The weight of a linear layer or an embedding, `[columns, depth]` before packing."""

    columns: int
    depth: int
    nbytes: int

    def fields(self) -> dict[str, int | None]:
        raise NotImplementedError

    def rows(self, ids: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """`weight[ids]` in float32, so that a tied embedding needs no second copy."""
        rows = np.ascontiguousarray(self.rows(ids.numpy().ravel()))
        return torch.from_numpy(rows.reshape(*ids.shape, self.depth))

    def record(self, bias: torch.Tensor | None) -> np.ndarray:
        """An array of one `MATRIX`. It holds addresses: keep `self` and the padded `bias` alive."""
        record = np.zeros(1, MATRIX)
        record["panels"], record["depth"] = padded(self.columns) // PANEL, self.depth
        record["bias"] = 0 if bias is None else bias.data_ptr()
        for name, value in self.fields().items():
            record[name] = value
        return record


class PackedMatrix(Panels):
    def __init__(
        self,
        columns: int,
        depth: int,
        dtype: torch.dtype,
        arena: Arena,
        passes: np.ndarray | None = None,
    ) -> None:
        """With `passes`, inputs to bfloat16 weights are rounded to that type, as `floats` says."""
        self._passes = passes if dtype == torch.bfloat16 else None
        if dtype == torch.float16 and not simd.WIDENS_FLOAT16:
            dtype = torch.float32
        self.columns, self.depth = columns, depth
        panels = padded(columns) // PANEL
        memory = arena.zeros((panels, depth, PANEL * dtype.itemsize), np.uint8)
        lines = torch.from_numpy(memory).view(dtype)
        self.nbytes = memory.nbytes
        # The same memory as [panel, half, lane, depth], the row order of the unpacked weight.
        if dtype == torch.bfloat16:
            self._by_column = lines.view(panels, depth, LANES, 2).permute(0, 3, 2, 1)
        else:
            self._by_column = lines.view(panels, depth, 2, LANES).permute(0, 2, 3, 1)
        numpy_compatible = torch.int16 if dtype == torch.bfloat16 else dtype
        self._numbers = self._by_column.view(numpy_compatible).numpy()
        self.address, self.kind = memory.ctypes.data, KINDS[dtype]

    def write(self, piece: torch.Tensor, column: int = 0, depth: int = 0) -> None:
        """Pack `piece` as `weight[column:, depth:]`. `column` must begin a panel."""
        if padding := -len(piece) % PANEL:
            piece = torch.nn.functional.pad(piece, (0, 0, 0, padding))
        panels = slice(column // PANEL, (column + len(piece)) // PANEL)
        lines = slice(depth, depth + piece.shape[1])
        self._by_column[panels, :, :, lines] = piece.unflatten(0, (-1, 2, LANES))

    def rows(self, ids: np.ndarray) -> np.ndarray:
        found = self._numbers[np.unravel_index(ids, self._numbers.shape[:3])]
        if self.kind == tile.BFLOAT16:
            return np.left_shift(found, 16, dtype=np.int32).view(np.float32)
        return found.astype(np.float32)

    def fields(self) -> dict[str, int | None]:
        passes = 0 if self._passes is None else self._passes.ctypes.data
        kind = PAIRS if passes and HAS_PAIRS and not self.depth % 2 else self.kind
        return {"routine": routine(kind).address, "weights": self.address, "passes": passes}


def linear(x: torch.Tensor, matrix: np.ndarray, columns: int, threads: int) -> torch.Tensor:
    """`x @ weight.T + bias` for a `MATRIX` record."""
    out = product(x.reshape(-1, x.shape[-1]).contiguous().numpy(), matrix, columns, threads)
    return torch.from_numpy(out).contiguous().view(*x.shape[:-1], columns)


def product(x: np.ndarray, matrix: np.ndarray, columns: int, threads: int) -> np.ndarray:
    if x.dtype != np.float32 or x.shape[1] != matrix["depth"][0]:
        raise ValueError(f"expected float32 rows of {matrix['depth'][0]}, got {x.dtype} {x.shape}")
    out = np.empty((len(x), padded(columns)), np.float32)
    multiply(np.ascontiguousarray(x), matrix, out, threads)
    return out[:, :columns]


@helper()
def fill_prepared(matrix: np.record, rows: int, first: int, last: int, x: Rows, out: Rows) -> bool:
    """From rows as the matrix's `prepare` makes them, if it has one. False for want of memory."""
    if not call_routine(matrix.routine, matrix, (rows, first, last) + x + out):  # noqa: RUF005
        return False
    for row in range(rows * (matrix.gains != 0)):
        sums, gains = simd.floats_at(out[0] + row * out[1]), simd.floats_at(matrix.gains)
        for i in range(first * PANEL, last * PANEL, LANES):
            simd.store(sums, i, simd.load(sums, i) * simd.load(gains, i))
    for row in range(rows * (matrix.bias != 0)):
        sums, bias = simd.floats_at(out[0] + row * out[1]), simd.floats_at(matrix.bias)
        for i in range(first * PANEL, last * PANEL, LANES):
            simd.store(sums, i, simd.load(sums, i) + simd.load(bias, i))
    return True


@helper()
def fill_panels(x: np.ndarray, matrix: np.record, out: np.ndarray, first: int, last: int) -> bool:
    """From floats. False if there was no memory to work in."""
    if first == last or not len(x):
        return True
    if not matrix.prepare:
        return fill_prepared(matrix, len(x), first, last, simd.row_at(x, 0), simd.row_at(out, 0))
    blocks, is_done = -(-len(x) // _PREPARED_ROWS), True
    memory, start = simd.aligned_bytes(-(-len(x) // blocks) * matrix.row_bytes)
    prepared = start, matrix.row_bytes
    for block in range(blocks):
        top, end = team.share(len(x), block, blocks)
        sizes = end - top, np.int64(0), matrix.depth
        is_done &= call_routine(matrix.prepare, matrix, sizes + simd.row_at(x, top) + prepared) != 0
        is_done &= fill_prepared(matrix, end - top, first, last, prepared, simd.row_at(out, top))
    simd.keep(memory)
    return is_done


def _multiply(
    matrices: np.record, part: int, parts: int, count: int, rows: int, x_at: int, width: int,
    out_at: int,
) -> int:  # fmt: skip
    """This part's share of the panels of `count` matrices, whose records are consecutive."""
    (begin, end), is_done = team.share(count * matrices.panels, part, parts), True
    panels, first_at = matrices.panels, address_of(matrices)
    for index in range(begin // panels, -(-end // panels)):
        x = simd.rows_at(x_at + 4 * index * rows * width, rows, width)[0]
        out = simd.rows_at(out_at + 4 * index * rows * panels * PANEL, rows, panels * PANEL)[0]
        first, last = max(0, begin - index * panels), min(panels, end - index * panels)
        is_done &= fill_panels(x, matrix_at(first_at + index * MATRIX_BYTES), out, first, last)
    return is_done


@compiled_once
def products() -> CFunc:
    return compile_routine(_multiply, "products")


def multiply(x: np.ndarray, matrices: np.ndarray, out: np.ndarray, threads: int) -> None:
    """`x` and `out` have rows for each of `matrices`, which are records of one shape.

    `out` is padded to whole panels. Columns of `x` past the depth are unread.
    """
    sizes = len(matrices), x.shape[-2], x.ctypes.data, x.shape[-1], out.ctypes.data
    team.run(products(), matrices, threads, *sizes)

"""Quantized weights on a GPU, and how their matmul is split among Triton programs."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch

from cluster.kernels.gpu import quantized_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.quantization import QuantizedWeight, Scheme

_MIN_SPAN = 16  # The smallest depth of a tensor-core matmul.
_MIN_SPLIT = 256  # A shorter split of the depth would move more partial sums than weights.
WIDTH = 512  # Elements per program, in the kernels that only add or copy.


class Tile(NamedTuple):
    """A launch config of the matmul. Fixed, because a CUDA graph cannot capture an autotuner."""

    rows: int
    lanes: int
    step: int
    warps: int
    programs: int  # The depth is split to make up to this many, which fill a large GPU.


FEW = Tile(rows=16, lanes=64, step=128, warps=4, programs=512)
SOME = Tile(rows=64, lanes=64, step=128, warps=4, programs=256)
MANY = Tile(rows=128, lanes=128, step=64, warps=8, programs=128)
TILES = FEW, SOME, MANY


def canonical_scheme(scheme: Scheme, depth: int) -> Scheme:
    """Give all per-channel schemes one group size, so they share kernels whatever their depth."""
    return scheme._replace(group=1 << 30) if scheme.group >= depth else scheme


@cache
def constants(scheme: Scheme, dtype: torch.dtype, tile: Tile) -> dict[str, Any]:
    step = 32 if dtype == torch.float32 else tile.step  # Without tensor cores, registers run out.
    span = math.gcd(step, scheme.group)
    within_group = span >= _MIN_SPAN
    if not within_group:  # Per-weight scales and zero points take shared memory too.
        step = span = _MIN_SPAN if tile == MANY else 32
    return {
        "KIND": scheme.kind,
        "PACK": 8 // scheme.bits,
        "GROUP": scheme.group,
        "ROWS": tile.rows,
        "LANES": tile.lanes,
        "STEP": step,
        "SPAN": span,
        # With few rows, scaling the sums is less work than scaling the weights.
        "SCALE_SUMS": within_group and tile != MANY,
        "WIDEN": must_widen(dtype),
    }


class DeviceQuantizedMatrix:
    """The weight of a linear layer or an embedding, `[columns, depth]`, which stays packed."""

    def __init__(
        self, columns: int, depth: int, scheme: Scheme, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._columns, self._depth, self._dtype = columns, depth, dtype
        self._scheme = canonical_scheme(scheme, depth)
        self._pack = 8 // scheme.bits
        lanes, groups = _tiles(columns, self._pack), scheme.groups(depth)
        self._codes = torch.empty(lanes, depth, dtype=torch.uint8, device=device)
        # A program reads one group's scales for many columns, so those are contiguous.
        self._scales = torch.empty(groups, columns, dtype=scheme.scale_dtype, device=device)
        self._zeros = None
        if scheme.has_zeros:
            self._zeros = torch.empty_like(self._scales, dtype=torch.float16)
        self.nbytes = sum(
            t.nbytes for t in (self._codes, self._scales, self._zeros) if t is not None
        )

    def write(self, piece: QuantizedWeight, column: int = 0, depth: int = 0) -> None:
        """Copy `piece` to `weight[column:, depth:]`."""
        codes = piece.codes
        if self._pack == 2:
            codes = codes[::2].clone()
            codes[: len(piece.codes) // 2] |= piece.codes[1::2] << 4
        _place(self._codes, codes, column // self._pack, depth)
        group = depth // self._scheme.group
        _place(self._scales, piece.scales.T, group, column)
        if self._zeros is not None:
            assert piece.zeros is not None
            _place(self._zeros, piece.zeros.T, group, column)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        out = self._codes.new_empty(*ids.shape, self._depth, dtype=self._dtype)
        with torch.cuda.device_of(out):  # Triton launches on the current device.
            quantized_kernel.look_up[ids.numel(), _tiles(self._depth, WIDTH)](
                ids.contiguous(), self._codes, self._scales, self._zeros, out, self._columns,
                self._depth, self._scheme.kind, self._pack, self._scheme.group, WIDTH,
            )  # fmt: skip
        return out

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x @ weight.T + bias`, summed in float32."""
        columns, depth = self._columns, self._depth
        if x.shape[-1] != depth:  # The kernel would read past its end.
            raise ValueError(f"a matrix of depth {depth} cannot multiply {tuple(x.shape)}")
        x, bias = x.to(self._dtype).contiguous(), None if bias is None else bias.contiguous()
        out, rows = x.new_empty(*x.shape[:-1], columns), x.numel() // depth
        if not rows:
            return out
        tile = FEW if rows <= FEW.rows else SOME if rows <= SOME.rows else MANY
        fixed = constants(self._scheme, self._dtype, tile)
        programs = _tiles(rows, tile.rows) * _tiles(len(self._codes), tile.lanes)
        splits = max(1, min(tile.programs // programs, depth // _MIN_SPLIT))
        steps = _tiles(depth, splits * fixed["STEP"])
        splits = _tiles(depth, steps * fixed["STEP"])  # Rounding up may have left empty splits.
        partials = x.new_empty(splits * rows * columns if splits > 1 else 1, dtype=torch.float32)
        with torch.cuda.device_of(out):
            quantized_kernel.multiply[programs, splits](
                x, self._codes, self._scales, self._zeros, bias, out, partials,
                rows, columns, depth, steps, **fixed, num_warps=tile.warps,
            )  # fmt: skip
            if splits > 1:
                size = out.numel()
                quantized_kernel.add_partials[(_tiles(size, WIDTH),)](
                    partials, out, size, splits, WIDTH
                )
        return out


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def _place(target: torch.Tensor, piece: torch.Tensor, top: int, left: int) -> None:
    target[top : top + len(piece), left : left + piece.shape[1]] = piece

"""Quantized weights on a GPU, and how their matmul is split among Triton programs."""

import copy
import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import torch

from cluster.kernels.gpu import quantized_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.quantization import QuantizedWeight, Scheme

_MIN_SPAN = 16  # The smallest depth of a tensor-core matmul.
_MIN_SPLIT = 256  # A shorter split of the depth would move more partial sums than weights.
# With more rows, arithmetic sets the time, and torch's 16-bit product is the best at that.
MOST_PACKED_ROWS = 256
_WIDENED_WEIGHTS = 1 << 27  # At once, which bounds the memory that this takes.
_WIDEN_TILE = 16, 128


class Tile(NamedTuple):
    """A launch config of the matmul. Fixed, because a CUDA graph cannot capture an autotuner."""

    rows: int
    lanes: int
    step: int
    warps: int
    stages: int
    programs: int  # The depth is split to make up to this many, which fill a large GPU.


FEW = Tile(rows=16, lanes=64, step=128, warps=4, stages=3, programs=512)
SOME = Tile(
    rows=64, lanes=64, step=64, warps=4, stages=3, programs=256
)  # A longer step would spill.


def canonical_scheme(scheme: Scheme, depth: int) -> Scheme:
    """Give all per-channel schemes one group size, so they share kernels whatever their depth."""
    return scheme._replace(group=1 << 30) if scheme.group >= depth else scheme


@cache
def constants(scheme: Scheme, dtype: torch.dtype, tile: Tile) -> dict[str, Any]:
    step = 32 if dtype == torch.float32 else tile.step  # Without tensor cores, registers run out.
    if scheme.has_mins and scheme.group == _MIN_SPAN:
        step = min(step, SOME.step)  # More groups' scales and mins would spill registers.
    span = math.gcd(step, scheme.group)
    if span < _MIN_SPAN:  # Per-weight scales and zero points take shared memory too.
        step = span = _MIN_SPAN
    return {
        "KIND": scheme.kind,
        "PACK": 8 // scheme.bits,
        "GROUP": scheme.group,
        "MINS": scheme.has_mins,
        "ROWS": tile.rows,
        "LANES": tile.lanes,
        "STEP": step,
        "SPAN": span,
        "WIDEN": must_widen(dtype),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


class DeviceQuantizedMatrix:
    """The weight of a linear layer or an embedding, `[columns, depth]`, which stays packed."""

    def __init__(
        self, columns: int, depth: int, scheme: Scheme, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.columns, self.depth, self.dtype = columns, depth, dtype
        self.scheme = canonical_scheme(scheme, depth)
        self._pack = 8 // scheme.bits
        lanes, groups = _tiles(columns, self._pack), scheme.scale_count(depth)
        self.codes = torch.empty(lanes, depth, dtype=torch.uint8, device=device)
        # A program reads one group's scales for many columns, so those are contiguous.
        self.scales = torch.empty(groups, columns, dtype=scheme.scale_dtype, device=device)
        self.zeros = torch.empty_like(self.scales) if scheme.has_mins else None
        if scheme.has_zeros:
            self.zeros = torch.empty_like(self.scales, dtype=torch.float16)
        self.nbytes = sum(t.nbytes for t in (self.codes, self.scales, self.zeros) if t is not None)
        self._arrivals = torch.zeros(
            max(FEW.programs, SOME.programs), dtype=torch.int32, device=device
        )
        self._whole: Self | None = None

    @property
    def form(self) -> Hashable:
        """Matrices of one form can be joined. One that ends within a byte can join no other."""
        return self if self.columns % self._pack else (self.depth, self.dtype, self.scheme)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """As `DeviceMatrix.join`."""
        if whole := parts[0]._whole:
            return whole
        whole = copy.copy(parts[0])
        whole.columns = sum(part.columns for part in parts)
        for name, axis in ("codes", 0), ("scales", 1), ("zeros", 1):
            if (tensors := [getattr(part, name) for part in parts])[0] is not None:
                setattr(whole, name, joined := torch.cat(tensors, axis))
                views = joined.split([tensor.shape[axis] for tensor in tensors], axis)
                for part, view in zip(parts, views, strict=True):
                    setattr(part, name, view)
        for part in parts:
            part._whole = whole
        return whole

    def write(self, piece: QuantizedWeight, column: int = 0, depth: int = 0) -> None:
        """Copy `piece` to `weight[column:, depth:]`."""
        codes = piece.codes
        if self._pack == 2:
            codes = codes[::2].clone()
            codes[: len(piece.codes) // 2] |= piece.codes[1::2] << 4
        _place(self.codes, codes, column // self._pack, depth)
        group = depth // self.scheme.group
        _place(self.scales, piece.whole_scales().T, group, column)
        if self.zeros is not None:
            offsets = piece.mins if self.scheme.has_mins else piece.zeros
            assert offsets is not None
            _place(self.zeros, offsets.T, group, column)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return self._widened(ids.contiguous(), 0, ids.numel()).view(*ids.shape, self.depth)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x @ weight.T + bias`, summed in float32."""
        columns, depth = self.columns, self.depth
        if x.shape[-1] != depth:  # The kernel would read past its end.
            raise ValueError(f"a matrix of depth {depth} cannot multiply {tuple(x.shape)}")
        x, bias = x.to(self.dtype).contiguous(), None if bias is None else bias.contiguous()
        if (rows := x.numel() // depth) > MOST_PACKED_ROWS:
            return self._multiply_widened(x, bias)
        out = x.new_empty(*x.shape[:-1], columns)
        if not rows:
            return out
        tile = FEW if rows <= FEW.rows else SOME
        fixed = constants(self.scheme, self.dtype, tile)
        programs = _tiles(rows, tile.rows) * _tiles(len(self.codes), tile.lanes)
        splits = max(1, min(tile.programs // programs, depth // _MIN_SPLIT))
        steps = _tiles(depth, splits * fixed["STEP"])
        splits = _tiles(depth, steps * fixed["STEP"])  # Rounding up may have left empty splits.
        partials = x.new_empty(splits * rows * columns if splits > 1 else 1, dtype=torch.float32)
        with torch.cuda.device_of(out):  # Triton launches on the current device.
            quantized_kernel.multiply[programs, splits](
                x, self.codes, self.scales, self.zeros, bias, out, partials, self._arrivals,
                rows, columns, depth, self.scales.stride(0), steps, **fixed,
            )  # fmt: skip
        return out

    def _multiply_widened(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        step = max(1, _WIDENED_WEIGHTS // self.depth)
        parts = [
            torch.nn.functional.linear(
                x,
                self._widened(None, first, min(step, self.columns - first)),
                None if bias is None else bias[first : first + step],
            )
            for first in range(0, self.columns, step)
        ]
        return torch.cat(parts, -1) if parts[1:] else parts[0]

    def _widened(self, ids: torch.Tensor | None, first: int, count: int) -> torch.Tensor:
        """The columns with these `ids`, or else those from `first` on."""
        out = self.codes.new_empty(count, self.depth, dtype=self.dtype)
        grid = _tiles(count, _WIDEN_TILE[0]), _tiles(self.depth, _WIDEN_TILE[1])
        with torch.cuda.device_of(out):
            quantized_kernel.widen_columns[grid](
                ids, self.codes, self.scales, self.zeros, out, first, count, self.columns,
                self.depth, self.scales.stride(0), self.scheme.kind, self._pack, self.scheme.group,
                self.scheme.has_mins, *_WIDEN_TILE,
            )  # fmt: skip
        return out


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def _place(target: torch.Tensor, piece: torch.Tensor, top: int, left: int) -> None:
    target[top : top + len(piece), left : left + piece.shape[1]] = piece

"""Quantized weights on a GPU, and how their matmul is split among Triton programs."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from cluster.codecs.base import Codec
from cluster.codecs.gpu import jitted
from cluster.codecs.planes import Planes
from cluster.kernels.gpu import quantized_kernel
from cluster.kernels.gpu.interpreter import must_widen
from cluster.kernels.gpu.matmul import Joinable
from cluster.kernels.gpu.repack import repacked
from cluster.quantization import BLOCK, Blocks, Coding, Piece, Scheme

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
# A longer step would spill.
SOME = Tile(rows=64, lanes=64, step=64, warps=4, stages=3, programs=256)


class Form:
    """What a kernel is compiled for. With no scheme, the weights are floats."""

    def __init__(self, scheme: Scheme | None, dtype: torch.dtype, tile: Tile) -> None:
        self.rows, self.lanes, self.widens = tile.rows, tile.lanes, must_widen(dtype)
        self.step = tile.step  # The depth that is loaded at once.
        if dtype == torch.float32:  # Without tensor cores, registers run out.
            self.step = 32 if scheme else 16
        self.pack = self.size = self.per = 1
        # Left to itself, the assembler spills a few registers of these to fit one more program.
        is_busy = scheme and (isinstance(scheme.codec, Planes) or scheme.scale_dtype == torch.uint8)
        is_busy = is_busy or (scheme and scheme.is_nested and tile.rows > FEW.rows)
        self.registers = 255 if is_busy else None
        if not scheme:
            return
        codec, self.group, self.has_mins = scheme.codec, scheme.group, scheme.has_mins
        self.codec, self.fetch, self.values = (
            codec,
            jitted(codec.gpu_bytes),
            jitted(codec.gpu_values),
        )
        self.block_rows = scheme.scale_count(BLOCK)  # Of nested scales.
        self.has_nibbles, self.is_odd = (
            scheme.coding.has_nibbles,
            scheme.coding == Coding.ODD_NIBBLES,
        )
        self.is_e8m0 = scheme.coding == Coding.E8M0
        # A lane has `pack` columns, in `size` bytes for each `per` of the depth.
        self.pack = codec.columns
        self.size, self.per = (codec.columns * codec.bits / 8).as_integer_ratio()
        # More groups' factors would spill registers. More planes' words would fill shared memory.
        if (self.has_mins and self.group == _MIN_SPAN) or isinstance(codec, Planes):
            self.step = min(self.step, SOME.step)
        self.span = math.gcd(self.step, self.group)  # The depth that is multiplied at once.
        if self.span < _MIN_SPAN:  # Per-weight scales and zero points take shared memory too.
            self.step = self.span = _MIN_SPAN
        # A span within one group has one scale. With few rows it is cheapest to apply that to the
        # sums. With more, the second set of sums would spill registers.
        self.scales_sums = self.group % self.span == 0 and self.rows <= 16

    def __repr__(self) -> str:
        """Triton names a compiled kernel by this, so it must cover the codec's source."""
        return repr([getattr(field, "cache_key", field) for field in vars(self).values()])


form_of = cache(Form)


@cache
def _table(codec: Codec, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(codec.table).to(device)


class DeviceQuantizedMatrix(Joinable):
    """The weight of a linear layer or an embedding, `[columns, depth]`, which stays packed."""

    _AXES = ("codes", 0), ("scales", 1), ("zeros", 1), ("gains", 0)

    def __init__(
        self, columns: int, depth: int, scheme: Scheme, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.columns, self.depth, self.dtype = columns, depth, dtype
        # With one group size, per-channel schemes share kernels whatever their depth.
        self.scheme = scheme._replace(group=1 << 30) if scheme.group >= depth else scheme
        self._pack, self.table = scheme.codec.columns, _table(scheme.codec, device)
        lanes, groups = _tiles(columns, self._pack), scheme.scale_count(depth)
        size = lanes, scheme.codec.lane_bytes(depth)
        self.codes = torch.empty(size, dtype=torch.uint8, device=device)
        # A program reads one group's scales for many columns, so those are contiguous.
        self.scales = torch.empty(groups, columns, dtype=scheme.scale_dtype, device=device)
        self.zeros = torch.empty_like(self.scales) if scheme.has_mins else None
        if scheme.has_zeros:
            self.zeros = torch.empty_like(self.scales, dtype=torch.float16)
        self.gains = None
        if scheme.has_gains:
            self.gains = torch.empty(columns, dtype=torch.float32, device=device)
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors if tensor is not None)
        self._arrivals = self.codes.new_zeros(max(FEW.programs, SOME.programs), dtype=torch.int32)

    @property
    def tensors(self) -> list[torch.Tensor | None]:
        return [self.codes, self.scales, self.zeros, self.gains]

    @property
    def form(self) -> Hashable:
        """Matrices of one form can be joined. One that ends within a byte can join no other."""
        return self if self.columns % self._pack else (self.depth, self.dtype, self.scheme)

    def write(self, piece: Piece, column: int = 0, depth: int = 0) -> None:
        """Copy `piece` to `weight[column:, depth:]`."""
        factors: Sequence[torch.Tensor | None]
        if isinstance(piece, Blocks) and (arrays := repacked(piece, self.codes.device)):
            lanes, *factors = arrays
            if self._pack > 1:  # Each column's codes are still apart.
                lanes = self._lanes(lanes)
        else:
            piece = piece.unpacked()
            lanes = self._lanes(piece.codes)
            factors = [piece.scales, piece.mins if self.scheme.has_mins else piece.zeros]
        _place(self.codes, lanes, column // self._pack, self.scheme.codec.lane_bytes(depth))
        for held, own in zip((self.scales, self.zeros), factors, strict=False):
            if held is not None:
                assert own is not None
                _place(held, own.T, depth // self.scheme.group, column)
        if self.gains is not None and piece.gains is not None:
            self.gains[column : column + len(piece.gains)] = piece.gains

    def _lanes(self, codes: torch.Tensor) -> torch.Tensor:
        if padding := -len(codes) % self._pack:
            codes = torch.nn.functional.pad(codes, (0, 0, 0, padding))
        return self.scheme.codec.pack(*codes.unflatten(0, (-1, self._pack)).unbind(1))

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
        form = form_of(self.scheme, self.dtype, tile)
        programs = _tiles(rows, tile.rows) * _tiles(len(self.codes), tile.lanes)
        splits = max(1, min(tile.programs // programs, depth // _MIN_SPLIT))
        steps = _tiles(depth, splits * form.step)
        splits = _tiles(depth, steps * form.step)  # Rounding up may have left empty splits.
        partials = x.new_empty(splits * rows * columns if splits > 1 else 1, dtype=torch.float32)
        with torch.cuda.device_of(out):  # Triton launches on the current device.
            quantized_kernel.multiply[programs, splits](
                x, self.codes, self.table, self.scales, self.zeros, self.gains, bias, out,
                partials, self._arrivals, rows, columns, depth, self.scales.stride(0), steps, form,
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=form.registers,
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
                ids, self.codes, self.table, self.scales, self.zeros, self.gains, out, first,
                count, self.columns, self.depth, self.scales.stride(0),
                form_of(self.scheme, self.dtype, FEW), *_WIDEN_TILE,
            )  # fmt: skip
        return out


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def _place(target: torch.Tensor, piece: torch.Tensor, top: int, left: int) -> None:
    target[top : top + len(piece), left : left + piece.shape[1]] = piece

"""One matrix of every expert of a layer, stacked, and multiplied as one grouped product."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from cluster.errors import ModelError
from cluster.kernels.gpu import experts_kernel, quantized
from cluster.kernels.gpu.interpreter import must_widen
from cluster.kernels.gpu.matmul import DeviceMatrix
from cluster.kernels.gpu.quantized import DeviceQuantizedMatrix, Tile

_WIDTH = 512  # Values for each program, in the kernels that do not multiply.
# By the rows of a tile. The depth is never split, since the experts fill a GPU.
FLOAT_TILES = {16: Tile(16, 64, 128, 4, 3, 0), 64: Tile(64, 128, 64, 4, 3, 0)}
QUANTIZED_TILES = {16: Tile(16, 64, 128, 4, 3, 0), 64: Tile(64, 64, 64, 4, 3, 0)}


class Routes(NamedTuple):
    """A batch's pairs by expert, as `experts_kernel` describes them."""

    choices: torch.Tensor
    order: torch.Tensor
    tiles: torch.Tensor
    rows: int  # The most pairs in a tile.


class DeviceExperts:
    """Launch sizes depend only on the number of tokens, so a CUDA graph suits any routing."""

    def __init__(self, count: int, biases: torch.Tensor | None) -> None:
        self._count, self._biases = count, None if biases is None else biases.contiguous()
        self._tensors: list[Any] = []  # Weights or codes, scales, and zero points.
        self._inputs: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (*self._tensors, self._inputs) if t is not None)

    def write(
        self, expert: int, matrix: DeviceMatrix | DeviceQuantizedMatrix, inputs: torch.Tensor | None
    ) -> None:
        """Copy in one expert. `inputs` permutes its input first, and may pad it with a zero."""
        if isinstance(matrix, DeviceMatrix):
            tensors, scheme, dtype = [matrix.weight, None, None], None, matrix.weight.dtype
        else:
            tensors = [matrix.codes, matrix.scales, matrix.zeros]
            scheme, dtype = matrix.scheme, matrix.dtype
        weights: Any = tensors[0]
        form: Hashable = scheme, weights.shape
        if not self._tensors:
            self._form, self._scheme, self._dtype = form, scheme, dtype
            self._columns, self._depth = matrix.columns, weights.shape[1]
            self._tensors = [
                t if t is None else t.new_empty(self._count, *t.shape) for t in tensors
            ]
        if form != self._form:
            raise ModelError(
                f"expert {expert} is not quantized as expert 0 is, and a GPU multiplies a layer's "
                "experts as one"
            )
        for stack, tensor in zip(self._tensors, tensors, strict=True):
            if tensor is not None:
                stack[expert] = tensor
        if inputs is not None:
            if self._inputs is None:
                in_order = torch.arange(self._depth, dtype=inputs.dtype, device=inputs.device)
                self._inputs = in_order.repeat(self._count, 1)
            self._inputs[expert] = inputs

    def route(self, choices: torch.Tensor) -> Routes:
        choices, pairs = choices.contiguous().view(-1), choices.numel()
        rows = min(FLOAT_TILES) if pairs <= min(FLOAT_TILES) * self._count else max(FLOAT_TILES)
        order = choices.new_empty(pairs, dtype=torch.int32)
        tiles = order.new_empty(pairs // rows + min(self._count, pairs), 3)
        with torch.cuda.device_of(order):  # Triton launches on the current device.
            experts_kernel.sort_pairs[(self._count,)](choices, order, tiles, pairs, rows, _WIDTH)
        return Routes(choices, order, tiles, rows)

    def multiply(self, x: torch.Tensor, routes: Routes) -> torch.Tensor:
        pairs = len(routes.order)
        tile = (QUANTIZED_TILES if self._scheme else FLOAT_TILES)[routes.rows]
        if self._inputs is not None:
            x = torch.nn.functional.pad(x, (0, 1)).repeat_interleave(pairs // len(x), 0)
            x = x.gather(1, self._inputs[routes.choices].long())
        if x.shape[1] != self._depth:  # The kernel would read past its end.
            raise ValueError(f"experts of depth {self._depth} cannot multiply {tuple(x.shape)}")
        if self._scheme:
            fixed = quantized.constants(self._scheme, self._dtype, tile)
        else:
            fixed = _float_constants(self._dtype, tile)
        x = x.to(self._dtype).contiguous()
        out = x.new_empty(pairs, self._columns)
        grid = -(-self._tensors[0].shape[1] // tile.lanes), len(routes.tiles)
        with torch.cuda.device_of(out):
            experts_kernel.multiply[grid](
                x, *self._tensors, self._biases, out, routes.order, routes.tiles,
                pairs // len(x), self._columns, self._depth, **fixed,
            )  # fmt: skip
        return out

    def combine(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tokens, chosen = weights.shape
        out = rows.new_empty(tokens, rows.shape[1])
        with torch.cuda.device_of(out):
            experts_kernel.combine[(-(-out.numel() // _WIDTH),)](
                rows.contiguous(), weights.contiguous(), out, *out.shape, chosen, _WIDTH
            )
        return out


def _float_constants(dtype: torch.dtype, tile: Tile) -> dict[str, Any]:
    step = 16 if dtype == torch.float32 else tile.step  # Without tensor cores, registers run out.
    sizes = {"ROWS": tile.rows, "LANES": tile.lanes, "STEP": step, "SPAN": step}
    options = {"WIDEN": must_widen(dtype), "num_warps": tile.warps, "num_stages": tile.stages}
    return {"KIND": "float", "PACK": 1, "GROUP": 1, "MINS": False, **sizes, **options}

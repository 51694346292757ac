"""One matrix of every expert of a layer, stacked, and multiplied as one grouped product."""

from typing import NamedTuple

import torch

from cluster.errors import ModelError
from cluster.kernels.gpu import experts_kernel, quantized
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
        self._tensors: list[torch.Tensor | None] = []  # Weights, or a quantized matrix's `tensors`.
        self._inputs: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (*self._tensors, self._inputs) if t is not None)

    def write(
        self, expert: int, matrix: DeviceMatrix | DeviceQuantizedMatrix, inputs: torch.Tensor | None
    ) -> None:
        """Copy in one expert. `inputs` permutes its input first, and may pad it with a zero."""
        tensors: list[torch.Tensor | None]
        if isinstance(matrix, DeviceMatrix):
            tensors, scheme, table = [matrix.weight, None, None, None], None, None
        else:
            tensors, scheme, table = matrix.tensors, matrix.scheme, matrix.table
        form = scheme, matrix.columns, matrix.depth
        if not self._tensors:
            self._form, self._dtype, self._table = form, matrix.dtype, table
            self._scheme, self._columns, self._depth = form
            self._tensors = [
                t if t is None else t.new_empty(self._count, *t.shape) for t in tensors
            ]
        if form != self._form:
            raise ModelError(
                f"expert {expert} is not quantized as expert 0 is, and a GPU multiplies a layer's "
                "experts as one"
            )
        for stack, tensor in zip(self._tensors, tensors, strict=True):
            if stack is not None and tensor is not None:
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
        form = quantized.form_of(self._scheme, self._dtype, tile)
        x = x.to(self._dtype).contiguous()
        out = x.new_empty(pairs, self._columns)
        grid = -(-self._columns // (tile.lanes * form.pack)), len(routes.tiles)
        weights, scales, zeros, gains = self._tensors
        with torch.cuda.device_of(out):
            experts_kernel.multiply[grid](
                x, weights, self._table, scales, zeros, gains, self._biases, out, routes.order,
                routes.tiles, pairs // len(x), self._columns, self._depth,
                0 if scales is None else scales.shape[1], form,
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=form.registers,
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

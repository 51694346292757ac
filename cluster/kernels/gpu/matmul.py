"""Weights on a device, for torch's own matrix product."""

import copy
from collections.abc import Hashable, Sequence
from typing import Self

import torch


class DeviceMatrix:
    """The weight of a linear layer or an embedding, `[columns, depth]`."""

    def __init__(self, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> None:
        self.weight = torch.empty(columns, depth, dtype=dtype, device=device)
        self.columns, self.nbytes = columns, self.weight.nbytes
        self._whole: Self | None = None

    @property
    def form(self) -> Hashable:
        """Matrices of one form can be joined."""
        return self.weight.shape[1], self.weight.dtype

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One matrix with all their columns. They become views of it, so no memory is added.

        A second call moves nothing, since a CUDA graph may hold the addresses by then.
        """
        if whole := parts[0]._whole:
            return whole
        whole, sizes = copy.copy(parts[0]), [part.columns for part in parts]
        whole.weight, whole.columns = torch.cat([part.weight for part in parts]), sum(sizes)
        for part, view in zip(parts, whole.weight.split(sizes), strict=True):
            part.weight, part._whole = view, whole
        return whole

    def write(self, piece: torch.Tensor, column: int = 0, depth: int = 0) -> None:
        """Copy `piece` to `weight[column:, depth:]`."""
        self.weight[column : column + len(piece), depth : depth + piece.shape[1]] = piece

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self.weight)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, bias)

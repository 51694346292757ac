"""Weights on a device, for torch's own matrix product."""

import copy
from collections.abc import Hashable, Sequence
from typing import Self

import torch


class Joinable:
    _AXES: tuple[tuple[str, int], ...]  # Its tensors, and the axis of each one's columns.
    _whole: Self | None = None
    columns: int

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One matrix with all their columns. They become views of it, so no memory is added.

        A second call moves nothing, since a CUDA graph may hold the addresses by then.
        """
        if whole := parts[0]._whole:
            return whole
        whole = copy.copy(parts[0])
        whole.columns = sum(part.columns for part in parts)
        for name, axis in cls._AXES:
            if (tensors := [getattr(part, name) for part in parts])[0] is not None:
                setattr(whole, name, joined := torch.cat(tensors, axis))
                views = joined.split([tensor.shape[axis] for tensor in tensors], axis)
                for part, view in zip(parts, views, strict=True):
                    setattr(part, name, view)
                    part._whole = whole
        return whole


class DeviceMatrix(Joinable):
    """The weight of a linear layer or an embedding, `[columns, depth]`."""

    _AXES = (("weight", 0),)

    def __init__(self, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> None:
        self.weight = torch.empty(columns, depth, dtype=dtype, device=device)
        self.columns, self.depth, self.dtype = columns, depth, dtype
        self.nbytes = self.weight.nbytes

    @property
    def form(self) -> Hashable:
        """Matrices of one form can be joined."""
        return self.depth, self.dtype

    def write(self, piece: torch.Tensor, column: int = 0, depth: int = 0) -> None:
        """Copy `piece` to `weight[column:, depth:]`."""
        self.weight[column : column + len(piece), depth : depth + piece.shape[1]] = piece

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self.weight)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, bias)

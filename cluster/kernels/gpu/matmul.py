"""Weights on a device, for torch's own matrix product."""

import torch


class DeviceMatrix:
    """The weight of a linear layer or an embedding, `[columns, depth]`."""

    def __init__(self, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> None:
        self.weight = torch.empty(columns, depth, dtype=dtype, device=device)
        self.nbytes = self.weight.nbytes

    def write(self, piece: torch.Tensor, column: int = 0, depth: int = 0) -> None:
        """Copy `piece` to `weight[column:, depth:]`."""
        self.weight[column : column + len(piece), depth : depth + piece.shape[1]] = piece

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self.weight)

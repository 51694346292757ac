"""Products on a CPU: by one matrix, by a layer's experts, and by a matrix for each head."""

from typing import NamedTuple

import numpy as np
import torch

from cluster.kernels.cpu.dense import matmul
from cluster.model.backends.base import Product


class PackedProduct:
    """A linear layer's product. The fused kernel reads the same `record`."""

    def __init__(self, matrix: matmul.Panels, bias: torch.Tensor | None, threads: int) -> None:
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (0, matmul.padded(len(bias)) - len(bias)))
        self._matrix, self._bias, self._threads = matrix, bias, threads
        self._boxed = matrix.record(bias)
        self.record = self._boxed[0]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return matmul.linear(x, self._boxed, self._matrix.columns, self._threads)

    def of_rows(self, x: np.ndarray) -> np.ndarray:
        return matmul.product(x, self._boxed, self._matrix.columns, self._threads)


class Routes(NamedTuple):
    order: torch.Tensor  # The pairs, sorted by expert.
    places: torch.Tensor  # Each pair's index in `order`.
    used: list[int]
    counts: list[int]


class CpuExperts:
    """A step reads only the chosen ones."""

    def __init__(self, products: list[Product], nbytes: int) -> None:
        self.products, self.nbytes = products, nbytes

    def route(self, choices: torch.Tensor) -> Routes:
        experts, order = choices.flatten().sort(stable=True)
        used, counts = (t.tolist() for t in experts.unique_consecutive(return_counts=True))
        return Routes(order, order.argsort(), used, counts)

    def multiply(self, x: torch.Tensor, routes: Routes) -> torch.Tensor:
        rows = x[routes.order // (len(routes.order) // len(x))]
        runs = zip(routes.used, rows.split(routes.counts), strict=True)
        return torch.cat([self.products[expert](run) for expert, run in runs])[routes.places]

    def combine(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1)


class CpuGrouped:
    def __init__(self, matrices: list[matmul.Panels], threads: int) -> None:
        self._matrices, self.nbytes = matrices, sum(matrix.nbytes for matrix in matrices)
        self.records = np.concatenate([matrix.record(None) for matrix in matrices])
        self._threads = threads

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        columns, x = self._matrices[0].columns, x.transpose(0, 1).contiguous()
        out = torch.empty(*x.shape[:2], matmul.padded(columns))
        matmul.multiply(x.numpy(), self.records, out.numpy(), self._threads)
        return out[..., :columns].transpose(0, 1)

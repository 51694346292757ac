"""A layer's experts on a CPU: separate matrices, of which a step reads only the chosen ones."""

from typing import NamedTuple

import torch

from cluster.model.backends.base import Product


class Routes(NamedTuple):
    order: torch.Tensor  # The pairs, sorted by expert.
    places: torch.Tensor  # Each pair's index in `order`.
    used: list[int]
    counts: list[int]


class CpuExperts:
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

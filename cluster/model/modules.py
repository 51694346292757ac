"""Stand-ins for torch's linear layers and embeddings, over a backend's weights.

Until one is filled it gives zeros. That lets a stage run the whole model's `forward` while
holding only its own part.
"""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cluster.model.backend import Matrix, Product


class PackedLinear(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.transposed = isinstance(original, Conv1D)  # GPT-2 stores [in, out].
        self.weight, self.bias = original.weight, original.bias  # Shapes only.
        shape = self.weight.shape[::-1] if self.transposed else self.weight.shape
        self.out_features, self.in_features = shape
        self.product: Product | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.product is None:
            return x.new_zeros(*x.shape[:-1], self.out_features)
        return self.product(x)


class PackedEmbedding(nn.Embedding):
    matrix: Matrix | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.matrix is None:
            return self.weight.new_zeros(*input.shape, self.embedding_dim)
        return self.matrix.lookup(input)


def swap_modules(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                setattr(parent, name, PackedLinear(child))
            elif type(child) is nn.Embedding:
                child.__class__ = PackedEmbedding
            elif isinstance(child, nn.Embedding):
                # A subclass that scales or shifts keeps its code; only its lookup becomes ours.
                child.__class__ = type(type(child).__name__, (type(child), PackedEmbedding), {})

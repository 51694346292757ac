"""Replacements for torch's linear layers and embeddings, which use a backend's weights.

Until its weights are loaded, each returns zeros. That lets a stage run the whole model's `forward`
while holding only its own part.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeGuard

import numpy as np
import torch
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from cluster.model.backends.base import Grouped, Product

# A module returns its hidden state, alone or as the first of a tuple.
LayerOutput = torch.Tensor | tuple[torch.Tensor, *tuple[torch.Tensor | None, ...]]
Layer = Callable[..., LayerOutput]


class PackedLinear(nn.Module):
    def __init__(self, original: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.transposed = isinstance(original, Conv1D)  # GPT-2 stores [in, out].
        self.weight, self.bias = original.weight, original.bias  # Shapes only.
        shape: torch.Size = self.weight.shape[::-1] if self.transposed else self.weight.shape
        self.out_features, self.in_features = shape
        self.product: Product | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.product is None:
            return x.new_zeros(*x.shape[:-1], self.out_features)
        return self.product(x)

    def set_tracing(self, on: bool) -> None:
        """While tracing, return varied values that depend on the input row, with no weights."""
        self.product = partial(_fake_output, self.out_features) if on else None


@dataclass(frozen=True)
class GateAndUp:
    """The product of a layer whose two halves are held apart, since their types differ."""

    gate: Product
    up: Product

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.gate(x), self.up(x)], -1)


class PackedEmbedding(nn.Embedding):
    lookup: Product | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.lookup is None:
            return self.weight.new_zeros(*input.shape, self.embedding_dim)
        return self.lookup(input)

    def set_tracing(self, on: bool) -> None:
        self.lookup = (lambda ids: _fake_output(self.embedding_dim, ids[..., None])) if on else None


class GroupedWeight:
    """A module's `grouped`: its weight is multiplied as stacks of matrices, and not as one.

    `split` turns the weight into those stacks, each [groups, columns, depth].
    """

    def __init__(self, split: Callable[[torch.Tensor], list[torch.Tensor]]) -> None:
        self.split = split
        self.products: list[Grouped] = []

    def stacks(self, shape: Sequence[int]) -> list[torch.Tensor]:
        """Views of a weight of that shape, with no values."""
        return self.split(torch.empty(shape, device="meta"))


def first_rows(stack: torch.Tensor) -> range | None:
    """Where each of a stack's matrices begins in the weight, if they are runs of its rows."""
    (count, _, depth), (step, *strides) = stack.shape, stack.stride()
    first = int(stack.storage_offset()) // depth
    return (
        range(first, first + count * step // depth, step // depth)
        if strides == [depth, 1]
        else None
    )


def _group_by_blocks(module: Any) -> None:
    module.grouped = GroupedWeight(lambda weight: [weight.unflatten(0, (module.n_groups, -1))])
    module.forward = partial(_by_group, module)


def _by_group(module: Any, x: torch.Tensor) -> torch.Tensor:
    """The `forward` of a block-diagonal linear layer. `x` is [1, tokens, groups, depth]."""
    if not module.grouped.products:  # In a trace.
        return x[..., :1].sin().expand(*x.shape[:-1], module.out_features // module.n_groups)
    return module.grouped.products[0](x[0])[None]


class LayerProxy(partial[LayerOutput]):
    """Runs `work` in a layer's place. The model may still read the layer's attributes."""

    def __new__(cls, layer: nn.Module, work: Layer, *args: object) -> Self:
        proxy = super().__new__(cls, work, *args)
        vars(proxy)["_layer"] = layer
        return proxy

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)


def first_of(output: LayerOutput) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def _fake_output(width: int, x: torch.Tensor) -> torch.Tensor:
    """A nonlinear function of each row. In NumPy, so the trace spends no time tracking it."""
    rows, columns = x.numpy().astype(np.float32), np.arange(width, dtype=np.int32)
    return torch.from_numpy(np.sin(rows.take(columns % x.shape[-1], -1) + np.float32(columns % 61)))


def _is_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is a subclass that only spells the same product in another way."""
    if not isinstance(module, nn.Linear) or type(module).__init__ is not nn.Linear.__init__:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    x = 16 * torch.arange(-2, 2, dtype=torch.bfloat16).view(1, 2, 2)  # No sum is rounded.
    own = {"weight": x[0]} | ({} if module.bias is None else {"bias": 16 * x[0, 0]})
    found = functional_call(module, own, x)
    return found.dtype == x.dtype and torch.equal(found, nn.functional.linear(x, *own.values()))


def swap_modules(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D) or _is_linear(child):
                setattr(parent, name, PackedLinear(child))
            elif isinstance(child, nn.Linear) and hasattr(child, "n_groups") and child.bias is None:
                _group_by_blocks(child)
            elif type(child) is nn.Embedding:
                child.__class__ = PackedEmbedding
            elif isinstance(child, nn.Embedding):
                # A subclass that scales or shifts keeps its code; only its lookup becomes ours.
                child.__class__ = type(type(child).__name__, (type(child), PackedEmbedding), {})

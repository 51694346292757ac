"""The parallel linear layers, made differentiable and built from a rank's shard."""

from typing import Self

import torch
from torch import nn
from torch.distributed import ProcessGroup

from cluster.model.layers import parallel
from cluster.model.layers.parallel import Collective, all_gather, all_sum, scatter, unchanged

_CONJUGATES: dict[Collective, Collective] = {unchanged: all_sum, scatter: all_gather}
_CONJUGATES |= {backward: forward for forward, backward in _CONJUGATES.items()}


class _Conjugated(torch.autograd.Function):
    """Runs a collective in the forward pass, and its conjugate in the backward pass."""

    collective: Collective
    group: ProcessGroup

    @staticmethod
    def forward(
        context: "_Conjugated", x: torch.Tensor, group: ProcessGroup, collective: Collective
    ) -> torch.Tensor:
        context.group, context.collective = group, collective
        return collective(x, group)

    @staticmethod
    def backward(
        context: "_Conjugated", *gradients: torch.Tensor
    ) -> tuple[torch.Tensor, None, None]:
        conjugate = _CONJUGATES[context.collective]
        return _Conjugated.apply(gradients[0], context.group, conjugate), None, None


class ColumnParallelLinear(parallel.ColumnParallelLinear):
    _run = _Conjugated.apply

    @classmethod
    def from_shard(
        cls,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        group: ProcessGroup | None = None,
        gather_output: bool = False,
    ) -> Self:
        """`weight` is [out / ranks, in] and `bias` is [out / ranks]. Neither is copied."""
        local = _linear(weight, bias)
        local.register_parameter("bias", parallel.as_parameter(bias))
        return cls(local, group=group, gather_output=gather_output)


class RowParallelLinear(parallel.RowParallelLinear):
    _run = _Conjugated.apply

    @classmethod
    def from_shard(
        cls,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        group: ProcessGroup | None = None,
        input_is_parallel: bool = True,
    ) -> Self:
        """`weight` is [out, in / ranks] and `bias` is [out]. Neither is copied."""
        return cls(_linear(weight, bias), bias, group=group, input_is_parallel=input_is_parallel)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    """It has no bias yet: `bias` is only checked."""
    if weight.dim() != 2:
        raise ValueError(f"a weight shard has two axes, not shape {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"a weight shard of shape {list(weight.shape)} needs a bias of shape "
            f"[{len(weight)}], not {list(bias.shape)}"
        )
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.register_parameter("weight", parallel.as_parameter(weight))
    return linear

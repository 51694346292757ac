"""Linear layers whose weight is split over the ranks of a process group.

Each is built `from_shard`, or around any module that multiplies by this rank's slice.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import distributed, nn
from torch.distributed import ProcessGroup

_Operation = Callable[[torch.Tensor, ProcessGroup], torch.Tensor]


class ColumnParallelLinear(nn.Module):
    """Holds a slice of the output features and of the bias, and takes a replicated input."""

    def __init__(
        self, local: nn.Module, *, group: ProcessGroup | None = None, gather_output: bool = False
    ) -> None:
        """`local` returns this rank's output features, with its slice of the bias added."""
        super().__init__()
        self.local, self.group, self.gather_output = local, _or_default(group), gather_output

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
        _check_shard(weight, bias)
        return cls(_linear(weight, bias), group=group, gather_output=gather_output)

    @property
    def weight(self) -> Any:
        return self.local.weight

    @property
    def bias(self) -> Any:
        return self.local.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.local(_exchange(x, self.group, _copy, _sum))
        return _exchange(y, self.group, _gather, _scatter) if self.gather_output else y


class RowParallelLinear(nn.Module):
    """Holds a slice of the input features and the whole bias, and returns a replicated output."""

    def __init__(
        self,
        local: nn.Module,
        bias: torch.Tensor | None = None,
        *,
        group: ProcessGroup | None = None,
        input_is_parallel: bool = True,
    ) -> None:
        """`local` must add no bias of its own, or the sum would count it once for each rank."""
        super().__init__()
        self.local, self.bias = local, _parameter(bias)
        self.group, self.input_is_parallel = _or_default(group), input_is_parallel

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
        _check_shard(weight, bias)
        return cls(_linear(weight, None), bias, group=group, input_is_parallel=input_is_parallel)

    @property
    def weight(self) -> Any:
        return self.local.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.input_is_parallel:
            x = _exchange(x, self.group, _scatter, _gather)
        y = _exchange(self.local(x), self.group, _sum, _copy)
        return y if self.bias is None else y + self.bias


def _or_default(group: ProcessGroup | None) -> ProcessGroup | None:
    return distributed.group.WORLD if group is None and distributed.is_initialized() else group


def _check_shard(weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if weight.dim() != 2:
        raise ValueError(f"a weight shard has two axes, not shape {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"a weight shard of shape {list(weight.shape)} needs a bias of shape "
            f"[{len(weight)}], not {list(bias.shape)}"
        )


def _parameter(tensor: torch.Tensor | None) -> Any:
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = _parameter(weight), _parameter(bias)
    return linear


def _exchange(
    x: torch.Tensor, group: ProcessGroup | None, forward: _Operation, backward: _Operation
) -> torch.Tensor:
    if group is None or group.size() == 1:
        return x
    if not x.requires_grad:  # Serving does not pay for autograd's bookkeeping.
        return forward(x, group)
    return _Mirrored.apply(x, group, forward, backward)


class _Mirrored(torch.autograd.Function):
    """Runs one collective in the forward pass, and its conjugate in the backward pass."""

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        group: ProcessGroup,
        forward_op: _Operation,
        backward_op: _Operation,
    ) -> torch.Tensor:
        context.mirror = group, backward_op, forward_op
        return forward_op(x, group)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return _exchange(gradients[0], *context.mirror), None, None, None


def _copy(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    return x


def _sum(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    group.allreduce([total]).wait()
    return total


def _scatter(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    width, left_over = divmod(x.shape[-1], group.size())
    if left_over:
        raise ValueError(f"{x.shape[-1]} features do not divide among {group.size()} ranks")
    return x.narrow(-1, group.rank() * width, width).contiguous()


def _gather(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    group.allgather([parts], [x.contiguous()]).wait()
    return torch.cat(parts, dim=-1)

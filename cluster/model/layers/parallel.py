"""Linear layers whose weight is split over the ranks of a process group. They pass no gradients."""

from collections.abc import Callable

import torch
from torch import distributed, nn
from torch.distributed import ProcessGroup

Collective = Callable[[torch.Tensor, ProcessGroup], torch.Tensor]


class _ParallelLinear(nn.Module):
    """`local` is any module that multiplies by this rank's slice."""

    def __init__(self, local: nn.Module, group: ProcessGroup | None) -> None:
        super().__init__()
        self.local, self.group = local, distributed.group.WORLD if group is None else group

    @property
    def weight(self) -> torch.Tensor | nn.Module:
        return self.local.weight

    def _exchange(self, x: torch.Tensor, collective: Collective) -> torch.Tensor:
        if self.group is None or self.group.size() == 1:
            return x
        return self._run(x, self.group, collective)

    def _run(self, x: torch.Tensor, group: ProcessGroup, collective: Collective) -> torch.Tensor:
        return collective(x, group)


class ColumnParallelLinear(_ParallelLinear):
    """Holds a slice of the output features and of the bias, and takes a replicated input."""

    def __init__(
        self, local: nn.Module, *, group: ProcessGroup | None = None, gather_output: bool = False
    ) -> None:
        """`local` returns this rank's output features, with its slice of the bias added."""
        super().__init__(local, group)
        self.gather_output = gather_output

    @property
    def bias(self) -> torch.Tensor | nn.Module:
        return self.local.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.local(self._exchange(x, unchanged))
        return self._exchange(y, all_gather) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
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
        super().__init__(local, group)
        self.bias, self.input_is_parallel = as_parameter(bias), input_is_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.input_is_parallel:
            x = self._exchange(x, scatter)
        y = self._exchange(self.local(x), all_sum)
        return y if self.bias is None else y + self.bias


def as_parameter(tensor: torch.Tensor | None) -> nn.Parameter | None:
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


def unchanged(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    return x


def all_sum(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    group.allreduce([total]).wait()
    return total


def scatter(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    width, left_over = divmod(x.shape[-1], group.size())
    if left_over:
        raise ValueError(f"{x.shape[-1]} features do not divide among {group.size()} ranks")
    return x.narrow(-1, group.rank() * width, width).contiguous()


def all_gather(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    group.allgather([parts], [x.contiguous()]).wait()
    return torch.cat(parts, dim=-1)

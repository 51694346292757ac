"""Fill a stage's modules from a checkpoint. A parameter with no tensor stops the load."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import ProcessGroup

from cluster.checkpoint.weights import Slice, Weights
from cluster.errors import ModelError
from cluster.model.backend import Backend, Matrix
from cluster.model.modules import PackedEmbedding, PackedLinear
from cluster.model.parallel import ColumnParallelLinear, RowParallelLinear
from cluster.model.skeleton import Modules, Skeleton
from cluster.model.tensor_plan import TensorPlan

# Published names that Transformers has since changed.
_FORMER_NAMES = {"lm_head.weight": "embed_out.weight"}


def stored_name(skeleton: Skeleton, weights: Weights, name: str, shape: torch.Size) -> str:
    """The name under which a parameter is stored."""
    prefix = f"{skeleton.model.base_model_prefix}."
    for alias in (name, _FORMER_NAMES.get(name, name), skeleton.ties.get(name, name)):
        for candidate in (alias, alias.removeprefix(prefix)):
            if candidate not in weights:
                continue
            if (found := weights.info(candidate).shape) != tuple(shape):
                raise ModelError(
                    f"tensor {candidate} has shape {list(found)}, "
                    f"but the config calls for {list(shape)}"
                )
            return candidate
    raise ModelError(f"the checkpoint has no tensor for {name}")


class _Source(NamedTuple):
    """A stored tensor, or this rank's part of it."""

    name: str
    part: Slice | None


class Loader:
    def __init__(
        self,
        skeleton: Skeleton,
        weights: Weights,
        backend: Backend,
        plan: TensorPlan,
        group: ProcessGroup | None,
    ) -> None:
        self.nbytes = 0
        self._skeleton, self._weights, self._backend = skeleton, weights, backend
        self._plan, self._group = plan, group
        self._matrices: dict[_Source, Matrix] = {}  # A tied weight is held once.

    def fill(self, modules: Modules, on_progress: Callable[[int, int], None]) -> None:
        sizes = {
            name: parameter
            for prefix, module in modules.items()
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }
        # Every name and shape is checked before the slow part begins.
        sources = {name: self._find(name, parameter.shape) for name, parameter in sizes.items()}
        done, total = 0, sum(parameter.numel() for parameter in sizes.values())
        for prefix, module in modules.items():
            own = {
                name: sources[f"{prefix}.{name}" if prefix else name]
                for name, _ in module.named_parameters(recurse=False)
            }
            self._fill_module(prefix, module, own)
            done += sum(parameter.numel() for parameter in module.parameters(recurse=False))
            on_progress(done, total)

    def _fill_module(self, path: str, module: Any, sources: dict[str, _Source]) -> None:
        if isinstance(module, PackedLinear):
            bias = self._read(sources["bias"]) if "bias" in sources else None
            self._fill_linear(path, module, self._pack(sources["weight"], module.transposed), bias)
        elif isinstance(module, PackedEmbedding):
            module.matrix = self._pack(sources["weight"], transposed=False)
        else:
            for name, source in sources.items():
                setattr(module, name, nn.Parameter(self._read(source), requires_grad=False))

    def _fill_linear(
        self, path: str, module: PackedLinear, matrix: Matrix, bias: torch.Tensor | None
    ) -> None:
        split, group = self._plan.linears.get(path), self._group
        by_rows = split is not None and split.kind == "row"  # Its bias is added after the sum.
        module.product = self._backend.product(matrix, None if by_rows else bias)
        if split:
            self._skeleton.model.set_submodule(
                path,
                RowParallelLinear(module, bias, group=group, input_is_parallel=not split.gather)
                if by_rows
                else ColumnParallelLinear(module, group=group, gather_output=split.gather),
            )

    def _find(self, name: str, shape: torch.Size) -> _Source:
        stored = stored_name(self._skeleton, self._weights, name, shape)
        return _Source(stored, self._plan.slices.get(name))

    def _read(self, source: _Source) -> torch.Tensor:
        tensor = self._backend.parameter(self._weights.read(*source))
        self.nbytes += tensor.nbytes
        return tensor

    def _pack(self, source: _Source, transposed: bool) -> Matrix:
        if source not in self._matrices:
            shape, dtype = self._weights.info(source.name)
            shape = source.part.shape_in(shape) if source.part else shape
            columns, depth = shape[::-1] if transposed else shape
            matrix = self._backend.matrix(columns, depth, dtype)
            for first, piece in self._weights.pieces(*source):
                if transposed:
                    matrix.write(piece.T, depth=first)
                else:
                    matrix.write(piece, column=first)
            self._matrices[source] = matrix
            self.nbytes += matrix.nbytes
        return self._matrices[source]

"""Fill a stage's modules from a checkpoint. A parameter with no tensor stops the load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError
from cluster.kernels.cpu.matmul import PackedMatrix
from cluster.kernels.cpu.memory import Arena
from cluster.model.modules import PackedEmbedding, PackedLinear
from cluster.model.skeleton import Modules, Skeleton

# Published names that Transformers has since changed.
_FORMER_NAMES = {"lm_head.weight": "embed_out.weight"}


class Loader:
    def __init__(self, skeleton: Skeleton, weights: Weights, dtype: str, threads: int) -> None:
        self.nbytes = 0
        self._skeleton, self._weights, self._threads = skeleton, weights, threads
        self._dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)
        self._arena = Arena()
        self._matrices: dict[str, PackedMatrix] = {}  # By stored name: a tied weight packs once.

    def fill(self, modules: Modules, on_progress: Callable[[int, int], None]) -> None:
        sizes = {
            name: parameter
            for prefix, module in modules.items()
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }
        # Every name and shape is checked before the slow part begins.
        stored = {name: self._find(name, parameter.shape) for name, parameter in sizes.items()}
        done, total = 0, sum(parameter.numel() for parameter in sizes.values())
        for prefix, module in modules.items():
            own = {
                name: stored[f"{prefix}.{name}" if prefix else name]
                for name, _ in module.named_parameters(recurse=False)
            }
            self._fill_module(module, own)
            done += sum(parameter.numel() for parameter in module.parameters(recurse=False))
            on_progress(done, total)

    def _fill_module(self, module: Any, stored: dict[str, str]) -> None:
        if isinstance(module, PackedLinear):
            bias = self._read(stored["bias"]) if "bias" in stored else None
            module.fill(self._pack(stored["weight"], module.transposed), bias, self._threads)
        elif isinstance(module, PackedEmbedding):
            module.matrix = self._pack(stored["weight"], transposed=False)
        else:
            for name, source in stored.items():
                setattr(module, name, nn.Parameter(self._read(source), requires_grad=False))

    def _find(self, name: str, shape: torch.Size) -> str:
        """The name under which a parameter is stored."""
        prefix = f"{self._skeleton.model.base_model_prefix}."
        aliases = name, _FORMER_NAMES.get(name, name), self._skeleton.ties.get(name, name)
        for alias in aliases:
            for candidate in (alias, alias.removeprefix(prefix)):
                if candidate not in self._weights:
                    continue
                if (found := self._weights.info(candidate).shape) != tuple(shape):
                    raise ModelError(
                        f"tensor {candidate} has shape {list(found)}, "
                        f"but the config calls for {list(shape)}"
                    )
                return candidate
        raise ModelError(f"the checkpoint has no tensor for {name}")

    def _read(self, name: str) -> torch.Tensor:
        tensor = self._weights.read(name)
        tensor = tensor.to(self._dtype or tensor.dtype).float()
        self.nbytes += tensor.nbytes
        return tensor

    def _pack(self, name: str, transposed: bool) -> PackedMatrix:
        if name not in self._matrices:
            shape, dtype = self._weights.info(name)
            columns, depth = shape[::-1] if transposed else shape
            matrix = PackedMatrix(columns, depth, self._dtype or dtype, self._arena)
            for first, piece in self._weights.pieces(name):
                if transposed:
                    matrix.write(piece.T, depth=first)
                else:
                    matrix.write(piece, column=first)
            self._matrices[name] = matrix
            self.nbytes += matrix.nbytes
        return self._matrices[name]

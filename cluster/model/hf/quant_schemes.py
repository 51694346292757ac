"""Which of a model's matrices are held quantized, how, and in how many bytes, from its config."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from cluster.checkpoint.joined import Slice, halves_of
from cluster.checkpoint.layouts.gguf import Gguf
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import SCATTERED_GROUP, scheme_of_part
from cluster.checkpoint.rounding import SCHEMES
from cluster.checkpoint.weights import ROW_MULTIPLE
from cluster.errors import ConfigError
from cluster.model.hf.weightless import own_tensors
from cluster.model.layers.experts import PackedExperts
from cluster.model.layers.linear import PackedEmbedding, PackedLinear, first_rows
from cluster.plan.description import Packing
from cluster.quantization import Scheme

_ROUTERS = {"gate", "router"}
# A layer with this many times more inputs than outputs is a gate or an SSM step size: small, and
# sensitive to quantization.
_GATE_RATIO = 32


class _Matrix(NamedTuple):
    module: Any
    path: str
    name: str
    role: Role
    is_half: bool = False  # It stands for the gates alone, or the ups.

    @property
    def shape(self) -> tuple[int, ...]:
        """`[columns, depth]`, preceded by the number of experts if they are stacked."""
        *experts, rows, columns = getattr(self.module, self.name).shape
        columns, depth = (columns, rows) if is_transposed(self.module) else (rows, columns)
        return *experts, columns // (1 + self.is_half), depth


def is_transposed(module: Any) -> bool:
    """Whether the module stores its matrices as `[depth, columns]`."""
    return getattr(module, "transposed", False) or getattr(module, "is_transposed", False)


class QuantSchemes:
    def __init__(
        self,
        model: Any,
        layers: list[nn.Module],
        layout: Layout | None,
        quantize: str | None,
        read_directly: Collection[tuple[nn.Module, str]],
    ) -> None:
        if layout and quantize:
            raise ConfigError(
                f"this checkpoint is quantized already ({layout.method}): leave out --quantize"
            )
        self._layout, self._model, self._read_directly = layout, model, read_directly
        self._chosen: dict[nn.Module, dict[str, tuple[_Matrix, Scheme]]] = {}
        for matrix in _matrices(model, layers) if layout or quantize else ():
            scheme, own = None, self._chosen.setdefault(matrix.module, {})
            if layout:
                scheme_of = partial(
                    layout.scheme_of, matrix.path, role=matrix.role, depth=matrix.shape[-1]
                )
                if not (scheme := scheme_of(matrix.name)):
                    halves = ((name, scheme_of(name)) for name in halves_of(matrix.name))
                    own |= {n: (matrix._replace(is_half=True), one) for n, one in halves if one}
            elif quantize and (matrix.module, matrix.name) not in read_directly:
                scheme = _rounding(quantize, matrix)
            if scheme:
                own[matrix.name] = matrix, scheme

    def rounding(self, module: nn.Module, name: str) -> Scheme | None:
        """The scheme that a float weight is quantized to while loading, if any."""
        chosen = None if self._layout else self._chosen.get(module, {}).get(name)
        return chosen[1] if chosen else None

    def packing(
        self, modules: Iterable[nn.Module], slices: Mapping[str, Slice] | None = None
    ) -> Packing:
        """The size of the modules' quantized matrices, or of one rank's `slices` of them."""
        modules, parameters, nbytes = list(modules), 0, 0
        for module in modules:
            for matrix, scheme in self._chosen.get(module, {}).values():
                *experts, columns, depth = matrix.shape
                part, width = (slices or {}).get(f"{matrix.path}.{matrix.name}"), depth
                if part and part.axis == is_transposed(module):
                    columns = part.end - part.start
                elif part:
                    width = part.end - part.start
                columns *= math.prod(experts)
                parameters += columns * width
                nbytes += columns * self._column_bytes(scheme, depth, width)
        as_stored = 0
        if isinstance(self._layout, Gguf) and not slices:
            as_stored = sum(self._as_stored(self._layout, module) for module in modules)
        return Packing(parameters, nbytes, as_stored)

    @cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in self._model.named_modules()}

    def _as_stored(self, layout: Gguf, module: Any) -> int:
        """On a CPU. It holds in float32 whatever it does not multiply by."""
        path, total, names = self._paths[module], 0, getattr(module.forward, "names", ())
        for name, parameter in own_tensors(module).items():
            full, is_packed = f"{path}.{name}", isinstance(module, PackedLinear | PackedEmbedding)
            held = layout.held_as(full, full in self._model.all_tied_weights_keys)
            matrix = _Matrix(module, path, name, "linear")
            if grouped := getattr(module, "grouped", None):
                for index, stack in enumerate(grouped.stacks(parameter.shape)):
                    own = None if isinstance(held, Scheme) and not first_rows(stack) else held
                    total += _nbytes(layout.held_as(f"{full}.stack{index}") or own, stack.shape)
            elif name in names or (is_packed and name == "weight"):
                halves = list(filter(None, map(layout.held_as, halves_of(full))))
                shape = matrix._replace(is_half=bool(halves)).shape
                total += sum(_nbytes(one, shape) for one in halves) or _nbytes(held, shape)
                total += parameter.nbytes * ((module, name) in self._read_directly)
            else:
                total += parameter.nbytes
        return total

    def _column_bytes(self, scheme: Scheme, depth: int, width: int) -> int:
        if self._layout and self._layout.reorders and width < depth and scheme.group < depth:
            step = min(scheme.group, SCATTERED_GROUP)  # Padding adds about half a step per group.
            scheme, width = scheme._replace(group=step), width + scheme.groups(depth) * step // 2
        else:
            scheme = scheme_of_part(scheme, depth, width)
        return scheme.column_bytes(width)


def _nbytes(held: Scheme | torch.dtype | None, shape: Sequence[int]) -> int:
    """Of matrices, whose columns are padded to whole panels."""
    *count, columns, depth = shape
    columns = math.prod(count) * (columns + -columns % ROW_MULTIPLE)
    if isinstance(held, Scheme):
        return columns * held.column_bytes(depth)
    return columns * depth * (held or torch.float32).itemsize


def _matrices(model: Any, layers: list[nn.Module]) -> Iterator[_Matrix]:
    """Skips position embeddings and projections outside the layers: too small to matter."""
    inside = {module for layer in layers for module in layer.modules()}
    head, ties = model.get_output_embeddings(), model.all_tied_weights_keys
    for path, module in model.named_modules():
        if isinstance(module.forward, PackedExperts):
            yield from (_Matrix(module, path, name, "expert") for name in module.forward.names)
        elif isinstance(module, PackedEmbedding) and len(module.weight) == model.config.vocab_size:
            yield _Matrix(module, path, "weight", "embedding")
        elif isinstance(module, PackedEmbedding) and module in inside:
            yield _Matrix(module, path, "weight", "table")
        elif module is head and isinstance(module, PackedLinear):
            yield _Matrix(
                module, path, "weight", "embedding" if f"{path}.weight" in ties else "head"
            )
        elif (
            module in inside and isinstance(module, PackedLinear) and not hasattr(module, "grouped")
        ):
            yield _Matrix(module, path, "weight", "linear")


def _rounding(quantize: str, matrix: _Matrix) -> Scheme | None:
    if matrix.role == "table":
        return None
    if matrix.role in ("embedding", "head") or matrix.path.endswith(".v_proj"):
        return SCHEMES["int8"]  # Per byte saved, int4 costs the most accuracy here.
    columns, depth = matrix.shape[-2:]
    is_gate = columns * _GATE_RATIO <= depth or _ROUTERS & set(matrix.path.split("."))
    if matrix.role == "linear" and is_gate:
        return None
    # A Conv1D arrives in pieces along its depth, and a group must lie within one.
    is_conv = matrix.role == "linear" and is_transposed(matrix.module)
    return SCHEMES[quantize]._replace(group=32) if is_conv else SCHEMES[quantize]

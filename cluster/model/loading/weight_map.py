"""Where each of a model's tensors is in a checkpoint, by Transformers' own renaming rules."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from cluster.checkpoint.layouts.matrix import Packed, StoredMatrix, side_by_side
from cluster.checkpoint.quantized import ModelWeights
from cluster.checkpoint.weights import Slice, Weights
from cluster.errors import ModelError, one_line
from cluster.model.hf.quant_schemes import is_transposed
from cluster.model.hf.traced_model import TracedModel

# Published names that Transformers has since changed.
_FORMER_NAMES = {"lm_head.weight": "embed_out.weight"}
# The prefix of the language model's tensor names in a multimodal checkpoint.
_LANGUAGE_MODEL = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")


@dataclass(frozen=True)
class Entry:
    """A tensor that is stored as the model uses it."""

    weights: ModelWeights
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        return {self.name: part}

    def read(self, part: Slice | None) -> torch.Tensor:
        return self.weights.plain.read(self.name, part)

    def pieces(self, part: Slice | None) -> Iterator[tuple[int, torch.Tensor]]:
        return self.weights.plain.pieces(self.name, part)

    def unstacked(self) -> Iterator[torch.Tensor]:
        """One expert at a time."""
        return (self.read(Slice(0, index, index + 1))[0] for index in range(self.shape[0]))

    def packed(self, part: Slice | None, expert: int = 0) -> Packed | None:
        """The matrix, or one expert's, if it is stored quantized and can stay so."""
        return None


@dataclass(frozen=True, eq=False)
class _Quantized(Entry):
    matrix: StoredMatrix

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        return self.matrix.stored(part)

    def read(self, part: Slice | None) -> torch.Tensor:
        return self.matrix.widened(part)

    def packed(self, part: Slice | None, expert: int = 0) -> Packed:
        return self.matrix.packed(part, expert)


@dataclass(frozen=True, eq=False)
class _Converted(Entry):
    """A tensor that Transformers joins, splits or reorders from the stored `sources`."""

    converter: Any
    sources: dict[str, list[str]]  # By the converter's pattern.
    first_target: str
    model: Any

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        names = (name for names in self.sources.values() for name in names)
        return {stored: None for name in names for stored in self.weights.stored(name)}

    def read(self, part: Slice | None) -> torch.Tensor:
        tensor = self._convert(self.sources, self.shape)
        return tensor.narrow(part.axis, part.start, part.end - part.start) if part else tensor

    def pieces(self, part: Slice | None) -> Iterator[tuple[int, torch.Tensor]]:
        yield 0, self.read(part)

    def unstacked(self) -> Iterator[torch.Tensor]:
        if not all("*" in pattern for pattern in self.sources):
            yield from self.read(None)
            return
        for index in range(self.shape[0]):
            one = {pattern: [names[index]] for pattern, names in self.sources.items()}
            yield self._convert(one, (1, *self.shape[1:]))[0]

    def packed(self, part: Slice | None, expert: int = 0) -> Packed | None:
        """Any conversion but the stacking of experts needs the weights as floats."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return None
        names = [self.sources[pattern][expert] for pattern in self.converter.source_patterns]
        matrices = list(filter(None, map(self.weights.matrix, names)))
        if len(matrices) < len(names):
            return None
        for matrix, name in zip(matrices, names, strict=True):
            _check_shape(name, matrix.shape, (self.shape[1] // len(names), self.shape[2]))
        return side_by_side(self.name, [matrix.packed() for matrix in matrices])

    def _convert(self, sources: dict[str, list[str]], shape: tuple[int, ...]) -> torch.Tensor:
        converter = copy.deepcopy(self.converter)
        for pattern, names in sources.items():
            for name in names:
                converter.add_tensor(
                    self.first_target, name, pattern, partial(self.weights.read, name)
                )
        try:
            made = converter.convert(self.first_target, model=self.model, config=self.model.config)
            tensor = made[self.name][0] if isinstance(made[self.name], list) else made[self.name]
        except Exception as error:
            raise ModelError(f"cannot assemble tensor {self.name}: {one_line(error)}") from error
        _check_shape(self.name, tensor.shape, shape)
        return tensor


class WeightMap:
    """Built from names alone: a file is opened only when one of its tensors is requested."""

    def __init__(self, traced_model: TracedModel, weights: Weights) -> None:
        self._model, self._ties = traced_model.model, traced_model.ties
        self._weights = ModelWeights(weights, traced_model.family.quantization)
        self._dtype = traced_model.stored_dtype  # For quantized weights that must be dequantized.
        self._plain: dict[str, str] = {}
        self._converted: dict[str, tuple[Any, dict[str, list[str]], str]] = {}
        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        wanted, prefix = (
            dict.fromkeys(self._model.state_dict(), True),
            self._model.base_model_prefix,
        )
        for stored in sorted(self._weights.names(), key=dot_natural_key):
            own = _own_name(stored, prefix) if traced_model.family.is_multimodal else stored
            name, pattern = rename_source_key(own, renamings, converters, prefix, wanted)
            if name not in wanted:
                name, pattern = rename_source_key(own, [], [], prefix, wanted)
            if pattern is None:
                if name not in self._plain or name == stored:
                    self._plain[name] = stored
                continue
            rule = by_pattern[pattern]
            for target in rule.target_patterns:
                each = name.replace(rule.target_patterns[0], target)
                sources = self._converted.setdefault(each, (rule, {}, name))[1]
                sources.setdefault(pattern, []).append(stored)

    def find(self, name: str, shape: torch.Size) -> Entry:
        for alias in (name, _FORMER_NAMES.get(name, name), self._ties.get(name, name)):
            if stored := self._plain.get(alias):
                entry = self._entry(stored, self._model.get_submodule(name.rpartition(".")[0]))
                _check_shape(stored, entry.shape, shape)
                return entry
            if alias in self._converted:
                return self._assembled(alias, tuple(shape))
        raise ModelError(f"the checkpoint has no tensor for {name}")

    def _entry(self, stored: str, module: Any = None) -> Entry:
        if matrix := self._weights.matrix(stored, is_transposed(module)):
            return _Quantized(self._weights, stored, matrix.model_shape, self._dtype, matrix)
        return Entry(self._weights, stored, *self._weights.plain.info(stored))

    def _assembled(self, name: str, shape: tuple[int, ...]) -> Entry:
        rule, sources, first_target = self._converted[name]
        for pattern in rule.source_patterns:
            count = len(sources.get(pattern, ()))
            if "*" in pattern and len(shape) == 3 and count != shape[0]:
                raise ModelError(
                    f"the checkpoint has {count} of the {shape[0]} tensors {pattern} for {name}"
                )
        dtypes = [self._entry(stored).dtype for names in sources.values() for stored in names]
        return _Converted(
            self._weights, name, shape, dtypes[0], rule, sources, first_target, self._model
        )


def _own_name(stored: str, prefix: str) -> str:
    """The name that the language model would have on its own."""
    if not (match := _LANGUAGE_MODEL.match(stored)):
        return stored
    rest = stored[match.end() :]
    return rest if rest.startswith("lm_head.") else f"{prefix}.{rest}"


def _check_shape(name: str, found: Any, wanted: Any) -> None:
    if tuple(found) != tuple(wanted):
        raise ModelError(
            f"tensor {name} has shape {list(found)}, but the config calls for {list(wanted)}"
        )

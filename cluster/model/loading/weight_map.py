"""Where each of a model's tensors is in a checkpoint, by Transformers' own renaming rules."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from cluster.checkpoint.joined import halves_of
from cluster.checkpoint.layouts.matrix import Matrix, Packed, side_by_side
from cluster.checkpoint.quantized import ModelWeights
from cluster.checkpoint.weights import ROW_MULTIPLE, Slice, Weights
from cluster.errors import ModelError, one_line
from cluster.model.hf.quant_schemes import is_transposed
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.vision import VisionModel
from cluster.model.layers.experts import is_experts
from cluster.model.layers.linear import PackedLinear
from cluster.model.loading import unused

# The conversions that only stack experts or join their columns, and so need no floats.
_STACKING = [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)], [(Concatenate, 1)]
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

    def unstacked(self, experts: range) -> Iterator[torch.Tensor]:
        """One expert at a time."""
        return (self.read(Slice(0, index, index + 1))[0] for index in experts)

    @property
    def are_alike(self) -> bool:
        """Whether its experts are known to have one scheme and one order of inputs."""
        return True

    @property
    def is_read_whole(self) -> bool:
        """Whether reading one expert costs as much as reading them all."""
        return False

    def packed(self, part: Slice | None, expert: int = 0) -> Packed | None:
        """The matrix, or one expert's, if it is stored quantized and can stay so."""
        return None

    def joined(self, experts: range) -> Packed | None:
        """See `Matrix.joined`."""
        return None


@dataclass(frozen=True, eq=False)
class _Quantized(Entry):
    matrix: Matrix

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        return self.matrix.stored(part)

    def read(self, part: Slice | None) -> torch.Tensor:
        return self.matrix.widened(part)

    def unstacked(self, experts: range) -> Iterator[torch.Tensor]:
        return map(self.matrix.widened_expert, experts)

    def packed(self, part: Slice | None, expert: int = 0) -> Packed:
        return self.matrix.packed(part, expert)

    def joined(self, experts: range) -> Packed | None:
        return self.matrix.joined(experts)


@dataclass(frozen=True, eq=False)
class _Converted(Entry):
    """A tensor that Transformers joins, splits or reorders from the stored `sources`."""

    converter: WeightConverter
    sources: dict[str, list[str]]  # By the converter's pattern.
    first_target: str
    model: PreTrainedModel

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        names = (name for names in self.sources.values() for name in names)
        return {stored: None for name in names for stored in self.weights.stored(name)}

    def read(self, part: Slice | None) -> torch.Tensor:
        tensor = self._convert(self.sources, self.shape)
        return tensor.narrow(part.axis, part.start, part.end - part.start) if part else tensor

    def unstacked(self, experts: range) -> Iterator[torch.Tensor]:
        yield from self.read(Slice(0, experts.start, experts.stop))

    @property
    def is_read_whole(self) -> bool:
        return True

    def pieces(self, part: Slice | None) -> Iterator[tuple[int, torch.Tensor]]:
        if (
            part
            or _steps(self.converter) != [(Concatenate, 0)]
            or len(self.sources) > 1
            or len(self.shape) != 2
        ):
            yield 0, self.read(part)
            return
        # A table of n-grams, stored as runs of its rows, may take most of a machine's memory.
        [names], first = self.sources.values(), 0
        rest = torch.empty(0, self.shape[1], dtype=self.dtype)
        for name in names:
            rows = torch.cat([rest, self.weights.read(name)])
            if first + len(rows) > self.shape[0]:
                _check_shape(self.name, (first + len(rows), self.shape[1]), self.shape)
            whole = len(rows) if name == names[-1] else len(rows) - len(rows) % ROW_MULTIPLE
            if whole:
                yield first, rows[:whole]
            first, rest = first + whole, rows[whole:]
        _check_shape(self.name, (first, self.shape[1]), self.shape)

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


@dataclass(frozen=True, eq=False)
class _Experts(Entry):
    """A stack of experts, read one at a time. Each is its `parts`, side by side.

    A part is a list of one matrix for each expert, or of one stack of them all.
    """

    parts: list[list[Entry]]
    is_transposed: bool  # The model has each as [depth, columns].
    stored_transposed: bool

    def stored(self, part: Slice | None) -> dict[str, Slice | None]:
        return {name: None for each in self.parts for one in each for name in one.stored(None)}

    def read(self, part: Slice | None) -> torch.Tensor:
        return torch.stack(list(self.unstacked(range(self.shape[0]))))

    @property
    def are_alike(self) -> bool:
        entries = (one for each in self.parts for one in each)
        return not any(isinstance(one, _Quantized) and len(one.shape) == 2 for one in entries)

    def unstacked(self, experts: range) -> Iterator[torch.Tensor]:
        def matrices(entries: list[Entry]) -> Iterator[torch.Tensor]:
            if len(entries[0].shape) == 3:
                return entries[0].unstacked(experts)
            return (entries[index].read(None) for index in experts)

        for parts in zip(*map(matrices, self.parts), strict=True):
            whole = torch.cat(parts, int(self.stored_transposed)) if parts[1:] else parts[0]
            yield whole if self.is_transposed == self.stored_transposed else whole.T

    def packed(self, part: Slice | None, expert: int = 0) -> Packed | None:
        found = [
            each[0].packed(None, expert) if len(each[0].shape) == 3 else each[expert].packed(None)
            for each in self.parts
        ]
        return side_by_side(self.name, list(filter(None, found))) if all(found) else None


class WeightMap:
    """Built from names alone: a file is opened only when one of its tensors is requested."""

    def __init__(self, traced_model: TracedModel | VisionModel, weights: Weights) -> None:
        self._model, self._ties = traced_model.model, traced_model.ties
        self._weights = ModelWeights(weights, traced_model.family.quantization)
        self._dtype = traced_model.stored_dtype  # For quantized weights that must be dequantized.
        self._plain: dict[str, str] = {}
        self._converted: dict[str, tuple[WeightConverter, dict[str, list[str]], str]] = {}
        self._by_own_name: dict[str, str] = {}
        family, has_head = traced_model.family, isinstance(self._model, PreTrainedModel)
        rules = get_model_conversion_mapping(self._model if has_head else self._model.model)
        # A multimodal type's own rules may rename or convert its language model's tensors.
        outer = (
            family.is_multimodal and get_checkpoint_conversion_mapping(family.model_type)
        ) or []
        outer_renamings = [rule for rule in outer if isinstance(rule, WeightRenaming)]
        rules += [rule for rule in outer if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        wanted, prefix = (
            dict.fromkeys(self._model.state_dict(), True),
            self._model.base_model_prefix,
        )
        if not hasattr(self._model, prefix):  # Llama 4 gives the prefix of its multimodal model.
            prefix = "model"
        for stored in sorted(self._weights.names(), key=dot_natural_key):
            if (own := traced_model.own_name(stored)) is None:
                continue
            names = [own]
            if family.is_multimodal:
                names.append(rename_source_key(own, outer_renamings, [], None, None)[0])
                names = [_own_name(name, prefix) for name in names]
            self._by_own_name[names[0]] = stored
            tries = (
                rename_source_key(name, *using, prefix, wanted)
                for name in names
                for using in ((renamings, converters), ([], []))
            )
            name, pattern = next((found for found in tries if found[0] in wanted), (own, None))
            if pattern is None:
                if name not in self._plain or name == stored:
                    self._plain[name] = stored
                continue
            rule = by_pattern[pattern]
            for target in rule.target_patterns:
                each = name.replace(rule.target_patterns[0], target)
                sources = self._converted.setdefault(each, (rule, {}, name))[1]
                sources.setdefault(pattern, []).append(stored)
        self._unplaced = {name: self._plain[name] for name in self._plain.keys() - wanted}
        if type(traced_model) is TracedModel:  # The others hold only a part of the checkpoint.
            unused.check_unplaced(traced_model, dict(sorted(self._unplaced.items())))

    def find(self, name: str, shape: torch.Size) -> Entry:
        module = self._model.get_submodule(path := name.rpartition(".")[0])
        if isinstance(module, PackedLinear) and (bias := self._unplaced.get(f"{path}.bias")):
            unused.check_no_bias(self._weights.plain, bias)
        for alias in (name, _FORMER_NAMES.get(name, name), self._ties.get(name, name)):
            if stored := self._plain.get(alias):
                if getattr(module, name.rpartition(".")[2]).is_floating_point():
                    entry = self._entry(stored, is_transposed(module))
                else:  # A table of ids.
                    entry = Entry(self._weights, stored, self._weights.shape(stored), torch.int64)
                _check_shape(stored, entry.shape, shape)
                return entry
            if alias in self._converted:
                return self._assembled(alias, tuple(shape), module)
        if all(halves := [self._plain.get(half, "") for half in halves_of(name)]):
            return self._experts(name, tuple(shape), module, [[half] for half in halves])
        if len(shape) == 3 and (parts := self._unfused(name, shape[0])):
            return self._experts(name, tuple(shape), module, parts)
        raise ModelError(f"the checkpoint has no tensor for {name}")

    def stack(self, name: str, index: int, shape: torch.Size) -> Entry | None:
        """A GGUF file may have a weight already split into the stacks that we multiply by."""
        if not (stored := self._plain.get(f"{name}.stack{index}")):
            return None
        _check_shape(stored, (entry := self._entry(stored)).shape, shape)
        return entry

    def halves(self, name: str) -> list[Entry]:
        """The experts' gates and their ups, if they must be held apart."""
        return [self._entry(self._plain[half]) for half in halves_of(name) if half in self._plain]

    def _entry(self, stored: str, transposed: bool = False) -> Entry:
        if matrix := self._weights.matrix(stored, transposed):
            return _Quantized(self._weights, stored, matrix.model_shape, self._dtype, matrix)
        return Entry(self._weights, stored, *self._weights.plain.info(stored))

    def _unfused(self, name: str, count: int) -> list[list[str]] | None:
        """Quantizers store each expert as linear layers, even where the model stacks them."""
        path, _, matrix = name.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
        for stem in (
            path,
            path.replace(".experts", ".moe.experts"),
            path.replace(".experts", ".moe"),
        ):
            parts = [[f"{stem}.{i}.{kind}.weight" for i in range(count)] for kind in kinds]
            if missing := [own for each in parts for own in each if own not in self._by_own_name]:
                if len(missing) < count * len(kinds):
                    raise ModelError(f"the checkpoint has no tensor for {missing[0]}")
                continue
            return [[self._by_own_name[own] for own in each] for each in parts]
        return None

    def _experts(
        self,
        name: str,
        shape: tuple[int, ...],
        module: nn.Module,
        parts: list[list[str]],
        transposed: bool = False,
    ) -> Entry:
        """`transposed` says that they are stored as [depth, columns]."""
        columns, depth = shape[:0:-1] if is_transposed(module) else shape[1:]
        wanted = (columns // len(parts), depth)[:: -1 if transposed else 1]
        entries = [[self._entry(stored, transposed) for stored in each] for each in parts]
        for entry in (entry for each in entries for entry in each):
            _check_shape(entry.name, entry.shape, shape[:1] * (len(entry.shape) == 3) + wanted)
        # Named by a stored tensor, as the key under which it is held must be.
        first = entries[0][0]
        return _Experts(
            self._weights,
            first.name,
            shape,
            first.dtype,
            entries,
            is_transposed(module),
            transposed,
        )

    def _assembled(self, name: str, shape: tuple[int, ...], module: nn.Module) -> Entry:
        rule, sources, first_target = self._converted[name]
        for pattern in rule.source_patterns:
            count = len(sources.get(pattern, ()))
            if "*" in pattern and len(shape) == 3 and count != shape[0]:
                raise ModelError(
                    f"the checkpoint has {count} of the {shape[0]} tensors {pattern} for {name}"
                )
        steps = _steps(rule)
        if is_experts(module) and len(shape) == 3 and len(sources) == len(rule.source_patterns):
            parts = [sources[pattern] for pattern in rule.source_patterns]
            if steps in _STACKING and not is_transposed(module):
                return self._experts(name, shape, module, parts)
            if steps == [(Transpose, None)]:
                # Transformers may leave a stack alone if it has the model's shape already.
                as_is = rule.operations[0].check_dims and self._weights.shape(parts[0][0]) == shape
                return self._experts(name, shape, module, parts, is_transposed(module) == as_is)
        dtypes = [self._entry(stored).dtype for names in sources.values() for stored in names]
        return _Converted(
            self._weights, name, shape, dtypes[0], rule, sources, first_target, self._model
        )


def _steps(converter: WeightConverter) -> list[tuple[type, int | None]]:
    return [(type(step), getattr(step, "dim", None)) for step in converter.operations]


def _own_name(stored: str, prefix: str) -> str:
    """The name that the language model would have on its own."""
    if not (match := _LANGUAGE_MODEL.match(stored)):
        return stored
    rest = stored[match.end() :]
    return rest if rest.startswith("lm_head.") else f"{prefix}.{rest}"


def _check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise ModelError(
            f"tensor {name} has shape {list(found)}, but the config calls for {list(wanted)}"
        )

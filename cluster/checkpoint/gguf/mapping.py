"""Which of a GGUF file's tensors each parameter is, and how Transformers rearranges them."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import gguf
import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.core_model_loading import ConversionOps, WeightRenaming, rename_source_key
from transformers.integrations.gguf import GGUF_ARCHS

from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.container import TensorRecord
from cluster.errors import ModelError


class Parameter(NamedTuple):
    shape: tuple[int, ...]  # The model's.
    tensors: list[TensorRecord]  # Two if it is experts' gate and up projections.
    is_transposed: bool  # The model has it as [depth, columns].

    @property
    def is_matrix(self) -> bool:
        """Or a stack of them. Anything else is small."""
        first = self.tensors[0]
        return 1 < len(first.shape) == len(self.shape) and first.name.endswith(".weight")


def parameters(
    architecture: Architecture, config: PreTrainedConfig, tensors: Mapping[str, TensorRecord]
) -> dict[str, Parameter]:
    """By the model's names. A tied LM head is left out."""
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    wanted = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    names, found = dict[str, list[str]](), {}
    for name, stored in Conversion(architecture, config).names(wanted, tensors):
        names.setdefault(name, []).append(stored)
    for name in () if architecture.interleaves_experts else wanted:
        layer = re.search(r"(\d+)\.mlp\.experts\.gate_up_proj$", name)
        if layer and (fused := f"blk.{layer[1]}.ffn_gate_up_exps.weight") in tensors:
            names[name] = [fused]
    for name, tensor in wanted.items():
        records = [tensors.get(stored) for stored in sorted(names.get(name, [name]))]
        if not (present := [record for record in records if record]) or present != records:
            raise ModelError(f"it has no tensor for {name}")
        if len({record.type for record in present}) > 1:
            raise ModelError(f"{present[0].name} and {present[1].name} are not of one type")
        module = model.get_submodule(name.rpartition(".")[0])
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        found[name] = Parameter(tuple(tensor.shape), present, is_transposed)
        if sum(np.prod(record.shape) for record in present) != tensor.numel():
            raise ModelError(
                f"{present[0].name} has shape {list(present[0].shape)}, but its settings call for "
                f"{list(tensor.shape)}"
            )
    return found


class Conversion:
    """Undoes what llama.cpp's converter did: by Transformers' own rules, where it has them."""

    def __init__(self, architecture: Architecture, config: PreTrainedConfig) -> None:
        self._architecture, self._config = architecture, config
        rules = copy.deepcopy(GGUF_ARCHS.get(architecture.name, lambda _: [])(config))
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if rule not in self._renamings]

    def names(self, wanted: Collection[str], stored: Collection[str]) -> Iterator[tuple[str, str]]:
        """Pairs of the model's name and the file's."""
        if self._renamings:
            rules = self._renamings, self._converters
            yield from ((rename_source_key(name, *rules)[0], name) for name in stored)
            return
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        layers = self._config.num_hidden_layers
        table = gguf.get_tensor_name_map(numbers[self._architecture.name], layers)
        for name in wanted:
            known = name
            for ours, theirs in self._architecture.renames.items():
                known = known.replace(ours, theirs)
            stem = re.sub(r"\.weight$|\.bias$", "", known)
            suffix = ".bias" if known.endswith("bias") else ".weight"
            for half in ("gate", "up") if stem.endswith("experts.gate_up_proj") else ("gate_up",):
                yield name, f"{table.get_name(stem.replace('gate_up', half))}{suffix}"

    def values(self, parameter: Parameter, stored: list[torch.Tensor]) -> torch.Tensor:
        """For a parameter that is not a matrix."""
        whole = torch.cat([self._applied(parameter.tensors[0].name, t) for t in stored], -1)
        return (whole[..., self.rows(parameter)] if stored[1:] else whole).reshape(parameter.shape)

    def rows(self, parameter: Parameter) -> np.ndarray:
        """Where each of the model's rows is among those of the stored tensors, end to end."""
        first, *others = parameter.tensors
        count = first.shape[-1 - parameter.is_matrix] * len(parameter.tensors)
        if others and self._architecture.interleaves_experts:
            return np.arange(count).reshape(2, -1).T.ravel()
        if others or len(first.shape) > 2 or self.inputs(parameter) is not None:
            return np.arange(count)
        numbers = torch.arange(count, dtype=torch.float64)[:, None]
        return self._applied(first.name, numbers).flatten().long().numpy()

    def inputs(self, parameter: Parameter) -> torch.Tensor | None:
        """Which of the model's inputs each stored column takes, if they are out of order."""
        steps = self._steps(parameter.tensors[0].name)
        return next((s.input_permutation for s in steps if hasattr(s, "input_permutation")), None)

    def _steps(self, stored: str) -> list[ConversionOps]:
        pattern = rename_source_key(stored, self._renamings, self._converters)[1]
        return next((c.operations for c in self._converters if pattern in c.source_patterns), [])

    def _applied(self, stored: str, tensor: torch.Tensor) -> torch.Tensor:
        for part, undo in self._architecture.undo.items():
            tensor = undo(tensor, self._config) if part in stored else tensor
        for step in self._steps(stored):
            tensor = step.convert({stored: tensor}, [stored], [stored])[stored]
        return tensor

"""Which of a GGUF file's tensors each parameter is, and how Transformers rearranges them."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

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


def _own_rules(architecture: str, config: Any) -> tuple[list[Any], list[Any]] | None:
    """The renamings and the converters, where Transformers has such rules for the architecture."""
    from transformers.core_model_loading import WeightRenaming
    from transformers.integrations.gguf import GGUF_ARCHS

    if architecture not in GGUF_ARCHS:
        return None
    rules = copy.deepcopy(GGUF_ARCHS[architecture](config))
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if rule not in renamings]


def parameters(
    architecture: str, config: Any, tensors: Mapping[str, TensorRecord]
) -> dict[str, Parameter]:
    """By the model's names. A tied LM head is left out."""
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    wanted = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    names, found = dict[str, list[str]](), {}
    for name, stored in _renamed(architecture, config, wanted, tensors):
        names.setdefault(name, []).append(stored)
    for name in wanted if architecture != "gpt-oss" else ():  # That one's are interleaved.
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


def _renamed(
    architecture: str, config: Any, wanted: Mapping[str, Any], tensors: Mapping[str, TensorRecord]
) -> Iterator[tuple[str, str]]:
    """Pairs of the model's name and the file's."""
    import gguf
    from transformers.core_model_loading import rename_source_key

    if rules := _own_rules(architecture, config):
        yield from ((rename_source_key(stored, *rules)[0], stored) for stored in tensors)
        return
    [number] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name in wanted:
        stem = re.sub(r"\.weight$|\.bias$|(?<=_proj)_bias$", "", name)
        suffix = ".bias" if name.endswith("bias") else ".weight"
        stem = stem.replace("mlp.e_score_correction_bias", "mlp.gate.e_score_correction")
        if stem.endswith("experts.gate_up_proj"):
            halves = (table.get_name(stem.replace("gate_up", half)) for half in ("gate", "up"))
            yield from ((name, f"{half}{suffix}") for half in halves)
        else:
            yield name, f"{table.get_name(stem)}{suffix}"


class Conversion:
    """Undoes what llama.cpp's converter did to the values, by Transformers' own code."""

    def __init__(self, architecture: str, config: Any) -> None:
        from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

        self._rules = _own_rules(architecture, config)
        self._processor = TENSOR_PROCESSORS.get(architecture, TensorProcessor)(config.to_dict())
        self._interleaves = architecture == "gpt-oss"

    def values(self, parameter: Parameter, stored: list[torch.Tensor]) -> torch.Tensor:
        """For a parameter that is not a matrix."""
        whole = torch.cat([self._applied(parameter.tensors[0].name, t) for t in stored], -1)
        return (whole[..., self.rows(parameter)] if stored[1:] else whole).reshape(parameter.shape)

    def rows(self, parameter: Parameter) -> np.ndarray:
        """Where each of the model's rows is among those of the stored tensors, end to end."""
        first, *others = parameter.tensors
        count = first.shape[-1 - parameter.is_matrix] * len(parameter.tensors)
        if others and self._interleaves:
            return np.arange(count).reshape(2, -1).T.ravel()
        if others or len(first.shape) > 2 or self.inputs(parameter) is not None:
            return np.arange(count)
        numbers = torch.arange(count, dtype=torch.float64)[:, None]
        return self._applied(first.name, numbers).flatten().long().numpy()

    def inputs(self, parameter: Parameter) -> torch.Tensor | None:
        """Which of the model's inputs each stored column takes, if they are out of order."""
        steps = self._steps(parameter.tensors[0].name)
        return next((s.input_permutation for s in steps if hasattr(s, "input_permutation")), None)

    def _steps(self, stored: str) -> list[Any]:
        from transformers.core_model_loading import rename_source_key

        if not self._rules:
            return []
        pattern = rename_source_key(stored, *self._rules)[1]
        return next((c.operations for c in self._rules[1] if pattern in c.source_patterns), [])

    def _applied(self, stored: str, tensor: torch.Tensor) -> torch.Tensor:
        if not self._rules:
            made = self._processor.process(
                tensor.numpy(), stored, parsed_parameters={"tensors": {}}
            )
            return torch.from_numpy(np.ascontiguousarray(made.weights))
        for step in self._steps(stored):
            tensor = step.convert({stored: tensor}, [stored], [stored])[stored]
        return tensor

"""Undo what llama.cpp's converter did to a parameter."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf.architectures.record import Architecture, Undo
from cluster.checkpoint.gguf.mapping import Parameter, join_for


class Conversion(NamedTuple):
    architecture: Architecture
    config: PreTrainedConfig

    def is_as_stored(self, parameter: Parameter) -> bool:
        """Found without listing its rows, of which a table of n-grams has hundreds of millions."""
        is_changed = any(part in f".{parameter.known_as}." for part in self.architecture.undo)
        return parameter.known_as == parameter.tensors[0].name and not is_changed

    def values(self, parameter: Parameter, stored: list[torch.Tensor]) -> torch.Tensor:
        """For a parameter that is not a matrix."""
        if not stored:
            name, rules = parameter.known_as, self.architecture.from_config
            values = next(rules[part] for part in rules if part in name)(self.config, name)
            return values.reshape(parameter.shape)
        if parameter.is_mixed and parameter.known_as.endswith(".weight"):
            return torch.cat(stored)[self.rows(parameter)]
        return self._undone(parameter, stored).reshape(parameter.shape)

    def rows(self, parameter: Parameter) -> np.ndarray:
        """Where each of the model's rows is among those of the stored tensors, end to end."""
        counts = [tensor.shape[-2] for tensor in parameter.tensors]
        return self._undone(parameter, list(torch.arange(sum(counts)).split(counts))).numpy()

    def columns(self, parameter: Parameter) -> torch.Tensor | None:
        """Where each of the model's columns is stored, if they are out of order."""
        numbers = torch.arange(parameter.tensors[0].shape[-1])
        moved = self._applied(self.architecture.undo_columns, parameter, numbers)
        return None if torch.equal(moved, numbers) else moved

    def _undone(self, parameter: Parameter, stored: list[torch.Tensor]) -> torch.Tensor:
        is_joined = parameter.known_as != parameter.tensors[0].name
        join = join_for(self.architecture, parameter.known_as) if is_joined else None
        whole = join.combine(stored, self.config) if join else stored[0]
        return self._applied(self.architecture.undo, parameter, whole)

    def _applied(
        self, steps: Mapping[str, Undo], parameter: Parameter, tensor: torch.Tensor
    ) -> torch.Tensor:
        for part, undo in steps.items():
            tensor = undo(tensor, self.config) if part in f".{parameter.known_as}." else tensor
        return tensor

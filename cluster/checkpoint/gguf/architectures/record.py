"""All that sets one architecture's files apart."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.metadata import Metadata

Rules = dict[str, settings.Rule]
Undo = Callable[[torch.Tensor, PreTrainedConfig], torch.Tensor]


class Architecture(NamedTuple):
    name: str  # The file's.
    model_type: str
    config: Mapping[str, settings.Rule]  # The entries of Transformers' config.
    expects: Mapping[str, settings.Rule] = {}  # Keys that must be absent or have these values.
    defaults: Mapping[str, object] = {}  # llama.cpp's, for keys that are absent.
    when: Callable[[Metadata], object] = bool  # For a name that has several model types.
    renames: Mapping[str, str] = {}  # Parts of the model's names, as `gguf`'s table has them.
    # Undoes the converter's change to tensors with that in their names. Of a matrix, it may only
    # reorder the rows.
    undo: Mapping[str, Undo] = {}
    # Matrices that may be stored one below the other: their names, and the key with the rows of
    # the second unless they are halves.
    stacked: Mapping[str, tuple[str, str, str | None]] = {}
    interleaves_experts: bool = False  # The model has their gate and up rows in turn.

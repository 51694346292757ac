"""All that sets one architecture's files apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.metadata import Metadata

Rules = dict[str, settings.Rule]
# Takes a small tensor's values, or the numbers of a matrix's rows, which it may only rearrange.
Undo = Callable[[torch.Tensor, PreTrainedConfig], torch.Tensor]


class Join(NamedTuple):
    """How a tensor that a file lacks is made from others of its block."""

    parts: tuple[str, ...]
    # Takes what an `Undo` does, for each part. The rows are numbered on from part to part.
    combine: Callable[[list[torch.Tensor], PreTrainedConfig], torch.Tensor] = lambda parts, _: (
        torch.cat(parts, -1)
    )


class Architecture(NamedTuple):
    name: str  # The file's.
    model_type: str
    config: Mapping[str, settings.Rule]  # The entries of Transformers' config. "**" gives several.
    expects: Mapping[str, settings.Rule] = {}  # Keys that must be absent or have these values.
    idle: Sequence[str] = ()  # Keys that its converter writes, and its model has no use for.
    defaults: Mapping[str, object] = {}  # llama.cpp's, for keys that are absent.
    # For a name that has several model types: a test of the keys, and a part of a tensor's name.
    when: Callable[[Metadata], object] = bool
    with_tensor: str = ""
    # Patterns in the model's names, and how `gguf`'s table has them, or else the file.
    renames: Mapping[str, str] = {}
    # Undo the converter's changes to tensors with that in their names, between dots.
    undo: Mapping[str, Undo] = {}
    undo_columns: Mapping[str, Undo] = {}
    joins: Mapping[str, Join] = {}  # Besides `JOINS`.
    stacked: Mapping[str, Sequence[str]] = {}  # Besides `STACKED`.
    # For parameters with that in their names, which a file states as keys. Takes the name too.
    from_config: Mapping[str, Callable[[PreTrainedConfig, str], torch.Tensor]] = {}
    unused: str = "$^"  # A pattern for the tensors that a file may have, and the model not need.


JOINS = {
    "attn_qkv": Join(("attn_q", "attn_k", "attn_v")),
    "ffn_gate_up": Join(("ffn_gate", "ffn_up")),
    "ffn_gate_up_exps": Join(("ffn_gate_exps", "ffn_up_exps")),
    "ffn_gate_up_shexp": Join(("ffn_gate_shexp", "ffn_up_shexp")),
    # Each head's keys, transposed, and its values.
    "attn_kv_b": Join(("attn_k_b", "attn_v_b"), lambda kv, _: torch.cat([kv[0].mT, kv[1]], 1)),
}
# Tensors that a file may hold as one, each below the last.
STACKED = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}

"""Refuse stored tensors that have no place in the model, and were meant to change its answers."""

import re
from collections.abc import Mapping

from cluster.checkpoint.refusals import MERGE_IT
from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError
from cluster.model.hf.traced_model import TracedModel

_OF_AN_ADAPTER = re.compile(r"(^|\.)(lora_[a-z]\w*|ia3_l|base_layer)(\.|$)", re.IGNORECASE)
# Experts that are stored one by one are found later, under other names.
_OF_AN_EXPERT = re.compile(r"\.(experts|moe)\.")


def check_unplaced(traced_model: TracedModel, unplaced: Mapping[str, str]) -> None:
    """`unplaced` has the stored name of each such tensor, by the name that the model would use.

    Checkpoints often hold old buffers, scales, encoders and MTP layers, which are rightly unread.
    """
    for stored in filter(_OF_AN_ADAPTER.search, unplaced.values()):
        raise ModelError(f"the checkpoint has an adapter's tensor, {stored:.200}. {MERGE_IT}")
    if traced_model.family.is_multimodal:  # Its layers may have parts that only images use.
        return
    paths = [f"{path}." for path in traced_model.layer_paths]
    # A layer that borrows another's KV or index may have weights of its own stored all the same.
    known = {name for layer in traced_model.layers for name in layer.state_dict()}
    expected = getattr(traced_model.model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for name, stored in unplaced.items():
        if not name.endswith(".weight") or _OF_AN_EXPERT.search(name):
            continue
        within = {name.removeprefix(path) for path in paths if name.startswith(path)}
        if within - known and not any(re.search(pattern, name) for pattern in expected):
            raise _no_place(stored)


def check_no_bias(weights: Weights, stored: str) -> None:
    """For a linear layer that has none. Some quantizers store zeros for every layer."""
    # Shards were checked when they were written, and only their first rank has such tensors.
    if not weights.are_shards and weights.read(stored).any():
        raise _no_place(stored)


def _no_place(stored: str) -> ModelError:
    return ModelError(
        f"the checkpoint has the tensor {stored:.200}, for which its config leaves no place: "
        "the config may be another model's"
    )

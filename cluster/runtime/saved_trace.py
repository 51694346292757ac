"""A model is traced once, when it is inspected. Every stage builds it from that trace."""

import importlib
from typing import TYPE_CHECKING

import msgspec

from cluster.runtime.transport.messages import SavedTrace

if TYPE_CHECKING:
    from cluster.model.hf.traced_model import TracedModel


def save(traced_model: "TracedModel") -> SavedTrace:
    data = msgspec.msgpack.encode(traced_model.trace)
    return SavedTrace(_versions(), type(traced_model.base).__module__, data)


def prepare(saved: SavedTrace | None) -> None:
    """Do ahead of time what only the first load of a process needs."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("")  # It compiles every family's patterns.
    if saved and saved.versions == _versions():
        importlib.import_module(saved.module)


def load(saved: SavedTrace | None) -> "TracedModel | None":
    """None if this node lacks the config, or has other libraries, whose models may differ."""
    from cluster.model.hf.trace import Trace
    from cluster.model.hf.traced_model import TracedModel

    source = saved.source if saved and saved.versions == _versions() else None
    if not (saved and source and (folder := source.local_folder())):
        return None
    trace = msgspec.msgpack.decode(saved.data, type=Trace)
    model = TracedModel(folder, saved.quantize, trace=trace)
    return None if source.changed_in(folder) else model


def _versions() -> str:
    import torch
    import transformers

    return f"{torch.__version__.partition('+')[0]} {transformers.__version__}"

"""A model is traced once, when it is inspected. Every stage builds it from that trace."""

import importlib
from typing import TYPE_CHECKING

import msgspec

from cluster.runtime.transport.messages import SavedTrace

if TYPE_CHECKING:
    from cluster.model.hf.trace import Trace
    from cluster.model.hf.traced_model import TracedModel


def save(traced_model: "TracedModel") -> SavedTrace:
    data = msgspec.msgpack.encode(traced_model.trace)
    dtype = "" if traced_model.describe("auto").is_quantized else str(traced_model.stored_dtype)
    return SavedTrace(_versions(), type(traced_model.base).__module__, data, dtype)


def prepare(saved: SavedTrace | None) -> None:
    """Do ahead of time what only the first load of a process needs."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("")  # It compiles every family's patterns.
    if saved and saved.versions == _versions():
        importlib.import_module(saved.module)


def load(saved: SavedTrace | None) -> "Trace | None":
    """None if this node has other libraries, whose models may differ."""
    from cluster.model.hf.trace import Trace

    is_usable = saved and saved.versions == _versions()
    return msgspec.msgpack.decode(saved.data, type=Trace) if saved and is_usable else None


def _versions() -> str:
    import torch
    import transformers

    return f"{torch.__version__.partition('+')[0]} {transformers.__version__}"

"""A model is traced once, when it is inspected. Every stage starts from a copy of that trace."""

import importlib
import zlib
from typing import TYPE_CHECKING

import cloudpickle

from cluster.runtime.transport.messages import SavedTrace

if TYPE_CHECKING:
    from cluster.model.hf.traced_model import TracedModel


def save(traced_model: "TracedModel") -> SavedTrace:
    data = zlib.compress(cloudpickle.dumps(traced_model), 1)
    dtype = "" if traced_model.describe("auto").is_quantized else str(traced_model.stored_dtype)
    return SavedTrace(_versions(), type(traced_model.base).__module__, data, dtype)


def prepare(saved: SavedTrace | None) -> None:
    """Do ahead of time what only the first load of a process needs."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("")  # It compiles every family's patterns.
    if saved and saved.versions == _versions():
        importlib.import_module(saved.module)


def load(saved: SavedTrace | None) -> "TracedModel | None":
    """None if this node has other libraries, whose classes may differ."""
    is_usable = saved and saved.versions == _versions()
    return cloudpickle.loads(zlib.decompress(saved.data)) if saved and is_usable else None


def _versions() -> str:
    import torch
    import transformers

    return f"{torch.__version__.partition('+')[0]} {transformers.__version__}"

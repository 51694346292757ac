"""What a stage is to hold, and how it is to run: plain data, which the engine sends to a worker."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from cluster.checkpoint.source import ModelSource

Layers = tuple[int, int]


class StageSpec(NamedTuple):
    """Fields with the name of a setting take that setting's values."""

    source: ModelSource
    ranges: Sequence[Layers]
    device: str = "cpu"
    threads: int = 1
    dtype: str = "auto"
    quantize: str | None = None
    activations: str = "exact"  # Never "auto": see `activations_for`.
    kv_dtype: str = "auto"
    head: str = "lm"  # A key of `heads.registry.HEADS`. Only the last stage has a head.
    images: bool = False  # If so, chunks may have them, and the first stage holds the encoder.
    max_graph_seqs: int = 64  # The most decodes in one CUDA graph. 0 turns graphs off.
    fuse: bool = True  # If not, every layer runs as Transformers wrote it.


def activations_for(source: ModelSource, asked: str = "auto") -> str:
    """A file's own arithmetic is the default, and GGUF's own engine rounds for quantized types."""
    if asked != "auto":
        return asked
    config = json.loads((source.folder() / "config.json").read_bytes()) if source.gguf else {}
    return "int8" if "quantization_config" in config else "exact"

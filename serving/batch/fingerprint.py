"""Row ids and `precision`, which are a stored format: changing them breaks resuming older outputs.

An id only samples the model's files. It is `conditions` that tells any two models apart.
"""

import hashlib
import os
from pathlib import Path

from cluster.checkpoint.source import ModelSource
from cluster.config.parts import ModelSettings
from cluster.errors import ModelError, os_errors_as
from cluster.model.spec import activations_for

ID_START = "batch_req_"
AS_STORED = "the stored weights"

_FILES = "config.json", "generation_config.json", "*.safetensors", "rank_*/*.safetensors"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def model_prefix(source: ModelSource) -> str:
    """The model's part of a row id. A folder is hashed by content, as its path varies by job."""
    digest = hashlib.sha256((source.commit or "").encode())
    for name in source.gguf:
        digest.update(name.encode() if source.commit else _sample(source.weight_files()[name]))
    for pattern in () if source.commit or source.gguf else _FILES:
        for path in sorted(source.folder().glob(pattern)):
            digest.update(_sample(path))
    return ID_START + digest.hexdigest()[:8]


def precisions_of(settings: ModelSettings, source: ModelSource) -> dict[str, str]:
    """The `precision` that rows may have, the best first, each with its `activations`.

    Rows hold it as text, so their ids do not change. With no flag, exact rows may go on.
    """
    flags = {"dtype": settings.dtype, "quantize": settings.quantize or "auto"}
    weights = [f"--{name} {value}" for name, value in flags.items() if value != "auto"]
    own, exact = activations_for(source, settings.activations), " ".join(weights) or AS_STORED
    found = {} if own == "exact" else {" ".join([*weights, f"--activations {own}"]): own}
    return found | ({exact: "exact"} if settings.activations in ("auto", "exact") else {})


def line_key(content: str) -> str:
    """The input line's part of a row id."""
    return hashlib.sha256(content.encode(errors="surrogatepass")).hexdigest()[:24]


def _sample(path: Path) -> bytes:
    with os_errors_as(ModelError, f"cannot read {path}"), path.open("rb") as file:
        size = path.stat().st_size
        starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)

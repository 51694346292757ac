"""Why some files are not a model that can be served, judged by their names and its config."""

import contextlib
import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from cluster.checkpoint.gguf import names as gguf_names
from cluster.checkpoint.identity import ADAPTER_CONFIG, INDEX_FILE, META_FILE, MODEL_FILE
from cluster.errors import ModelError

MERGE_IT = "Adapters cannot be applied: merge it into the weights, as by PEFT's merge_and_unload"
_ADAPTER_FILES = ADAPTER_CONFIG, "adapter_model.*", "adapters.safetensors", "lora.safetensors"
_SHARD = "model*-of-*.safetensors"
_PICKLES = "pytorch_model*.bin", "*.pt", "*.pth"


def check_no_adapter(model: str, folder: Path, names: Collection[str]) -> None:
    """Transformers would apply one that lies beside a model, so the model alone would be wrong."""
    if not (found := _matching(names, _ADAPTER_FILES)):
        return
    if "config.json" in names and _matching(names, ["model*.safetensors*", META_FILE, _PICKLES[0]]):
        raise ModelError(
            f"{model} has an adapter beside its model ({found[0]}). {MERGE_IT}. To serve the "
            "base model, give a folder without the adapter's files"
        )
    base = _stated(folder / ADAPTER_CONFIG, "base_model_name_or_path")
    of_base = f" for {base!s:.200}" if base else ""
    raise ModelError(f"{model} is an adapter{of_base}, not a model ({found[0]}). {MERGE_IT}")


def check_weights_are_usual(model: str, folder: Path) -> None:
    named = _stated(folder / "config.json", "transformers_weights")
    if named and named not in (MODEL_FILE, INDEX_FILE):
        raise ModelError(
            f"the config of {model} puts its weights in {named!s:.200} (transformers_weights), "
            f"but only {MODEL_FILE} or {INDEX_FILE} is read"
        )


def lacks_index(names: Collection[str]) -> bool:
    return bool(_matching(names, [_SHARD])) and not {INDEX_FILE, MODEL_FILE} & set(names)


def no_weights(model: str, names: Collection[str], is_on_hub: bool) -> ModelError:
    """The error for a model that has no safetensors file, naming what it has instead."""
    if lacks_index(names):
        return ModelError(f"{model} has its weights in several files, but no {INDEX_FILE}")
    if advice := gguf_advice(model, names, is_on_hub):
        return ModelError(f"{model} has no safetensors weights, so {advice}")
    if pickles := _matching(names, _PICKLES):
        return ModelError(
            f"{model} has no safetensors weights, only pickle files, which can run code and are "
            f"never loaded ({pickles[0]})"
        )
    where = "" if is_on_hub else " on this node"
    return ModelError(f"{model} has no safetensors weights{where} (no {MODEL_FILE})")


def gguf_advice(model: str, names: Collection[str], is_on_hub: bool) -> str | None:
    if not (models := gguf_names.models_among(names)):
        return None
    ending = f":{gguf_names.quantization_of(models[0])}" if is_on_hub else f"/{models[0]}"
    return f"name one of its GGUF files, as in {model}{ending}"


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns))


def _stated(path: Path, key: str) -> object:
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        return json.loads(path.read_bytes()).get(key)
    return None

"""The sweep's models, by kind. Beside each module, the sweep lists those that have passed."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    model_type: str
    settings: Mapping[
        str, object
    ] = {}  # Laid over the tiny ones, and likewise within a `text_config`.
    flags: tuple[str, ...] = ()  # The converter's.
    # Changes to config.json, where the converter expects a publisher's keys. None removes one.
    published: Mapping[str, object] = {}
    # Changes the saved tensors in place, where the converter expects a publisher's.
    tensors: Callable[[dict], None] | None = None
    # Changes to the file's keys, as `edited` takes them, to make it an older converter's.
    keys: Mapping[str, object] = {}
    is_kept: bool = False  # As a sample in `files/`, which the suite runs without llama.cpp.


def kinds():
    """Each module's `CASES`, by the path of its list."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return {Path(module.__file__).with_suffix(".txt"): module.CASES for module in modules}


def passed(path):
    """The architecture and the model type that each case was read as."""
    rows = map(str.split, path.read_text().splitlines() if path.exists() else ())
    return {name: tuple(record) for name, *record in rows}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}

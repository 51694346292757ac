"""The sweep's models, by kind. Beside each module, the sweep lists those that have passed."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

_MTP_PARTS = [f"model.layers.2.{n}" for n in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]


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
    older: Callable[[dict], None] | None = None  # Likewise, its arrays of floats, by name.
    is_kept: bool = False  # As a sample in `files/`, which the suite runs without llama.cpp.


def renaming(renames):
    """For `tensors`: Transformers does not save every type under its publisher's names."""

    def rename(tensors):
        for name in list(tensors):
            new = functools.reduce(lambda new, pair: re.sub(*pair, new), renames.items(), name)
            tensors[new] = tensors.pop(name)

    return rename


def with_mtp(tensors, layer="model.layers.2.", parts=_MTP_PARTS):
    """For `tensors`: a changed copy of the second layer, and the parts that join its inputs."""
    last = {name: one for name, one in tensors.items() if name.startswith("model.layers.1.")}
    tensors |= {name.replace("model.layers.1.", layer): one.flip(0) for name, one in last.items()}
    for index, name in enumerate(parts[:3]):
        tensors[f"{name}.weight"] = tensors["model.norm.weight"].roll(index + 1)
    head = tensors["lm_head.weight"].repeat(2, 1)
    tensors[f"{parts[3]}.weight"] = head[: 2 * head.shape[1]].view(head.shape[1], -1).clone()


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
ROUTED = {"routed_scaling_factor": 1.75, "n_shared_experts": 2, "n_group": 2, "topk_group": 1}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.75}
GRANITE |= {"attention_multiplier": 0.5}
# For `published`. The converter then reads config.json itself, and not through Transformers.
AS_WRITTEN = {"model_type": "unknown"}
# For samples that are kept. A type gets only those of these that it has.
FEW = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 3) | {"n_group": 1}
FEW |= dict.fromkeys(["intermediate_size", "shared_expert_intermediate_size"], 32)

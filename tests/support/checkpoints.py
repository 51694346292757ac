"""Altered copies of a saved model."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_file

FILE, UP = "model.safetensors", "model.layers.1.mlp.up_proj.weight"


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def variant(model, tensors=None, **config):
    """A copy of the model with these tensors in place of its own."""
    folder = shutil.copytree(model, f"{model}-variant")
    if tensors:
        save_file({k: v.contiguous() for k, v in tensors.items()}, Path(folder, FILE))
    edit_config(folder, **config)
    return folder

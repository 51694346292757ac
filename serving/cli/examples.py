"""The examples in `configs/` come with the package, so the manual's commands work anywhere."""

import os
from importlib.resources import files
from pathlib import Path

from serving.cli.display.terminal import note

_FOLDER = "configs"


def path_or_example(path: str) -> str:
    """A folder of the user's own by that name is never mixed with the examples."""
    if not path.startswith(f"{_FOLDER}/") or os.path.lexists(_FOLDER):
        return path
    example = Path(str(files("serving")), path)
    if not os.path.exists(example):
        return path
    note(f"using Stagecoach's example {path}, since this folder has no {_FOLDER}/")
    return str(example)

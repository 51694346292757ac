"""Carry a pinned model's config, tokenizer and templates to a machine that lacks them."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from cluster.checkpoint import own_folders
from cluster.checkpoint.source import ModelSource
from cluster.disk.memo import Version
from cluster.errors import ModelError


def read(source: ModelSource) -> dict[str, bytes]:
    """By name, for `store`."""
    found = {}
    for name, path in source.small_files(source.folder()).items():
        with Version(path).open() as file:
            found[name] = file.read()
    return found


def store(source: ModelSource, files: Mapping[str, bytes]) -> Path:
    """Raises unless they are what was pinned. `source.local_folder()` then finds them."""

    def write(folder: Path) -> None:
        for name, data in files.items():
            if (parts := PurePosixPath(name)).is_absolute() or ".." in parts.parts:
                raise ModelError(f"{name!r:.200} is not a file of {source.name}")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        if changed := source.changed_in(folder):
            raise ModelError(f"{changed[0]} of {source.name} is not as it was when it was started")

    own_folders.make(source.kept_folder, write)
    return source.kept_folder

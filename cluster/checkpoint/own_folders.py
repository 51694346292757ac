"""Folders of a model's small files in our cache: copies, and those made from a GGUF file."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from cluster.checkpoint.identity import contents, matching
from cluster.disk import caches, digests
from cluster.errors import ModelError, os_errors_as

_SEAL = ".seal"
_KEPT = 256


def path_for(*key: object) -> Path:
    return caches.folder("configs") / digests.of_values(*key)


def files_in(folder: Path) -> dict[str, Path]:
    return {name: path for name, path in matching(folder, ["**/*"]).items() if name != _SEAL}


def is_whole(folder: Path) -> bool:
    """Whether it has the files that it was made with, and no byte of them has changed."""
    with contextlib.suppress(ModelError):
        if caches.read(folder / _SEAL) == _digest(folder):
            caches.mark_used(folder)
            return True
    return False


def make(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` makes the folder that it is given, and may leave other files beside that."""
    with os_errors_as(ModelError, f"cannot write in {folder.parent}"):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write(written := Path(scratch, "folder"))
            caches.write(written / _SEAL, _digest(written))
            if not is_whole(folder):
                with contextlib.suppress(FileNotFoundError):
                    folder.rename(Path(scratch, "damaged"))
                with contextlib.suppress(OSError):  # Another process was first.
                    written.rename(folder)
        caches.keep_latest(folder.parent.iterdir(), _KEPT)


def _digest(folder: Path) -> bytes:
    return digests.of_values(contents(files_in(folder))).encode()

"""What was found out about a model is kept on disk, since finding it needs seconds of imports."""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import cloudpickle
import platformdirs

import cluster

_T = TypeVar("_T")
_KEPT = 32


def remembered(model_folder: Path, settings: object, find: Callable[[], _T]) -> _T:
    """`find` may depend on the model's JSON files, and on the `repr` of `settings`."""
    folder = Path(platformdirs.user_cache_dir("stagecoach"), "models")
    path = folder / _key(model_folder, settings)
    with contextlib.suppress(Exception):  # A damaged file can raise any.
        return cloudpickle.loads(path.read_bytes())
    found = find()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(cloudpickle.dumps(found))
        Path(file.name).replace(path)
        for old in sorted(folder.iterdir(), key=lambda one: one.stat().st_mtime_ns)[:-_KEPT]:
            old.unlink()
    return found


def _key(model_folder: Path, settings: object) -> str:
    versions = sys.version, *map(metadata.version, ("torch", "transformers"))
    digest = hashlib.sha256(repr((str(model_folder), settings, versions)).encode())
    code = Path(cluster.__file__).parent
    for path in sorted([*code.rglob("*.py"), *code.rglob("*.txt"), *model_folder.glob("*.json")]):
        with contextlib.suppress(OSError), path.open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()

"""What was found out about a model is kept on disk, since finding it needs seconds of imports."""

import contextlib
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec

from cluster.checkpoint.identity import contents, small_files_in
from cluster.disk import caches, digests

_T = TypeVar("_T")
_KEPT = 32


def remembered(model_folder: Path, settings: object, kind: type[_T], find: Callable[[], _T]) -> _T:
    """`find` may depend on the model's small files, and on the `repr` of `settings`."""
    path = caches.folder("models") / _key(model_folder, settings)
    if stored := caches.read(path):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(stored, type=kind)
    found = find()
    if _key(model_folder, settings) == path.name:  # Otherwise the files changed meanwhile.
        caches.write(path, msgspec.msgpack.encode(found))
        caches.keep_latest(path.parent.glob("*"), _KEPT)
    return found


def _key(model_folder: Path, settings: object) -> str:
    versions = sys.version, *map(metadata.version, ("torch", "transformers"))
    code, files = digests.of_code("**/*.py", "**/*.txt"), contents(small_files_in(model_folder))
    return digests.of_values(str(model_folder), files, settings, versions, code)

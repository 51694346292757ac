"""Write a folder so that it appears whole or not at all."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from cluster.checkpoint.identity import META_FILE, MODEL_FILE
from cluster.checkpoint.meta import Folder
from cluster.errors import ConfigError, ModelError, os_errors_as

# Called with the current activity, the bytes done and the total bytes.
OnProgress = Callable[[str, int, int], None]

_UNFINISHED = ".unfinished"
_COMPANIONS = (
    "*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.md", "LICENSE*", "NOTICE*",
    "additional_chat_templates/*.jinja",
)  # fmt: skip


@contextmanager
def new_folder(out: Folder) -> Iterator[Path]:
    """Yield a scratch folder that becomes `out` on success. `out` must be new or empty."""
    target = Path(os.path.realpath(os.path.expanduser(out)))
    with writing(out):
        # An existing folder may be a mount point, which nothing can be renamed over.
        if in_place := target.exists():
            _require_empty(target, out)
        scratch = (
            target / _UNFINISHED if in_place else target.parent / f".{target.name}{_UNFINISHED}"
        )
        with scratch_folder(scratch, out):
            yield scratch
            if target.exists():
                _require_empty(target, out)
            if not in_place:
                scratch.rename(target)
                return
            # The file that makes the folder loadable goes last.
            for path in sorted(scratch.iterdir(), key=lambda p: p.name in (META_FILE, MODEL_FILE)):
                path.rename(target / path.name)


@contextmanager
def scratch_folder(path: Path, out: Folder) -> Iterator[None]:
    """Lock `path`, clear what a killed run left in it, and remove it afterwards."""
    path.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Not every file system has locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another process is writing {out}") from None
        for left in path.iterdir():
            shutil.rmtree(left) if left.is_dir() else left.unlink()
        try:
            yield
        finally:
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(descriptor)


def writing(out: Folder) -> AbstractContextManager[None]:
    return os_errors_as(ModelError, f"cannot write {out}")


def write_json(path: Path, content: Mapping[str, object]) -> None:
    _write(path, f"{json.dumps(content)}\n".encode())


def copy_companions(folder: Path, out: Path) -> None:
    """Copy the files that go with the weights: the config, the tokenizer and the licence."""
    for path in {path for pattern in _COMPANIONS for path in folder.glob(pattern)}:
        if path.is_file() and path.name != META_FILE and not path.name.endswith(".index.json"):
            with os_errors_as(ModelError, f"cannot read {path}"):
                content = path.read_bytes()
            copy = out / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            _write(copy, content)


def counter(on_progress: OnProgress, what: str, total: int) -> Callable[[int], None]:
    """Return a callback that adds up its amounts, and reports each running total."""
    done = 0

    def add(amount: int) -> None:
        nonlocal done
        done += amount
        on_progress(what, done, total)

    return add


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _require_empty(target: Path, out: Folder) -> None:
    if not target.is_dir():
        raise ConfigError(f"{out} is a file: give a new or empty folder")
    if any(path.name != _UNFINISHED for path in target.iterdir()):
        raise ConfigError(f"{out} is not empty: give a new or empty folder")

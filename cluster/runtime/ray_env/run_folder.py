"""The folder of one private Ray, with its logs. Those of the last few runs are kept."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from cluster.disk import caches
from cluster.scratch import scratch_folder

KEPT_RUNS = 3


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    """A run holds its folder's lock, which even a kill releases."""
    root = scratch_folder(os.environ.get("RAY_TMPDIR"))
    with contextlib.ExitStack() as stack:
        with FileLock(root / "runs.lock"):
            _remove_old_runs(root)
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=root))
            stack.enter_context(FileLock(folder / "lock", thread_local=False))
        yield folder


def _remove_old_runs(root: Path) -> None:
    ended = []
    for folder in root.glob("run-*"):
        before = folder.stat()
        with contextlib.suppress(Timeout), FileLock(folder / "lock", timeout=0):
            ended.append(folder)
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))  # Locking may change it.
    caches.keep_latest(ended, KEPT_RUNS - 1)

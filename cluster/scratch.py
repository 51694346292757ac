"""This user's folder in the temporary folder, for logs and for caches that have no other place."""

import os
import stat
import tempfile
from pathlib import Path

from cluster.errors import ConfigError


def scratch_folder(parent: str | None = None) -> Path:
    folder = Path(parent or tempfile.gettempdir(), f"stagecoach-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    # Anyone could have made it first, and code is loaded from it.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise ConfigError(f"{folder} is not this user's own folder: remove it, or set TMPDIR")
    return folder

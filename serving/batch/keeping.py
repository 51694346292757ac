"""Keep a job's output out of Ray's copy of the working directory, which Ray deletes."""

import shutil
from pathlib import Path

import platformdirs

from cluster.errors import BatchError, os_errors_as

_JOB_COPIES = "working_dir_files"


def kept(target: Path) -> Path:
    """Where to write `target`. In such a copy it becomes a link, for the job's later commands."""
    parts = target.resolve().parts
    if _JOB_COPIES not in parts or target.is_dir() or not target.parent.is_dir():
        return target.resolve() if target.is_symlink() else target
    # Ray names a copy by its content, so the same job finds its own output again.
    inside = parts[parts.index(_JOB_COPIES) + 1 :]
    place = Path(platformdirs.user_data_dir("stagecoach"), "batch", *inside)
    with os_errors_as(BatchError, f"cannot keep {target} in {place.parent}"):
        place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if target.is_file() and not place.exists():
            shutil.copyfile(target, partial := place.with_name(f"{place.name}.part"))
            partial.replace(place)
        target.unlink(missing_ok=True)
        target.symlink_to(place)
    return place

"""Notice the death of a private Ray, where calls to it would hang for a minute and then abort."""

import contextlib

import psutil

_VITAL = {"gcs_server": "control store (GCS)", "raylet": "node manager (raylet)"}
_watched: dict[str, psutil.Process] = {}


def watch(starter: int | None) -> None:
    """Watch the Ray that the process `starter` began, or none."""
    found = {}
    for child in psutil.Process(starter).children() if starter else ():
        with contextlib.suppress(psutil.Error):
            if (name := child.name()) in _VITAL and is_running(child):
                found[name] = child
    _watched.clear()
    _watched.update(found)


def is_watching() -> bool:
    return bool(_watched)


def ray_loss() -> str | None:
    """Why the watched Ray is gone, if it is."""
    for name, process in list(_watched.items()):
        if not is_running(process):
            return f"Ray's {_VITAL[name]} died, and nothing can be served without it"
    return None


def ray_is_usable() -> bool:
    import ray  # A daemon uses the rest of this file, and loads no Ray.

    return ray.is_initialized() and not ray_loss()


def kill(processes: list[psutil.Process], wait_s: float = 2) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=wait_s)


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

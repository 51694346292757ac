"""What `up` and `join` leave on disk, so that later commands find the cluster."""

import contextlib
import json
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from cluster.errors import ConfigError, os_errors_as

_PROBE_S = 5  # Another command holds the daemon's lock for a moment, to see if it is free.


@dataclass(frozen=True)
class Membership:
    head: str  # HOST:PORT
    token: str = field(repr=False)
    is_head: bool
    host: str | None  # This node's address. None is the one from which it reaches the head.
    cpus: int | None = None
    dashboard_port: int | None = None

    @property
    def command(self) -> str:
        return "stagecoach up" if self.is_head else "stagecoach join"

    @property
    def variables(self) -> dict[str, str]:
        """With these, Ray's own calls are let in."""
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}


def state_folder() -> Path:
    return Path(platformdirs.user_state_dir("stagecoach"))


def machine_file(ending: str) -> Path:
    """Machines may share a home folder."""
    return state_folder() / f"{socket.gethostname()}.{ending}"


def recorded() -> Membership | None:
    try:
        return Membership(**json.loads(machine_file("json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def record(membership: Membership) -> None:
    _write(machine_file("json"), json.dumps(asdict(membership)))


def forget() -> None:
    machine_file("json").unlink(missing_ok=True)


def mark_unfinished() -> None:
    """Ray is being started or ended. If this command is killed, the next ends what is left."""
    _write(machine_file("unfinished"), "")


def mark_finished() -> None:
    machine_file("unfinished").unlink(missing_ok=True)


def is_unfinished() -> bool:
    return machine_file("unfinished").exists()


def own_token() -> str:
    """It is kept, so that the others can join again after the head restarts."""
    path = state_folder() / "token"
    with _naming_failures():
        if not path.exists() or not path.read_text().strip():
            _write(path, secrets.token_hex(16))
        return path.read_text().strip()


def daemon_lock() -> FileLock:
    """The daemon holds it for as long as it lives. A kill or a reboot releases it."""
    return FileLock(machine_file("lock"), timeout=_PROBE_S)


def is_running() -> bool:
    with contextlib.suppress(Timeout), daemon_lock().acquire(timeout=0.2):
        return False
    return True


@contextlib.contextmanager
def changing() -> Iterator[None]:
    """One `up`, `join` or `down` runs at a time."""
    with contextlib.ExitStack() as held:
        with _naming_failures():
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(machine_file("command"), timeout=0))
            except Timeout:
                raise ConfigError(
                    "another `up`, `join` or `down` is running: wait for it"
                ) from None
        yield


def _write(path: Path, text: str) -> None:
    """Whole or not at all, even if the power fails."""
    draft, flags = machine_file("new"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with _naming_failures():
        with open(os.open(draft, flags, 0o600), "w") as file:
            print(text, end="", file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)


def _naming_failures() -> contextlib.AbstractContextManager[None]:
    advice = "Set XDG_STATE_HOME to another folder"
    return os_errors_as(ConfigError, f"cannot use {state_folder()}", advice)

"""The state folder: this machine's flags and key, its roster, and the files that TLS reads."""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs
from filelock import FileLock, Timeout

from cluster.errors import ConfigError, os_errors_as
from cluster.runtime.membership import addresses, credentials
from cluster.runtime.membership.roster import Roster, Secrets

NAME_VARIABLE = "STAGECOACH_MACHINE"  # A daemon's processes keep its `own_name`.
_PROBE_S = 5  # Another command holds the daemon's lock for a moment, to see if it is free.
_NODE_FILES = "ca.crt", "node.crt", "node.key"
_T = TypeVar("_T")


class Flags(msgspec.Struct, frozen=True):
    """Those of `up` or `join`, as they were given."""

    host: str | None = None  # An address or an interface.
    cpus: int | None = None
    port: int | None = None
    dashboard_port: int | None = None
    address: dict[str, Any] = {}  # Where the API listens, as settings.


class Machine(msgspec.Struct, frozen=True):
    id: str
    flags: Flags
    port: int  # Where its daemon listens.
    is_founder: bool  # Its cluster began with its `up`.
    interface: str = ""  # With which it joined.
    version: int = 2


class FirstRecord(msgspec.Struct, frozen=True):
    """The first version of a machine's record. It had no roster, and its token is never used."""

    head: str
    is_head: bool
    host: str | None
    cpus: int | None = None
    dashboard_port: int | None = None


def state_folder() -> Path:
    return Path(platformdirs.user_state_dir("stagecoach"))


def machine_file(ending: str) -> Path:
    """Machines may share a home folder."""
    return state_folder() / f"{own_name()}.{ending}"


def own_name() -> str:
    """The host's name when it first joined. If that has changed, its network cards tell."""
    name = os.environ.get(NAME_VARIABLE) or socket.gethostname()
    if not os.path.exists(state_folder() / f"{name}.machine"):
        with contextlib.suppress(OSError):
            for path in sorted(state_folder().glob("*.cards")):
                if set() < set(path.read_text(errors="replace").split()) <= addresses.hardware():
                    return path.stem
    return name


def recorded() -> Machine | None:
    return _read("machine", Machine)


def first_record() -> FirstRecord | None:
    return _read("json", FirstRecord)


def stored_roster() -> Roster | None:
    return _read("roster", Roster)


def record(machine: Machine) -> None:
    if cards := addresses.hardware(only_used=True):
        _write(machine_file("cards"), "\n".join(cards).encode())
    _write(machine_file("machine"), msgspec.json.encode(machine))
    machine_file("json").unlink(missing_ok=True)


def store(roster: Roster) -> None:
    _write(machine_file("roster"), msgspec.json.encode(roster))


def forget() -> None:
    """The machine is in no cluster, and would join one as a stranger."""
    endings = "machine", "json", "roster", "pem", "cluster.pem", *_NODE_FILES
    for path in list(map(machine_file, endings)):
        path.unlink(missing_ok=True)


def own_certificate() -> str:
    """It is made at the first call. The file has its key too."""
    if not (path := machine_file("pem")).exists():
        _write(path, "".join(credentials.new_machine()).encode())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path)
        return path.read_text().partition("-----BEGIN PRIVATE")[0]
    except (OSError, UnicodeError) as error:
        raise _unreadable(path, error) from None


def write_authority(secrets: Secrets) -> Path:
    """This and the next write files, which is how `ssl` and Ray take keys."""
    _write(path := machine_file("cluster.pem"), (secrets.certificate + secrets.key).encode())
    return path


def write_secrets(secrets: Secrets, host: str) -> None:
    texts = secrets.certificate, *credentials.new_node(secrets, host)
    for ending, text in zip(_NODE_FILES, texts, strict=True):
        _write(machine_file(ending), text.encode())
    _write(state_folder() / "token", secrets.token.encode())


def ray_variables(secrets: Secrets) -> dict[str, str]:
    """With these, Ray's calls and our own links are encrypted, and are let in."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token,
        "RAY_USE_TLS": "1",
        "RAY_TLS_CA_CERT": str(machine_file("ca.crt")),
        "RAY_TLS_SERVER_CERT": str(machine_file("node.crt")),
        "RAY_TLS_SERVER_KEY": str(machine_file("node.key")),
    }


def mark_unfinished() -> None:
    """The daemon is being started or ended. If this command is killed, the next ends the rest."""
    _write(machine_file("unfinished"), b"")


def mark_finished() -> None:
    machine_file("unfinished").unlink(missing_ok=True)


def is_unfinished() -> bool:
    return machine_file("unfinished").exists()


def daemon_lock() -> FileLock:
    """The daemon holds it for as long as it lives. A kill or a reboot releases it."""
    return FileLock(machine_file("lock"), timeout=_PROBE_S)


def is_running() -> bool:
    if not machine_file("lock").exists():
        return False
    with contextlib.suppress(Timeout), daemon_lock().acquire(timeout=0.1):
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


def _read(ending: str, kind: type[_T]) -> _T | None:
    path = machine_file(ending)
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> ConfigError:
    why = "it is damaged" if isinstance(error, ssl.SSLError) else error
    return ConfigError(
        f"cannot read {path} ({why}): delete it, and run `stagecoach up` or `join` again"
    )


def _write(path: Path, data: bytes) -> None:
    """Whole or not at all, even if the power fails."""
    draft, flags = machine_file(f"{os.getpid()}.new"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with _naming_failures():
        try:
            with open(os.open(draft, flags, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


def _naming_failures() -> contextlib.AbstractContextManager[None]:
    advice = "Set XDG_STATE_HOME to another folder"
    return os_errors_as(ConfigError, f"cannot use {state_folder()}", advice)

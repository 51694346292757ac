"""The systemd unit that returns this machine to its cluster at each boot."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

import platformdirs

from cluster.errors import ConfigError, os_errors_as
from cluster.runtime.membership import record

NAME = "stagecoach.service"
# Where models, caches and devices are. No secret is written into a unit.
_KEPT = "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "XDG_STATE_HOME", "CUDA_VISIBLE_DEVICES"
_KEPT_FOR_PROGRAMS = "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "RAY_TMPDIR", "HF_HUB_OFFLINE"
_LEAVE_S = 60


def text() -> str:
    """A crash of the daemon ends the unit, which then starts again."""
    kept = (name for name in (*_KEPT, *_KEPT_FOR_PROGRAMS) if name in os.environ)
    variables = {"HOME": str(Path.home())} | {name: os.environ[name] for name in kept}
    command = f"{_quoted(sys.executable).replace('$', '$$')} -m serving"
    lines = [
        "[Unit]",
        "Description=Stagecoach",
        *(["Wants=network-online.target", "After=network-online.target"] * _is_root()),
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=forking",
        f"PIDFile={str(record.machine_file('pid')).replace('%', '%%')}",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
        f"ExecStart={command} join",
        f"ExecStop=-{command} down --timeout {_LEAVE_S}",
        "TimeoutStartSec=600",
        f"TimeoutStopSec={2 * _LEAVE_S}",
        "KillMode=mixed",  # Some of Ray's processes outlast SIGTERM, which would delay a restart.
        "OOMPolicy=continue",
        "Restart=on-failure",
        "RestartSec=10",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if _is_root() else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def install() -> Path:
    if not record.recorded():
        raise ConfigError("this machine is in no cluster: run `stagecoach up` or `join` first")
    with os_errors_as(ConfigError, f"cannot write {(path := _path())}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text())
    try:
        _systemctl("enable", NAME)
        if not _is_root():  # Or it would wait for a login, and end with it.
            _run("loginctl", "enable-linger", getpass.getuser())
    except ConfigError as error:
        raise ConfigError(f"{error}. The unit is in {path}") from None
    return path


def uninstall() -> Path | None:
    if not (path := _path()).exists():
        return None
    try:
        _systemctl("disable", NAME)
    finally:  # `install` leaves the file even where systemd does not run.
        with os_errors_as(ConfigError, f"cannot delete {path}"):
            path.unlink()
    return path


def _is_root() -> bool:
    return os.geteuid() == 0


def _path() -> Path:
    own = platformdirs.user_config_path("systemd") / "user"
    return (Path("/etc/systemd/system") if _is_root() else own) / NAME


def _quoted(word: str) -> str:
    for special, escaped in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"):
        word = word.replace(special, escaped)
    return f'"{word}"'


def _systemctl(*arguments: str) -> None:
    _run("systemctl", *([] if _is_root() else ["--user"]), *arguments)


def _run(*command: str) -> None:
    with os_errors_as(ConfigError, f"cannot run {command[0]}, which is part of systemd"):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ConfigError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")

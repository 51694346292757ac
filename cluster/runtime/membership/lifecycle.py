"""Start and end this machine's daemon."""

import os
import subprocess
import sys
from collections.abc import Callable

from cluster.config.parts import KEY_VARIABLE, TOKEN_VARIABLE
from cluster.errors import ConfigError, PipelineError, StagecoachError
from cluster.runtime.membership import addresses, processes, record
from cluster.runtime.membership.record import Membership
from cluster.runtime.transport.net import why_not_listen

Report = Callable[[str], None]
DEFAULT_PORT, DEFAULT_DASHBOARD_PORT = 6379, 8265
_NOT_INHERITED = "RAY_ADDRESS", KEY_VARIABLE, TOKEN_VARIABLE


def up(
    host: str | None, port: int | None, dashboard_port: int | None, cpus: int | None, report: Report
) -> Membership:
    """A cluster that is running already is left as it is."""
    with record.changing():
        current = _current()
        if current and current.is_head and (host, port, dashboard_port, cpus) == (None,) * 4:
            return current
        host, port = addresses.own_address(host), port or DEFAULT_PORT
        head, dashboard_port = (
            addresses.head_address(host, port),
            dashboard_port or DEFAULT_DASHBOARD_PORT,
        )
        wanted = Membership(head, record.own_token(), True, host, cpus, dashboard_port)
        if not _is_done(current, wanted):
            for flag, place in {
                "port": (host, port),
                "dashboard-port": ("127.0.0.1", dashboard_port),
            }.items():
                if why := why_not_listen(*place):
                    raise ConfigError(
                        f"cannot listen on port {place[1]} ({why}): give another --{flag}"
                    )
            report("starting Ray")
            _launch(wanted)
        return wanted


def join(head: str, token: str, host: str | None, cpus: int | None, report: Report) -> None:
    addresses.host_and_port(head)
    wanted = Membership(head, token, False, host and addresses.own_address(host), cpus)
    with record.changing():
        if not _is_done(_current(), wanted):
            addresses.both_ends(head)
            report(f"joining {head}")
            _launch(wanted)


def down(force: bool, timeout_s: float, report: Report) -> Membership | None:
    """Returns what has ended, if anything."""
    with record.changing():
        member = record.recorded() if processes.members() else None
        if member and not force and _has_ray() and _reaches(member.head):
            os.environ.update(member.variables)
            from cluster.runtime.membership.leaving import leave  # Ray is slow to import.

            leave(member, timeout_s, report)
        _end()
        return member


def _current() -> Membership | None:
    """None unless its Ray and its daemon run. What is left of any other is ended."""
    if (member := record.recorded()) and _has_ray() and record.is_running():
        return member
    _end()
    return None


def _has_ray() -> bool:
    return not record.is_unfinished() and bool(processes.named("raylet"))


def _is_done(current: Membership | None, wanted: Membership) -> bool:
    if current and current != wanted:
        what = "is the head of" if current.is_head else "has joined"
        raise ConfigError(
            f"this machine already {what} the cluster at {current.head}: to change that or its "
            "flags, run `stagecoach down` first"
        )
    return bool(current)


def _reaches(head: str) -> bool:
    try:
        return bool(addresses.both_ends(head))
    except StagecoachError:
        return False


def _launch(member: Membership) -> None:
    record.mark_unfinished()
    record.record(member)
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    try:
        with record.machine_file("log").open("w") as log:
            daemon = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.daemon"],
                env=inherited | member.variables | processes.mark(),
                cwd=record.state_folder(),
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert daemon.stdout
        if (line := daemon.stdout.readline()) != "\n":
            raise PipelineError(line.strip() or f"Ray did not start: see {log.name}")
    except BaseException:
        _end()
        raise
    record.mark_finished()


def _end() -> None:
    processes.end_all()  # The daemon goes first, which shows that this has begun.
    record.forget()
    record.mark_finished()

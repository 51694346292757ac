"""`up` and `join`: decide which cluster this machine belongs to, and start its daemon."""

import contextlib
import math
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from msgspec.structs import replace

from cluster.config.parts import KEY_VARIABLE, TOKEN_VARIABLE
from cluster.errors import ConfigError, PipelineError, StagecoachError
from cluster.runtime.membership import addresses, client, credentials, joining, processes, record
from cluster.runtime.membership.duties import DEFAULT_DASHBOARD_PORT
from cluster.runtime.membership.record import Flags, Machine
from cluster.runtime.membership.roster import Member, Roster
from cluster.runtime.membership.view import REFUSED, Depart, MergeRoster, View
from cluster.runtime.nodes import versions
from cluster.runtime.transport.net import free_port, why_not_listen

Report = Callable[[str], None]
DEFAULT_PORT = 6379
_NOT_INHERITED = "RAY_ADDRESS", KEY_VARIABLE, TOKEN_VARIABLE
_SETTLED = "ready", "failing", "refused", "upgraded"


def up(flags: Flags, report: Report) -> str:
    """Returns the line that joins another machine. A running member is left as it is."""
    with record.changing():
        if not _is_running_with(flags, is_bare=flags == Flags()):
            machine, roster = _stored()
            has_left = bool(machine and roster and roster.members[machine.id].absence)
            if flags == Flags() and not has_left:
                flags = machine.flags if machine else _first_flags()
            if machine and roster and _may_return(machine, roster, flags):
                _resume(machine, roster, flags, report, moves=has_left)
            else:
                _found(flags, roster, report)
        machine, roster = _stored()
        assert machine and roster
        own = roster.members[machine.id]
        address = addresses.head_address(own.host, own.port)
        return f"stagecoach join {address} --token {roster.secrets.token}"


def join(address: str | None, token: str | None, flags: Flags, report: Report) -> View:
    """With no `address`, it returns to the cluster that it was in."""
    with record.changing():
        machine, roster = _stored()
        if not address:
            if not (machine and roster):
                raise ConfigError("this machine was in no cluster: give the line that `up` printed")
            if not _is_running_with(flags, is_bare=flags == Flags()):
                _resume(machine, roster, machine.flags if flags == Flags() else flags, report)
        else:
            addresses.host_and_port(address)
            _join(address, token or "", flags, report)
        with client.daemon() as line:
            return next(client.views(line))


def start_alone(report: Report) -> None:
    """For `serve --detach`. With no cluster to return to, it makes one on loopback."""
    machine, roster = _stored()
    is_member = machine and roster and not roster.members[machine.id].absence
    ports = free_port(), _free_or_any(DEFAULT_DASHBOARD_PORT)
    up(Flags() if is_member else Flags(addresses.ALONE, None, *ports), report)


def end() -> None:
    processes.end_all()  # The daemon goes first, which shows that this has begun.
    record.mark_finished()


def is_running() -> bool:
    """What is left of a daemon that was killed, or of a command that was, is ended."""
    if record.is_running() and not record.is_unfinished():
        return True
    end()
    return False


def _stored() -> tuple[Machine | None, Roster | None]:
    """Without its key it is a new machine, which still has the list of models."""
    machine, roster = record.recorded(), record.stored_roster()
    if not (machine and roster and machine.id in roster.members):
        return None, roster
    has_key = machine.id == credentials.fingerprint(record.own_certificate())
    return machine if has_key else None, roster


def _may_return(machine: Machine, roster: Roster, flags: Flags) -> bool:
    """Not on loopback to other machines, who would take that address for their own."""
    own = roster.members[machine.id]
    if flags.host == addresses.ALONE != own.host and len(roster.in_order) > 1:
        return False
    return machine.is_founder or not own.absence


def _first_flags() -> Flags:
    if not (first := record.first_record()) or not first.is_head:
        return Flags()
    return Flags(
        first.host, first.cpus, addresses.host_and_port(first.head)[1], first.dashboard_port
    )


def _is_running_with(flags: Flags, is_bare: bool = False, is_ours: bool = True) -> bool:
    if not is_running():
        return False
    if not (machine := _stored()[0]):
        what = "an earlier version of Stagecoach" if record.first_record() else "a stray daemon"
        raise ConfigError(f"{what} is running: run `stagecoach down` first")
    if not is_ours or not (is_bare or machine.flags == flags):
        raise ConfigError(
            "this machine is already in a cluster: to change that or its flags, run "
            "`stagecoach down` first"
        )
    return True


def _join(address: str, token: str, flags: Flags, report: Report) -> None:
    machine, roster = _stored()
    is_known = bool(roster and token in roster.tokens)
    is_running = _is_running_with(flags, is_ours=is_known)
    report(f"joining {address}")
    host = addresses.own_address(flags.host) if flags.host else ""
    if machine and roster and is_known:
        # The same line must work after a reboot, though that machine is off or the token has
        # changed. If it does answer, it may be the only one whose address is still known.
        with contextlib.suppress(StagecoachError):
            own = replace(roster.members[machine.id], host=host, versions=versions.installed())
            roster = roster.merged(joining.ask_to_join(address, token, own))
            machine = replace(machine, interface="")
        if is_running:
            with client.daemon() as line:
                line.ask(MergeRoster(roster))
        else:
            _resume(replace(machine, is_founder=False), roster, flags, lambda _: None)
        return
    port = _free_or_any(DEFAULT_PORT)
    try:
        theirs = joining.ask_to_join(address, token, own := _own_member(host, port))
    except joining.RemovedError:  # It has the new token, and so may return as a stranger.
        record.forget()
        theirs = joining.ask_to_join(address, token, own := _own_member(host, port))
    if roster and roster.tokens & theirs.tokens:
        theirs = theirs.merged(roster)
    _launch(Machine(own.id, flags, port, is_founder=False), theirs)


def _found(flags: Flags, earlier: Roster | None, report: Report) -> None:
    """A machine that has left another's cluster brings its own models along."""
    host = addresses.own_address(flags.host)
    own, secrets = _own_member(host, _checked_ports(host, flags)), credentials.new_secrets()
    roster = Roster(secrets, {own.id: own}, frozenset([secrets.token]))
    if earlier:
        kept = {id_: one for id_, one in earlier.listings.items() if one.is_detached}
        roster = replace(roster, listings=kept, served=earlier.served)
    report("starting Ray")
    _launch(Machine(own.id, flags, own.port, is_founder=True), roster)


def _resume(
    machine: Machine, roster: Roster, flags: Flags, report: Report, moves: bool = False
) -> None:
    """It `moves` to whichever address a first `up` would take."""
    port, host = flags.port or machine.port, roster.members[machine.id].host
    if moves or flags.host != machine.flags.host:
        with contextlib.suppress(*([] if flags.host or host == addresses.ALONE else [ConfigError])):
            host, machine = addresses.own_address(flags.host), replace(machine, interface="")
    port = _checked_ports(host, flags) if moves or flags.port else _free_or_any(port)
    report("starting Ray")
    _launch(replace(machine, flags=flags, port=port), roster.with_changed(machine.id, host=host))


def _own_member(host: str, port: int) -> Member:
    certificate = record.own_certificate()
    own_id, name = credentials.fingerprint(certificate), socket.gethostname()
    return Member(own_id, certificate, name, host, port, versions.installed())


def _free_or_any(port: int) -> int:
    return free_port() if why_not_listen("0.0.0.0", port) else port


def _checked_ports(host: str, flags: Flags) -> int:
    port = flags.port or DEFAULT_PORT
    places = {
        "port": (host if host == addresses.ALONE else "0.0.0.0", port),
        "dashboard-port": ("127.0.0.1", flags.dashboard_port or DEFAULT_DASHBOARD_PORT),
    }
    for flag, place in places.items():
        if why := why_not_listen(*place):
            raise ConfigError(f"cannot listen on port {place[1]} ({why}): give another --{flag}")
    return port


def _launch(machine: Machine, roster: Roster) -> None:
    record.mark_unfinished()
    record.store(roster)
    usual = machine.interface or addresses.interface_with(roster.members[machine.id].host)
    record.record(replace(machine, interface=usual))
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    try:
        with record.machine_file("log").open("a") as log:
            daemon = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.daemon"],
                env=inherited | processes.mark() | {record.NAME_VARIABLE: record.own_name()},
                cwd=record.state_folder(),
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert daemon.stdout
        if (line := daemon.stdout.readline()) != "\n":
            raise PipelineError(line.strip() or f"the daemon did not start: see {log.name}")
        _wait_for_ray()
    except BaseException as error:
        end()
        if isinstance(error, StagecoachError) and not record.recorded():
            raise joining.RemovedError from None
        raise
    record.mark_finished()


def _wait_for_ray() -> None:
    with client.daemon() as line:
        own = client.view_when(line, lambda view: view.own.state in _SETTLED, math.inf, "").own
        if own.state in ("failing", "refused"):
            line.ask(Depart(REFUSED + own.detail))
            advice = ": install the same on both, after `stagecoach down` on each that changes"
            raise PipelineError(own.detail + advice * (own.state == "refused"))

"""The process that `up` and `join` leave running. It outlives Ray, and does not import it.

It writes one line to stdout: empty once it listens, or else why it does not.
"""

import asyncio
import contextlib
import json
import logging
import logging.handlers
import os
import resource
import signal
import socket
import ssl
import sys
import time

import msgspec
import psutil

from cluster.errors import ConfigError, PipelineError, StagecoachError, one_line
from cluster.runtime.clock import Clock
from cluster.runtime.membership import addresses, credentials, joining, processes, record, wire
from cluster.runtime.membership.desk import Desk
from cluster.runtime.membership.duties import Duties
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.presence import AskNews, News
from cluster.runtime.membership.roster import Member, Roster
from cluster.runtime.nodes import cgroups, versions
from cluster.runtime.transport.net import free_port
from cluster.runtime.transport.peer import Call, LinkError, decode_call

_LOOK_S, _LOOKS_PER_VERSIONS = 3, 5
_LOOKS_TO_STRAY = 7  # A cable is often plugged in again, and a new address costs a replay.
_STRANGER_S, _LOG_BYTES, _OPEN_FILES = 30, 8 << 20, 1 << 16

_log = logging.getLogger("stagecoach")


class Network:
    """The real `World` of a `Node`."""

    clock: Clock = time
    store, new_secrets = staticmethod(record.store), staticmethod(credentials.new_secrets)
    free_port = staticmethod(free_port)

    def __init__(self) -> None:
        self._own = wire.context(False, record.machine_file("pem"))
        self._lines: dict[str, wire.Line] = {}

    async def ask(self, member: Member, call: AskNews) -> News | None:
        line = self._lines.pop(member.id, None)
        line = line or await wire.Line.open(member.host, member.port, self._own, member.id)
        try:
            news = await line.ask(call)
        except BaseException:
            line.close()
            raise
        self._lines[member.id] = line
        return news


class Daemon:
    def __init__(self, machine: record.Machine, roster: Roster) -> None:
        self._machine, self._ended = machine, asyncio.Event()
        self._node = node = Node(machine.id, roster, Network())
        self._desk = Desk(node, machine.flags.address, self._ended.set)
        self._context = wire.context(True, record.machine_file("pem"))
        self._context.sni_callback = self._show_certificate
        self._versions = versions.installed()
        self._trusted: set[str] = set()
        self._joining: dict[str, ssl.SSLContext] = {}  # By pin.

    async def run(self) -> None:
        node, machine = self._node, self._machine
        _log_to(self._desk)
        os.environ[versions.VARIABLE] = json.dumps(self._versions)
        self._describe_self(self._address())
        cores = cgroups.usable_cores() if machine.flags.cpus is None else machine.flags.cpus
        node.tell(cores=cores, memory_bytes=psutil.virtual_memory().total)
        self._trust_members()
        server = await asyncio.start_server(
            self._attend,
            sock=self._listener(),
            ssl=self._context,
            ssl_handshake_timeout=_STRANGER_S,
        )
        record.machine_file("pid").write_text(f"{os.getpid()}\n")  # For systemd.
        os.write(sys.stdout.fileno(), b"\n")
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._ended.set)
        duties = Duties(node, machine.flags)
        work = node.run(), duties.keep_front(), duties.keep_ray(), self._look(), self._keep_trust()
        tasks = [asyncio.create_task(one) for one in (*work, self._ended.wait())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._desk.is_departing = True
        server.close()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        if node.is_removed:
            _log.info("this machine was removed from the cluster")
            record.forget()
        await asyncio.wait(others)
        await asyncio.to_thread(processes.end_all)  # While the loop can still reap its children.
        for task in done:
            task.result()

    def _listener(self) -> socket.socket:
        """On every address, since the machine's own may change or go."""
        host, port = self._node.roster.members[self._node.me].host, self._machine.port
        if host == addresses.ALONE:
            return socket.create_server((host, port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))

    def _address(self) -> str:
        node = self._node
        others = [member.host for member in node.roster.in_order if member.id != node.me]
        last = node.roster.members[node.me].host
        return addresses.address_now(
            self._machine.flags.host, self._machine.interface, last, others
        )

    def _describe_self(self, host: str) -> None:
        """Again and again, since another's copy may say otherwise, as after a second `join`."""
        node, port = self._node, self._machine.port
        own = {"name": socket.gethostname(), "host": host, "port": port, "absence": ""}
        if not self._desk.is_departing:
            node.merge(node.roster.with_changed(node.me, versions=self._versions, **own))

    async def _look(self) -> None:
        """For a new lease, or code that was changed under the daemon."""
        node, looks_away = self._node, 0
        while True:
            for _ in range(_LOOKS_PER_VERSIONS):
                await asyncio.sleep(_LOOK_S)
                with contextlib.suppress(OSError):  # Strangers may hold every descriptor.
                    host, last = self._address(), node.roster.members[node.me].host
                    is_away = addresses.interface_with(host) != self._machine.interface
                    looks_away = looks_away + 1 if is_away and host != last else 0
                    self._describe_self(last if 0 < looks_away < _LOOKS_TO_STRAY else host)
            with contextlib.suppress(OSError, ImportError):  # An upgrade is under way.
                node.tell(is_upgraded=await asyncio.to_thread(versions.have_changed))

    async def _keep_trust(self) -> None:
        while True:
            self._trust_members()
            await self._node.changed()

    def _trust_members(self) -> None:
        """Removed ones too, who are then told so and nothing else."""
        members = self._node.roster.members
        for id_ in members.keys() - self._trusted:
            self._context.load_verify_locations(cadata=members[id_].certificate)
            self._trusted.add(id_)

    def _show_certificate(self, connection: ssl.SSLObject, name: str | None, _: object) -> None:
        if name == wire.JOINING:
            secrets = self._node.roster.secrets
            if secrets.pin not in self._joining:
                self._joining = {secrets.pin: wire.context(True, record.write_authority(secrets))}
            connection.context = self._joining[secrets.pin]

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        caller = wire.certificate_id(writer.get_extra_info("ssl_object"))
        most_bytes = wire.MOST_BYTES if caller else wire.MOST_BYTES_OF_STRANGERS
        with (
            contextlib.suppress(OSError, EOFError, LinkError, asyncio.CancelledError),
            contextlib.closing(writer),
            contextlib.ExitStack() as undo,
        ):
            if caller != self._node.me:  # A command that is stopped may leave its answers unread.
                wire.notice_silence(writer.get_extra_info("socket"))
            async with asyncio.timeout(None if caller else _STRANGER_S):
                while True:
                    call = await _read_call(reader, most_bytes)
                    try:
                        writer.write(wire.framed_answer(await self._answer(call, caller, undo)))
                    except StagecoachError as error:
                        writer.write(wire.framed(one_line(error).encode(), is_error=True))
                    await writer.drain()

    async def _answer(self, call: Call, caller: str | None, undo: contextlib.ExitStack) -> object:
        if isinstance(call, joining.Admit):
            return joining.admit(self._node, call)
        if isinstance(call, AskNews) and call.caller.id == caller:
            return await self._node.answer(call)
        if caller == self._node.me and (handler := getattr(self._desk, call.handler, None)):
            return await handler(call, undo)
        raise PipelineError("that call is not for this caller")


async def _read_call(reader: asyncio.StreamReader, most_bytes: int) -> Call:
    """Anyone may send anything, and none of it belongs in the log."""
    try:
        return decode_call(await wire.read_frame(reader, most_bytes))
    except (PipelineError, KeyError, ValueError, RecursionError, msgspec.DecodeError):
        raise LinkError("that is not a call") from None


class _Format(logging.Formatter):
    """Lines from other processes have their own time."""

    def format(self, record: logging.LogRecord) -> str:
        is_whole = getattr(record, "is_whole", False)
        return record.getMessage() if is_whole else super().format(record)


def _log_to(desk: Desk) -> None:
    path = record.machine_file("log")
    file = logging.handlers.RotatingFileHandler(path, "a", _LOG_BYTES, 1, "utf-8")
    for handler in file, desk:
        handler.setFormatter(_Format("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        _log.addHandler(handler)
    _log.setLevel(logging.INFO)


async def _main() -> None:
    machine, roster = record.recorded(), record.stored_roster()
    if not (machine and roster):
        raise ConfigError("this machine is in no cluster")
    await Daemon(machine, roster).run()


if __name__ == "__main__":
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # Clients or a port scanner soon use up the usual 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _OPEN_FILES)), most))
    with record.daemon_lock():
        try:
            asyncio.run(_main())
        except (StagecoachError, OSError) as error:
            with contextlib.suppress(BrokenPipeError):  # The command has ended, or was killed.
                print(one_line(error), flush=True)
            raise
        finally:
            processes.end_all()

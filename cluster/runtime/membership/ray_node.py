"""This machine's Ray, for one term at a time, and a fork server that outlives it."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import psutil

from cluster.errors import PipelineError
from cluster.runtime.membership import processes
from cluster.runtime.membership.addresses import ALONE
from cluster.runtime.ray_env import fork_server
from cluster.runtime.ray_env.run_folder import run_folder
from cluster.runtime.ray_env.variables import for_members

_START_RAY = f"{__package__}.start_ray"

_log = logging.getLogger("stagecoach")


class Role(msgspec.Struct, frozen=True):
    head: str  # HOST:PORT of Ray's control store.
    is_head: bool
    host: str
    cpus: int
    dashboard_port: int
    versions: dict[str, str]  # With which the daemon started. The disk may have others by now.


class RayNode:
    def __init__(self, preload: Sequence[str], is_spared: Callable[[psutil.Process], bool]) -> None:
        """`is_spared` names the daemon's other processes that outlive Ray."""
        self._preload, self._is_spared = [_START_RAY, *preload], is_spared
        self._server: subprocess.Popen[bytes] | None = None
        self._server_held = contextlib.ExitStack()
        self._variables: dict[str, str] = {}
        self._has_run = False

    def prepare(self, secrets: Mapping[str, str], host: str) -> dict[str, str]:
        """Given Ray's variables for the cluster's secrets, all those of this term's processes.

        A new head has no time for imports, so they are done once, beforehand.
        """
        wanted = {**secrets, **for_members(host == ALONE)}
        if (
            not wanted.items() <= self._variables.items()
            or not self._server
            or self._server.poll() is not None
        ):
            self._server_held.close()
            self._variables = wanted
            if sys.platform == "linux":
                self._variables |= self._server_held.enter_context(self._fork_server())
        return self._variables

    async def run(
        self, role: Role, on_started: Callable[[], None], is_over: Callable[[], bool]
    ) -> None:
        """Until Ray ends, or this is cancelled. Raises `PipelineError` if it does not start.

        If its term `is_over` by then, there is no head to say goodbye to.
        """
        with run_folder() as folder, contextlib.ExitStack() as held:
            near, far = map(held.enter_context, socket.socketpair())
            try:
                reports, writer = await asyncio.open_connection(sock=near)
                held.callback(writer.close)
                with far:
                    await self._start(role, folder, far)
                if (line := (await reports.readline()).decode()) != "\n":
                    unsaid = f"Ray did not start: see {folder / 'start.log'}"
                    raise PipelineError(line.strip() or unsaid)
                _log.info("Ray is running, with its logs in %s", folder)
                self._has_run = True
                on_started()
                await reports.read()
                _log.info("Ray has ended, and will be started again")
            finally:
                says_goodbye = not (role.is_head or is_over())
                await asyncio.to_thread(processes.end_all, self._outlives_ray, says_goodbye)

    @contextlib.contextmanager
    def _fork_server(self) -> Iterator[dict[str, str]]:
        with run_folder() as folder:
            self._server, own = fork_server.start(
                folder, self._preload, os.environ | self._variables
            )
            with self._server:
                yield own
                self._server.kill()

    async def _start(self, role: Role, folder: Path, reports: socket.socket) -> None:
        arguments = [msgspec.json.encode(role).decode(), str(folder)] + ["--again"] * self._has_run
        with (folder / "start.log").open("w") as log:
            await asyncio.create_subprocess_exec(
                *fork_server.python_m(_START_RAY),
                *arguments,
                env=os.environ | self._variables,
                stdin=reports.fileno(),
                stdout=log,
                stderr=log,
            )

    def _outlives_ray(self, process: psutil.Process) -> bool:
        return bool(self._server and process.pid == self._server.pid) or self._is_spared(process)

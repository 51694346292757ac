"""This machine's Ray, for one term at a time."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import psutil

from cluster.errors import PipelineError
from cluster.runtime.membership import processes
from cluster.runtime.ray_env.liveness import is_running
from cluster.runtime.ray_env.run_folder import run_folder

_WATCH_S = 0.5

_log = logging.getLogger("stagecoach")


class Role(msgspec.Struct, frozen=True):
    head: str  # HOST:PORT of Ray's control store.
    is_head: bool
    host: str
    cpus: int
    dashboard_port: int


class RayNode:
    def __init__(self, is_spared: Callable[[psutil.Process], bool]) -> None:
        """`is_spared` names the daemon's processes that outlive Ray."""
        self._is_spared = is_spared

    async def run(
        self, role: Role, variables: Mapping[str, str], on_started: Callable[[], None]
    ) -> None:
        """Until Ray ends, or this is cancelled. Raises `PipelineError` if it does not start."""
        with run_folder() as folder:
            try:
                await _start(role, variables, folder)
                _log.info("Ray is running, with its logs in %s", folder)
                on_started()
                vital = await asyncio.to_thread(processes.named, "raylet", "gcs_server")
                while len(vital) > role.is_head and all(map(is_running, vital)):
                    await asyncio.sleep(_WATCH_S)
                _log.info("Ray has ended, and will be started again")
            finally:
                await asyncio.to_thread(processes.end_all, self._is_spared)


async def _start(role: Role, variables: Mapping[str, str], folder: Path) -> None:
    arguments = "-m", f"{__package__}.start_ray", msgspec.json.encode(role), folder
    with (folder / "start.log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, env={**os.environ, **variables}, stdout=log, stderr=log
        )
    if await process.wait():
        failure = folder / "failure"
        raise PipelineError(
            failure.read_text() if failure.exists() else f"Ray did not start: see {log.name}"
        )

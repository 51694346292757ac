"""How the `serve` command and its replicas exchange state, logs and the order to stop."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import ray

from cluster.config.parts import ServerSettings
from cluster.engine_status import Description, Event
from cluster.runtime.ray_env.liveness import is_running
from serving.deploy.port import claim_port
from serving.deploy.urls import urls_of
from serving.monitoring.logs import LOG_TIME


class Report(Description):
    has_stopped: bool
    engine_port: int  # 0 if its front is in the same process.


class Predecessor(NamedTuple):
    """What a replica takes over from the lost one whose place it has."""

    events: Sequence[Event] = ()
    max_model_len: int | None = None  # None unless that one had begun to serve.


States = dict[int, Report]  # By replica.

_MOST_LINES = 10_000


class Owner:
    """An actor that lives exactly as long as the command, on the replicas' node.

    Serve's replicas outlive the job that made them. They report to this, and leave when it dies.
    """

    def __init__(self) -> None:
        self._states: States = {}
        self._processes: dict[int, psutil.Process] = {}
        self._lost: dict[int, Predecessor] = {}
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._stop_within_s: float | None = None
        self._stopping = asyncio.Event()

    async def urls(self, settings: ServerSettings) -> list[str]:
        """The command may run on another machine than the one that listens."""
        return urls_of(settings, ray.util.get_node_ip_address())

    async def claim_port(self, settings: ServerSettings) -> None:
        claim_port(settings)

    async def join(self, replica: int, pid: int) -> Predecessor:
        if replica in self._processes:
            self._lose(replica)
        self._processes[replica] = psutil.Process(pid)
        return self._lost.get(replica, Predecessor())

    async def report(
        self, pid: int, state: Report, lines: list[str], wait_s: float
    ) -> float | None:
        """Once the replica should stop, the seconds that its open requests may have."""
        if (process := self._processes.get(replica := state["replica"])) and process.pid == pid:
            self._states[replica] = state
        self._lines += lines
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), wait_s)
        return self._stop_within_s

    async def poll(self) -> tuple[States, list[str]]:
        for replica, process in list(self._processes.items()):
            if not is_running(process):
                self._lose(replica)
        return self._states, take_all(self._lines)

    async def stop(self, within_s: float) -> None:
        self._stop_within_s = within_s
        self._stopping.set()

    def _lose(self, replica: int) -> None:
        pid, state = self._processes.pop(replica).pid, self._states.pop(replica, None)
        detail = f"replica {replica} (pid {pid}) has ended, and another is starting"
        event: Event = {"time": time.time(), "kind": "lost", "detail": detail}
        events, length = self._lost.get(replica, Predecessor())
        if state and state["state"] in ("ready", "recovering", "moving"):
            length = state["max_model_len"]
        self._lost[replica] = Predecessor([*(state["events"] if state else events), event], length)
        self._lines.append(f"{time.strftime(LOG_TIME)} lost: {detail}")


class LogLines(logging.Handler):
    """Keeps a replica's log until its next report."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=_MOST_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


def take_all(lines: deque[str]) -> list[str]:
    return [lines.popleft() for _ in range(len(lines))]

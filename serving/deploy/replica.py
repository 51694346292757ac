"""One replica is one pipeline. This is what it does whether or not Serve runs it."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable

import ray
from ray.actor import ActorHandle

from cluster.config import Settings
from cluster.errors import StagecoachError
from cluster.runtime.model_info import ModelInfo
from serving.deploy.owner import LogLines, Predecessor, take_all
from serving.deploy.shutdown import Shutdown
from serving.host import Host
from serving.monitoring.logs import log_to

_REPORT_S = 0.5
_GIL_SWITCH_S = 0.001  # Streams must not wait long while a thread prepares a large request.


class Replica:
    def __init__(
        self,
        model: ModelInfo,
        settings: Settings,
        rank: int,
        owner: ActorHandle | None,
        lost: Predecessor,
        resumes: bool,
    ) -> None:
        own = settings.pipeline
        if lost.max_model_len:
            own, resumes = own.updated(max_model_len=lost.max_model_len), True
        self.host, self._owner = Host(model, own, rank), owner
        self._events, self._resumes = lost.events, resumes
        self.shutdown, self._grace_s = Shutdown(self.host.pipeline), settings.server.shutdown_wait
        self._log = LogLines()
        who = f"replica {rank}: " if settings.cluster.replicas > 1 else ""
        log_to(self._log if owner else logging.StreamHandler(), who)
        sys.setswitchinterval(_GIL_SWITCH_S)

    @classmethod
    async def joined(
        cls,
        model: ModelInfo,
        settings: Settings,
        rank: int,
        owner: ActorHandle | None,
        resumes: bool,
    ) -> "Replica":
        lost = await owner.join.remote(rank, os.getpid()) if owner else Predecessor()
        return cls(model, settings, rank, owner, lost, resumes)

    async def start(self) -> None:
        gc.disable()  # Scanning all that gets imported would slow the start, and stall streams.
        try:
            await self.host.start(self._events, self._resumes)
        except StagecoachError:
            if not self._owner:  # An owner reads it from the pipeline's state.
                raise
        finally:
            gc.freeze()
            gc.enable()

    async def follow(self, leave: Callable[[], None], engine_port: int = 0) -> None:
        """Report to the owner. Once that has died, stop and `leave`."""
        assert self._owner
        while True:
            own = {"has_stopped": self.shutdown.is_done, "engine_port": engine_port}
            state = {**self.host.pipeline.describe(), **own}
            wait_s = _REPORT_S if state["state"] == "starting" else 2 * _REPORT_S
            try:
                lines = take_all(self._log.lines)
                grace_s = await self._owner.report.remote(os.getpid(), state, lines, wait_s)
                if grace_s is not None:
                    await asyncio.wait([self.shutdown.begin(grace_s)], timeout=_REPORT_S)
                    await asyncio.sleep(_REPORT_S / 10)
            except ray.exceptions.ActorDiedError:
                break
            except ray.exceptions.RayError:
                await asyncio.sleep(wait_s)
        await self.shutdown.begin(self._grace_s)
        await asyncio.to_thread(leave)

"""Replicas whose fronts are other processes: plain actors, each with its engine on a port.

They leave Serve alone. Its proxies' address is fixed when it starts, so a Serve that was started
without them would give the user's own applications no port.
"""

import asyncio
import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from functools import partial

import ray
from ray.actor import ActorHandle

from cluster.config import Settings
from cluster.config.parts import ClusterSettings
from cluster.errors import PipelineError
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.ray_env.calls import ON_HEAD, failure
from serving.deploy.replica import Replica
from serving.engines import tcp
from serving.engines.messages import Hello
from serving.engines.port import EnginePort
from serving.host import why_no_images

_CHECK_S, _WAIT_S = 2, 0.5
_FROZEN_S = 60  # At least, since a busy machine can keep a process waiting for long.
_MOST_FAILED_STARTS = 3


class EngineActor:
    async def __init__(  # type: ignore[misc]
        self, model: ModelInfo, settings: Settings, rank: int, owner: ActorHandle, resumes: bool
    ) -> None:
        self._replica = replica = await Replica.joined(model, settings, rank, owner, resumes)
        text = model.chat_template, model.description.vocab_size, why_no_images(model)
        hello = Hello(settings.server.route_prefix, model.source, *text)
        port = EnginePort(replica.host.pipeline, hello)
        replica.shutdown.is_in_use = port.is_in_use
        self._server = await tcp.offer(port, ray.util.get_node_ip_address())
        following = replica.follow(partial(os._exit, 0), self._server.sockets[0].getsockname()[1])
        self._tasks = asyncio.create_task(replica.start()), asyncio.create_task(following)

    async def has_given_up(self, after_s: float) -> bool:
        """A call that is pending tells of this process's death at once."""
        await asyncio.sleep(after_s)
        return self._replica.host.pipeline.status().has_given_up


class _Keeper:
    """It keeps one replica running, as Serve would."""

    def __init__(self, start: Callable[[], ActorHandle], settings: ClusterSettings) -> None:
        self._start, self._is_alone = start, settings.replicas == 1
        self._frozen_s = max(_FROZEN_S, settings.stage_timeout)
        self._ended, self.problem = threading.Event(), ""
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(self._frozen_s)  # A call after Ray has been left would start another.

    def _keep(self) -> None:
        failed_starts, why = 0, ""
        while failed_starts < _MOST_FAILED_STARTS and not self._ended.is_set():
            actor, failed_starts = self._start(), failed_starts + 1
            try:
                # The only replica stays, to say why it is down and to recover when it can.
                while not self._answer(actor.has_given_up.remote(_CHECK_S)) or self._is_alone:
                    failed_starts = 0
            except (ray.exceptions.RayError, TimeoutError) as error:
                why = failure(error)
            ray.kill(actor)
        self.problem = why

    def _answer(self, call: ray.ObjectRef) -> bool:
        """It counts its waits, since this process may have been frozen too."""
        for _ in range(int(self._frozen_s / _WAIT_S)):
            if self._ended.is_set():
                break
            if ray.wait([call], timeout=_WAIT_S)[0]:
                return ray.get(call)
        raise TimeoutError


@contextlib.contextmanager
def engine_actors(
    model: ModelInfo, settings: Settings, owner: ActorHandle, resumes: bool
) -> Iterator[Callable[[], str]]:
    """What it yields raises if a replica's process cannot be started."""

    def start(rank: int) -> ActorHandle:
        # Only a detached actor's placement groups end with it. It ends itself when its owner has.
        own = {"lifetime": "detached", "name": f"stagecoach-replica-{uuid.uuid4().hex}"}
        actor = ray.remote(EngineActor).options(num_cpus=0, resources=ON_HEAD, **own)
        return actor.remote(model, settings, rank, owner, resumes)

    def status() -> str:
        if problem := next((keeper.problem for keeper in keepers if keeper.problem), ""):
            raise PipelineError(f"could not start the pipeline: {problem}")
        return "RUNNING"

    ranks = range(settings.cluster.replicas)
    keepers = [_Keeper(partial(start, rank), settings.cluster) for rank in ranks]
    with contextlib.ExitStack() as stack:
        for keeper in keepers:
            stack.callback(keeper.end)
        yield status

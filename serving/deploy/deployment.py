"""One Serve replica is one pipeline."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.actor import ActorHandle

from cluster.config import Settings, load_settings
from cluster.config.settings import RETIRED_KEYS
from cluster.engine_status import Event
from cluster.errors import ConfigError, PipelineError, StagecoachError
from cluster.runtime.model_info import ModelInfo, inspect_model
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import ON_HEAD
from serving.app import http_app
from serving.deploy.owner import LOG_TIME, LogLines, Predecessor, take_all
from serving.deploy.serve_instance import ServeApp, check_address
from serving.deploy.shutdown import Shutdown
from serving.host import Host

_REPORT_S, _PROXIES_S = 0.5, 10
_GIL_SWITCH_S = 0.001  # Streams must not wait long while a thread prepares a large request.


class Replica:
    async def __init__(  # type: ignore[misc]
        self, model: ModelInfo, settings: Settings, serve_app: ServeApp | None, resumes: bool
    ) -> None:
        rank, replicas = serve.get_replica_context().rank.rank, settings.cluster.replicas
        lost = await serve_app.owner.join.remote(rank, os.getpid()) if serve_app else Predecessor()
        own = settings.pipeline
        if lost.max_model_len:
            own, resumes = own.updated(max_model_len=lost.max_model_len), True
        self._host = Host(model, own, rank)
        self._server, self._shutdown = settings.server, Shutdown(self._host.pipeline)
        self._has_owner = serve_app is not None
        self._is_alone = self._has_owner and replicas == 1
        log = LogLines()
        _log_to(log if serve_app else logging.StreamHandler(), rank if replicas > 1 else None)
        sys.setswitchinterval(_GIL_SWITCH_S)
        compat.fix_direct_ingress()
        controller = await asyncio.to_thread(compat.serve_controller)
        await _fix_proxies(controller)
        self._tasks = [asyncio.create_task(_keep_proxies_fixed(controller))]
        if serve_app is None:  # Serve's own status is then the user's only view of start-up.
            await self._start((), resumes)
            return
        starting = asyncio.create_task(self._start(lost.events, resumes))
        self._tasks += starting, asyncio.create_task(self._follow(serve_app, log))
        if not self._is_alone:  # Serve sends requests to any replica that has been built.
            await starting

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = http_app(self._host.generator, self._server)
        app.add_middleware(self._shutdown.middleware)
        return app

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and sends its requests to the others.

        The command's only replica stays, to say why it is down and to recover when it can.
        """
        status = self._host.pipeline.status()
        if status.has_given_up and not self._is_alone:
            raise PipelineError(f"the pipeline is not ready ({status.state}): {status.detail}")

    async def __del__(self) -> None:
        self._host.pipeline.close()

    async def _start(self, events: Sequence[Event], resumes: bool) -> None:
        gc.disable()  # Scanning all that gets imported would slow the start, and stall streams.
        try:
            await self._host.start(events, resumes)
        except StagecoachError:
            if not self._has_owner:  # An owner reads it from the pipeline's state.
                raise
        finally:
            gc.freeze()
            gc.enable()

    async def _follow(self, serve_app: ServeApp, log: LogLines) -> None:
        report = serve_app.owner.report.remote
        while True:
            state = {**self._host.pipeline.describe(), "has_stopped": self._shutdown.is_done}
            wait_s = _REPORT_S if state["state"] == "starting" else 2 * _REPORT_S
            try:
                grace_s = await report(os.getpid(), state, take_all(log.lines), wait_s)
                if grace_s is not None:
                    await asyncio.wait([self._shutdown.begin(grace_s)], timeout=_REPORT_S)
                    await asyncio.sleep(_REPORT_S / 10)
            except ray.exceptions.ActorDiedError:
                break
            except ray.exceptions.RayError:
                await asyncio.sleep(wait_s)
        await self._shutdown.begin(self._server.shutdown_wait)
        await asyncio.to_thread(serve_app.leave)


async def _fix_proxies(controller: ActorHandle) -> None:
    with contextlib.suppress(ray.exceptions.RayError, TimeoutError):  # One may be starting.
        await asyncio.wait_for(compat.fix_proxies(controller), _PROXIES_S)


async def _keep_proxies_fixed(controller: ActorHandle) -> None:
    """Serve replaces a proxy that dies."""
    while True:
        await asyncio.sleep(_PROXIES_S)
        await _fix_proxies(controller)


def _log_to(handler: logging.Handler, replica: int | None) -> None:
    who = "" if replica is None else f"replica {replica}: "
    handler.setFormatter(logging.Formatter(f"%(asctime)s {who}%(message)s", LOG_TIME))
    logger = logging.getLogger("stagecoach")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def application(
    model: ModelInfo, settings: Settings, serve_app: ServeApp | None = None, resumes: bool = False
) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Pipeline",
        num_replicas=settings.cluster.replicas,
        # It holds every request's tokens, so it sits on the one node that Ray cannot lose.
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD},
        max_ongoing_requests=100_000,  # The scheduler does the queueing.
        graceful_shutdown_wait_loop_s=0.1,
        # With an owner, open requests have already had `shutdown_wait` by then.
        graceful_shutdown_timeout_s=2 if serve_app else settings.server.shutdown_wait,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        health_check_timeout_s=120,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model, settings, serve_app, resumes)


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run` and `serve deploy`. `args` are settings; `model` is needed."""
    given = {key.replace("-", "_"): value for key, value in args.items()}
    if not isinstance(model := given.pop("model", None), str):
        raise ConfigError("the application needs a 'model': a Hub id, a folder or a YAML file")
    settings = load_settings(model, **{k: v for k, v in given.items() if k not in RETIRED_KEYS})
    check_address(settings.server, only_if_given=True)
    return application(inspect_model(settings), settings)

"""One Serve replica is one pipeline."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from cluster.config import Settings, load_settings
from cluster.errors import ConfigError, StagecoachError
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import ModelInfo, inspect_model
from cluster.runtime.pipeline import Pipeline
from cluster.runtime.ray_env.calls import ON_HEAD
from serving.app import http_app
from serving.core.generation import Generator
from serving.deploy.owner import LogLines, take_all
from serving.deploy.serve_instance import ServeApp, check_address
from serving.deploy.shutdown import Shutdown

_REPORT_S = 0.5


class Replica:
    async def __init__(  # type: ignore[misc]
        self, model: ModelInfo, settings: Settings, owner: Any, serve_app: ServeApp | None
    ) -> None:
        rank = serve.get_replica_context().rank.rank
        self._generator = Generator(Pipeline(model, settings.pipeline, RayExecutor(), rank))
        self._server = settings.server
        self._shutdown = Shutdown(self._generator.pipeline, self._server.shutdown_wait)
        log = LogLines()
        _log_to(
            log if serve_app else logging.StreamHandler(),
            rank if settings.cluster.replicas > 1 else None,
        )
        if serve_app is None:  # Serve's own status is then the user's only view of start-up.
            await self._start()
            return
        self._tasks = [asyncio.create_task(self._follow(owner, serve_app, log))]
        if (
            settings.cluster.replicas > 1
        ):  # Serve sends requests to any replica that has been built.
            await self._start_quietly()
        else:
            self._tasks.append(asyncio.create_task(self._start_quietly()))

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = http_app(self._generator, self._server)
        app.add_middleware(self._shutdown.middleware)
        return app

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and sends its requests to the others."""
        pipeline = self._generator.pipeline
        if pipeline.has_given_up and pipeline.settings.cluster.replicas > 1:
            pipeline.check_ready()

    async def __del__(self) -> None:
        self._generator.pipeline.close()

    async def _start(self) -> None:
        gc.disable()  # Scanning all that gets imported would slow the start, and stall streams.
        try:
            await self._generator.start()
        finally:
            gc.freeze()
            gc.enable()

    async def _start_quietly(self) -> None:
        with contextlib.suppress(StagecoachError):  # The owner reads it from the pipeline's state.
            await self._start()

    async def _follow(self, owner: Any, serve_app: ServeApp, log: LogLines) -> None:
        pipeline, stopping = self._generator.pipeline, None
        while True:
            state = pipeline.describe() | {"has_stopped": bool(stopping and stopping.done())}
            wait_s = _REPORT_S if pipeline.state == "starting" else 2 * _REPORT_S
            try:
                if await owner.report.remote(pipeline.replica, state, take_all(log.lines), wait_s):
                    stopping = stopping or asyncio.create_task(self._shutdown.run())
                    await asyncio.sleep(_REPORT_S)
            except ray.exceptions.ActorDiedError:
                break
            except ray.exceptions.RayError:
                await asyncio.sleep(wait_s)
        await (stopping or self._shutdown.run())
        await asyncio.to_thread(serve_app.leave)


def _log_to(handler: logging.Handler, replica: int | None) -> None:
    who = "" if replica is None else f"replica {replica}: "
    handler.setFormatter(logging.Formatter(f"%(asctime)s {who}%(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("stagecoach")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def application(
    model: ModelInfo, settings: Settings, owner: Any = None, serve_app: ServeApp | None = None
) -> Any:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Pipeline",
        num_replicas=settings.cluster.replicas,
        # It holds every request's tokens, so it sits on the one node that Ray cannot lose.
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD},
        max_ongoing_requests=100_000,  # The scheduler does the queueing.
        graceful_shutdown_wait_loop_s=0.1,
        # With an owner, open requests have already had `shutdown_wait` by then.
        graceful_shutdown_timeout_s=2 if owner else settings.server.shutdown_wait,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        health_check_timeout_s=120,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model, settings, owner, serve_app)


def build_app(args: Mapping[str, Any]) -> Any:
    """The builder for `serve run` and `serve deploy`. `args` are settings; `model` is needed."""
    given = {key.replace("-", "_"): value for key, value in args.items()}
    if not isinstance(model := given.pop("model", None), str):
        raise ConfigError("the application needs a 'model': a Hub id, a folder or a YAML file")
    settings = load_settings(model, **given)
    check_address(settings.server, only_if_given=True)
    return application(inspect_model(settings), settings)

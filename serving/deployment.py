"""One Serve replica is one pipeline."""

import asyncio
import contextlib
import gc
from collections.abc import Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from cluster.config import Settings, load_settings
from cluster.errors import ConfigError, StagecoachError
from cluster.runtime.connection import ON_HEAD
from cluster.runtime.model import Model, inspect_model
from cluster.runtime.pipeline import Pipeline
from serving.app import http_app
from serving.generation import Generator
from serving.serve_instance import Tenancy, check_address

_REPORT_S = 0.5


class Owner:
    """An actor that lives exactly as long as the command that is serving.

    Serve's replicas outlive the job that made them. They report to this, and leave when it dies.
    """

    def __init__(self) -> None:
        self._states: dict[int, dict[str, Any]] = {}

    async def report(self, replica: int, state: dict[str, Any], wait_s: float) -> None:
        self._states[replica] = state
        await asyncio.sleep(wait_s)

    async def states(self) -> dict[int, dict[str, Any]]:
        return self._states


class Replica:
    async def __init__(  # type: ignore[misc]
        self, model: Model, settings: Settings, owner: Any, tenancy: Tenancy | None
    ) -> None:
        rank = serve.get_replica_context().rank.rank
        self._generator = Generator(Pipeline(model, settings, rank))
        if tenancy is None:  # Serve's own status is then the user's only view of start-up.
            await self._start()
            return
        self._tasks = [asyncio.create_task(self._follow(owner, tenancy))]
        if settings.replicas > 1:  # Serve sends requests to any replica that has been built.
            await self._start_quietly()
        else:
            self._tasks.append(asyncio.create_task(self._start_quietly()))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return http_app(self._generator)

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and sends its requests to the others."""
        pipeline = self._generator.pipeline
        if pipeline.state == "failed" and pipeline.settings.replicas > 1:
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
        with contextlib.suppress(StagecoachError):  # The pipeline's state carries it to the owner.
            await self._start()

    async def _follow(self, owner: Any, tenancy: Tenancy) -> None:
        pipeline = self._generator.pipeline
        while True:
            wait_s = _REPORT_S if pipeline.state == "starting" else 2 * _REPORT_S
            try:
                await owner.report.remote(pipeline.replica, pipeline.describe(), wait_s)
            except ray.exceptions.ActorDiedError:
                break
            except ray.exceptions.RayError:
                await asyncio.sleep(wait_s)
        pipeline.close()
        await asyncio.to_thread(tenancy.leave)


def application(
    model: Model, settings: Settings, owner: Any = None, tenancy: Tenancy | None = None
) -> Any:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Pipeline",
        num_replicas=settings.replicas,
        # It holds every request's tokens, so it sits on the one node that Ray cannot lose.
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD},
        max_ongoing_requests=100_000,  # The engine does the queueing.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        health_check_timeout_s=120,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model, settings, owner, tenancy)


def build_app(args: Mapping[str, Any]) -> Any:
    """The builder for `serve run` and `serve deploy`. `args` are settings; `model` is needed."""
    given = {key.replace("-", "_"): value for key, value in args.items()}
    if not isinstance(model := given.pop("model", None), str):
        raise ConfigError("the application needs a 'model': a Hub id, a folder or a YAML file")
    settings = load_settings(model, **given)
    check_address(settings, only_if_given=True)
    return application(inspect_model(settings), settings)

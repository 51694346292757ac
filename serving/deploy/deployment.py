"""Replicas that Serve runs, each with its front in its own process."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.actor import ActorHandle

from cluster.config import Settings, load_settings
from cluster.config.settings import RETIRED_KEYS
from cluster.errors import ConfigError, PipelineError
from cluster.runtime.model_info import ModelInfo, inspect_model
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import ON_HEAD
from serving.app import http_app
from serving.deploy.replica import Replica
from serving.deploy.serve_instance import ServeApp, check_address, claim_route

_PROXIES_S = 10


class ServeReplica:
    async def __init__(  # type: ignore[misc]
        self, model: ModelInfo, settings: Settings, serve_app: ServeApp | None, resumes: bool
    ) -> None:
        rank, owner = serve.get_replica_context().rank.rank, serve_app.owner if serve_app else None
        self._replica = replica = await Replica.joined(model, settings, rank, owner, resumes)
        self._server, self._pipeline = settings.server, replica.host.pipeline
        self._is_alone = bool(serve_app) and settings.cluster.replicas == 1
        compat.fix_direct_ingress()
        controller = await asyncio.to_thread(compat.serve_controller)
        await _fix_proxies(controller)
        self._tasks = [asyncio.create_task(_keep_proxies_fixed(controller))]
        if serve_app is None:  # Serve's own status is then the user's only view of start-up.
            await replica.start()
            return
        starting = asyncio.create_task(replica.start())
        self._tasks += starting, asyncio.create_task(replica.follow(serve_app.leave))
        if not self._is_alone:  # Serve sends requests to any replica that has been built.
            await starting

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = http_app(self._replica.host.generator, self._server, in_serve=True)
        app.add_middleware(self._replica.shutdown.middleware)
        return app

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and sends its requests to the others.

        The command's only replica stays, to say why it is down and to recover when it can.
        """
        status = self._pipeline.status()
        if status.has_given_up and not self._is_alone:
            raise PipelineError(f"the pipeline is not ready ({status.state}): {status.detail}")

    async def __del__(self) -> None:
        self._pipeline.close()


async def _fix_proxies(controller: ActorHandle) -> None:
    with contextlib.suppress(ray.exceptions.RayError, TimeoutError):  # One may be starting.
        await asyncio.wait_for(compat.fix_proxies(controller), _PROXIES_S)


async def _keep_proxies_fixed(controller: ActorHandle) -> None:
    """Serve replaces a proxy that dies."""
    while True:
        await asyncio.sleep(_PROXIES_S)
        await _fix_proxies(controller)


def application(
    model: ModelInfo, settings: Settings, serve_app: ServeApp | None = None, resumes: bool = False
) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(ServeReplica),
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


@contextlib.contextmanager
def deployed(
    model: ModelInfo, settings: Settings, owner: ActorHandle, resumes: bool, private: bool
) -> Iterator[Callable[[], str]]:
    """What it yields gives Serve's view of the application, and raises if that has failed."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve_app = claim_route(settings, private, owner)
    try:
        app = application(model, settings, serve_app, resumes)
        target = serve.RunTarget(app, serve_app.name, settings.server.route_prefix)
        serve.run_many([target], wait_for_applications_running=False)
        yield serve_app.status
    finally:
        if not private:  # A private Ray is about to end, and everything on it.
            serve_app.leave()


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run` and `serve deploy`. `args` are settings; `model` is needed."""
    given = {key.replace("-", "_"): value for key, value in args.items()}
    if not isinstance(model := given.pop("model", None), str):
        raise ConfigError("the application needs a 'model': a Hub id, a folder or a YAML file")
    settings = load_settings(model, **{k: v for k, v in given.items() if k not in RETIRED_KEYS})
    check_address(settings.server, only_if_given=True)
    return application(inspect_model(settings), settings)

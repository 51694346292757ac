"""The HTTP application of one model, and that of a member with none."""

import random
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from cluster.config.parts import ServerSettings
from cluster.engine_client import EngineClient, Look
from cluster.errors import PipelineError, StagecoachError
from serving.api import admin
from serving.api.anthropic import routes as anthropic
from serving.api.encoding import JsonResponse
from serving.api.guards.access import Access
from serving.api.guards.hosts import OwnHosts
from serving.api.guards.limits import BodyLimit, QueueLimit, StallLimit
from serving.api.guards.refusal import error_response
from serving.api.openai import routes as openai
from serving.api.responses import routes as responses
from serving.api.tgi import routes as tgi
from serving.core.generation import Generator
from serving.monitoring import dashboard, metrics, trace
from serving.monitoring.members import Members, with_nodes
from serving.monitoring.request_log import RequestLog
from serving.monitoring.traffic import Traffic


def http_app(
    generator: Generator,
    settings: ServerSettings,
    look: Look | None = None,
    members: Members = tuple,
    in_serve: bool = False,
) -> FastAPI:
    """`look` is needed if the engines are in other processes."""

    async def look_here(with_trace: bool = False) -> list[EngineClient]:
        return [generator.engine]

    app, look = _with_page(), look or look_here
    generator.observers.append(traffic := Traffic())
    for routes in openai, responses, anthropic, tgi:
        app.include_router(routes.router(generator))
    for router in admin.router(look), trace.router(look), metrics.router(look, traffic):
        app.include_router(router)

    @app.get("/health")
    async def health() -> Response:
        state, detail, *_ = generator.engine.status()
        return JsonResponse({"state": state, "detail": detail}, 200 if state == "ready" else 503)

    @app.get("/v1/pipeline")
    async def describe() -> Response:
        state = random.choice(await look()).describe()  # As Serve would pick a replica.
        return JsonResponse({**state, "members": list(map(asdict, with_nodes(members(), state)))})

    # A request passes through these from the last to the first.
    app.add_middleware(StallLimit, settings.client_timeout)
    app.add_middleware(BodyLimit, settings.max_body_bytes, settings.client_timeout)
    app.add_middleware(QueueLimit, generator, settings.max_queued_requests)
    _guard(app, settings)
    app.add_middleware(RequestLog, traffic.statuses, in_serve)
    return app


def app_without_model(settings: ServerSettings, members: Members, why: str, status: int) -> FastAPI:
    """It has the page, and answers all else with `status`."""
    app = _with_page()
    state = {"state": "idle", "detail": why}

    @app.get("/health")
    async def health() -> Response:
        return JsonResponse(state, status)

    @app.get("/v1/pipeline")
    async def describe() -> Response:
        return JsonResponse({**state, "members": list(map(asdict, members()))}, status)

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        raise PipelineError(why) if status == 503 else HTTPException(status, why)

    app.router.default = refuse
    _guard(app, settings)
    return app


def _with_page() -> FastAPI:
    # The documentation pages would load scripts from other sites.
    app = FastAPI(title="Stagecoach", docs_url=None, redoc_url=None)
    app.include_router(dashboard.router())

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(request.scope, error)

    for kind in (StagecoachError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    return app


def _guard(app: FastAPI, settings: ServerSettings) -> None:
    app.add_middleware(Access, settings.api_key)
    if settings.cors_origins:  # Outside `Access`, since a preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    if not settings.api_key:
        app.add_middleware(OwnHosts, settings)

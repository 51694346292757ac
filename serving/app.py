"""The HTTP application of one pipeline."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from cluster.config.parts import ServerSettings
from cluster.errors import StagecoachError
from serving import monitoring
from serving.api import admin, tgi
from serving.api.anthropic import routes as anthropic
from serving.api.encoding import JsonResponse
from serving.api.guards.access import Access
from serving.api.guards.hosts import OwnHosts
from serving.api.guards.limits import BodyLimit, QueueLimit, StallLimit
from serving.api.guards.refusal import error_response
from serving.api.openai import routes as openai
from serving.api.responses import routes as responses
from serving.core.generation import Generator


def http_app(generator: Generator, settings: ServerSettings) -> FastAPI:
    # The documentation pages would load scripts from other sites.
    app, pipeline = FastAPI(title="Stagecoach", docs_url=None, redoc_url=None), generator.pipeline
    for dialect in openai, responses, anthropic, tgi:
        app.include_router(dialect.router(generator))
    app.include_router(admin.router(pipeline))

    @app.get("/health")
    async def health() -> Response:
        body = {"state": pipeline.state, "detail": pipeline.detail}
        return JsonResponse(body, 200 if pipeline.state == "ready" else 503)

    @app.get("/v1/pipeline")
    async def describe() -> Response:
        return JsonResponse(pipeline.describe())

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(request.scope, error)

    for kind in (StagecoachError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    # A request passes through these from the last to the first.
    app.add_middleware(StallLimit, settings.client_timeout)
    app.add_middleware(BodyLimit, settings.max_body_bytes, settings.client_timeout)
    app.add_middleware(QueueLimit, pipeline, settings.max_queued_requests)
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
    monitoring.attach(app, generator)
    return app

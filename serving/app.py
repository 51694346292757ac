"""The HTTP application of one pipeline."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from cluster.errors import StagecoachError
from serving import admin, monitoring, tgi
from serving.generation import Generator
from serving.openai import routes
from serving.openai.errors import status_and_body
from serving.responses import JsonResponse


def http_app(generator: Generator) -> FastAPI:
    # The documentation pages would load scripts from other sites.
    app, pipeline = FastAPI(title="Stagecoach", docs_url=None, redoc_url=None), generator.pipeline
    app.include_router(routes.router(generator))
    app.include_router(tgi.router(generator))
    app.include_router(admin.router(pipeline))

    @app.get("/health")
    async def health() -> Response:
        body = {"state": pipeline.state, "detail": pipeline.detail}
        return JsonResponse(body, 200 if pipeline.state == "ready" else 503)

    @app.get("/v1/pipeline")
    async def describe() -> Response:
        return JsonResponse(pipeline.describe())

    async def on_error(request: Request, error: Exception) -> Response:
        status, body = status_and_body(error)
        return JsonResponse(body, status, getattr(error, "headers", None))

    for kind in (StagecoachError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    monitoring.attach(app, generator)
    return app

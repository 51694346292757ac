"""Metrics, request logs, the timeline and the status page."""

from fastapi import FastAPI

from serving.core.generation import Generator
from serving.monitoring import dashboard, metrics, trace
from serving.monitoring.request_log import RequestLog
from serving.monitoring.traffic import Traffic


def attach(app: FastAPI, generator: Generator) -> None:
    """Call it last, so that its middleware is outermost and sees every request."""
    traffic = Traffic()
    generator.observers.append(traffic)
    app.include_router(metrics.router(generator.pipeline, traffic))
    app.include_router(trace.router(generator.pipeline))
    app.include_router(dashboard.router())
    app.add_middleware(RequestLog, statuses=traffic.statuses)

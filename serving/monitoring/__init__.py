"""Metrics, request logs and the status page."""

from fastapi import FastAPI

from serving.generation import Generator


def attach(app: FastAPI, generator: Generator) -> None:
    """Call it last, so that it sees every request first."""

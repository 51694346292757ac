"""The routes that change the pipeline."""

from fastapi import APIRouter

from cluster.runtime.pipeline import Pipeline


def router(pipeline: Pipeline) -> APIRouter:
    return APIRouter(prefix="/v1/pipeline")

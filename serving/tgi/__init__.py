"""The Text Generation Inference dialect: a thin layer over `serving.generation`."""

from fastapi import APIRouter

from serving.generation import Generator


def router(generator: Generator) -> APIRouter:
    return APIRouter()

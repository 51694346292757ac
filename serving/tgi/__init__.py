"""The Text Generation Inference dialect: a thin layer over `serving.generation`."""

from serving.tgi.routes import router

__all__ = ["router"]

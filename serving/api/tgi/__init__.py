"""The Text Generation Inference dialect: a thin layer over `serving.core.generation`."""

from serving.api.tgi.routes import router

__all__ = ["router"]

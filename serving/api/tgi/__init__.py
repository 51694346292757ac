"""The Text Generation Inference API: a thin layer over `serving.core.generation`."""

from serving.api.tgi.routes import router

__all__ = ["router"]

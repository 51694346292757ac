"""The OpenAI API: a thin layer over `serving.core.generation`."""

from serving.api.openai.answers import whole_reply

__all__ = ["whole_reply"]

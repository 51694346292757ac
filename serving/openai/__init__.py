"""The OpenAI dialect: a thin layer over `serving.generation`."""

from serving.openai.answers import whole_reply

__all__ = ["whole_reply"]

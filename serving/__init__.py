"""Text in and out: the Python interface, the HTTP dialect and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving.deploy.deployment import build_app
    from serving.llm import LLM, Completion

__all__ = ["LLM", "Completion", "build_app"]

_HOMES = {"LLM": "llm", "Completion": "llm", "build_app": "deploy.deployment"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without Ray and torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'serving' has no attribute {name!r}")
    return getattr(import_module(f"serving.{_HOMES[name]}"), name)

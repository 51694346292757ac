"""Find and describe a model, so that its faults show before any actor starts."""

from collections.abc import Callable
from typing import NamedTuple

from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.plan.description import ModelDescription
from cluster.plan.planner import check_settings


class Model(NamedTuple):
    source: ModelSource
    description: ModelDescription


def inspect_model(settings: Settings, report: Callable[[str], None] = lambda _: None) -> Model:
    """Reads the config alone, and refuses settings that cannot work with it."""
    source = ModelSource.find(settings.model)
    report(f"reading the config of {settings.model}")
    from cluster.model.skeleton import Skeleton  # Slow to import, and a wrong name needs none.

    description = Skeleton(source.folder()).describe(settings.dtype)
    check_settings(description, settings)
    return Model(source, description)

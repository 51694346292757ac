"""The pipeline itself: plans, the engine, kernels, model stages and their Ray actors.

Importing it loads neither torch nor Ray.
"""

from cluster.errors import (
    CapacityError,
    ConfigError,
    GenerationError,
    ModelError,
    PipelineError,
    RequestError,
    StagecoachError,
)
from cluster.plan.schedule import PipelineSchedule, PipelineStage

__all__ = [
    "CapacityError",
    "ConfigError",
    "GenerationError",
    "ModelError",
    "PipelineError",
    "PipelineSchedule",
    "PipelineStage",
    "RequestError",
    "StagecoachError",
]

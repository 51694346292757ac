"""The pipeline itself: plans, the engine, kernels, model stages and their Ray actors.

Importing it loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cluster.errors import (
    CapacityError,
    ConfigError,
    GenerationError,
    ModelError,
    PipelineError,
    RequestError,
    StagecoachError,
)
from cluster.plan.splits.schedule import PipelineSchedule, PipelineStage

if TYPE_CHECKING:
    from cluster.training.checkpoints import (
        load_distributed_checkpoint,
        save_distributed_checkpoint,
    )
    from cluster.training.consolidate import consolidate_checkpoint
    from cluster.training.parallel import ColumnParallelLinear, RowParallelLinear

__version__ = "0.2.0"  # The build reads it from here.

__all__ = [
    "CapacityError",
    "ColumnParallelLinear",
    "ConfigError",
    "GenerationError",
    "ModelError",
    "PipelineError",
    "PipelineSchedule",
    "PipelineStage",
    "RequestError",
    "RowParallelLinear",
    "StagecoachError",
    "consolidate_checkpoint",
    "load_distributed_checkpoint",
    "save_distributed_checkpoint",
]

_HOMES = {  # In `cluster.training`, which is imported only when one of them is used.
    "ColumnParallelLinear": "parallel",
    "RowParallelLinear": "parallel",
    "consolidate_checkpoint": "consolidate",
    "load_distributed_checkpoint": "checkpoints",
    "save_distributed_checkpoint": "checkpoints",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cluster' has no attribute {name!r}")
    return getattr(import_module(f"cluster.training.{_HOMES[name]}"), name)

"""Lower `max_model_len` when none is given and the model's own does not fit."""

from bisect import bisect_left
from collections.abc import Sequence

from cluster.config import PipelineSettings
from cluster.errors import CapacityError
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import plan_pipeline

_STEP_TOKENS = 1024  # It is lowered to a multiple of this, and no further.


def plan_with_longest_context(
    model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings
) -> tuple[Plan, PipelineSettings]:
    """The settings come back with the `max_model_len` that was chosen, if one was."""

    def with_length(length: int) -> tuple[Plan, PipelineSettings]:
        lowered = settings.updated(max_model_len=length)
        return plan_pipeline(model, nodes, lowered), lowered

    def is_too_long(length: int) -> bool:
        try:
            with_length(length)
        except CapacityError:
            return True
        return False

    lengths = range(_STEP_TOKENS, model.max_positions, _STEP_TOKENS)
    try:
        return plan_pipeline(model, nodes, settings), settings
    except CapacityError:
        if settings.model.max_model_len or settings.cache.kv_cache_tokens or not lengths:
            raise
    with_length(lengths[0])  # If even that does not fit, its error says by how much.
    return with_length(lengths[bisect_left(lengths, True, key=is_too_long) - 1])


def lowering(
    model: ModelDescription, asked: PipelineSettings, used: PipelineSettings
) -> str | None:
    """What to tell the user, if the length was lowered."""
    if asked.model.max_model_len == (length := used.model.max_model_len):
        return None
    return (
        f"max_model_len is lowered to {length:,}, since KV for the model's own "
        f"{model.max_positions:,} tokens does not fit"
    )

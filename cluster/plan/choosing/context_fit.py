"""Lower `max_model_len` when none is given and the model's own does not fit."""

from bisect import bisect_left
from collections.abc import Sequence

from cluster.config import PipelineSettings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan

_STEP_TOKENS = 1024  # It is lowered to a multiple of this, and no further.
_LEAST_SHARE_ON_GPUS = 0.5  # Of the model's own length. To keep this much, no CPU is worth its hop.


def plan_with_longest_context(
    model: ModelDescription,
    nodes: Sequence[Node],
    settings: PipelineSettings,
    may_wait: bool = False,
) -> tuple[Plan, PipelineSettings]:
    """The settings come back with the `max_model_len` that was chosen, if one was.

    With `may_wait` it raises if the whole context does not fit, since a node may yet join.
    """
    if settings.model.max_model_len or settings.cache.kv_cache_tokens:
        return plan_pipeline(model, nodes, settings), settings
    length = own = model.max_positions
    try:
        whole = plan_pipeline(model, nodes, settings)
    except CapacityError:
        if may_wait or own <= _STEP_TOKENS:
            raise
        whole, length = None, _longest(model, nodes, settings)
    gpus, split = [node for node in nodes if node.gpus], settings.split
    if 0 < len(gpus) < len(nodes) and not (split.stage_count or split.named_nodes):
        on_gpus = _longest(model, gpus, settings)
        length = on_gpus if on_gpus >= _LEAST_SHARE_ON_GPUS * own else length
    if whole and length == own:
        return whole, settings
    # If no length fits, the error for the least one says by how much.
    settings = settings.updated(max_model_len=length or _STEP_TOKENS)
    return plan_pipeline(model, nodes, settings), settings


def _longest(model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings) -> int:
    """0 if none fits."""

    def is_too_long(length: int) -> bool:
        try:
            plan_pipeline(model, nodes, settings.updated(max_model_len=length))
        except (CapacityError, ConfigError):
            return True
        return False

    if not is_too_long(model.max_positions):
        return model.max_positions
    lengths = range(_STEP_TOKENS, model.max_positions, _STEP_TOKENS)
    return _STEP_TOKENS * bisect_left(lengths, True, key=is_too_long)


def lowering(
    model: ModelDescription, asked: PipelineSettings, used: PipelineSettings
) -> str | None:
    """What to tell the user, if the length was lowered."""
    if asked.model.max_model_len == (length := used.model.max_model_len):
        return None
    return (
        f"max_model_len is lowered to {length:,}, since KV for the model's own "
        f"{model.max_positions:,} tokens does not fit on these stages"
    )

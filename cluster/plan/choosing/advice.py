"""What a plan means for its users: tokens a second, and flags that would give many more."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cluster.config import PipelineSettings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.choosing.planner import context_length, plan_pipeline
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan

CONTEXT = 1024  # Tokens that each stream is taken to have.
_SHORT_CONTEXT = 8192
_MUCH_BETTER = 2.0


class Rates(NamedTuple):
    """New tokens a second, for one stream alone and for `streams` together."""

    one_stream: float
    crowd: float
    streams: int


def rates(model: ModelDescription, plan: Plan, settings: PipelineSettings) -> Rates:
    context = min(CONTEXT, context_length(model, settings), plan.kv_tokens)

    def steps(requests: float) -> list[float]:
        costs = Costs(model, settings.model.dtype, 1, requests, context, 0)
        return [load.step_s for load in plan.loads(costs)]

    streams = min(plan.max_seqs, plan.kv_tokens // context)
    batches = min(streams, len(plan.stages))  # In flight. Each waits for its own last tokens.
    crowded = steps(streams / batches)
    return Rates(1 / sum(steps(1)), streams / max(sum(crowded), batches * max(crowded)), streams)


def better_options(
    model: ModelDescription,
    rounded: Mapping[str, ModelDescription],
    plan: Plan,
    nodes: Sequence[Node],
    settings: PipelineSettings,
) -> dict[str, Rates]:
    """By flag. `rounded` has the model under each value of `quantize` that is open to it."""
    now, better = rates(model, plan, settings), {}
    for key, value in _options(model, rounded, settings):
        changed, other = settings.updated(**{key: value}), rounded.get(str(value), model)
        with contextlib.suppress(CapacityError, ConfigError):
            alternative = plan_pipeline(other, nodes, changed)
            then = rates(other, alternative, changed)
            # Smaller weights are always faster. It is news only if they gain more than that.
            expected = _weight_bytes(plan) / _weight_bytes(alternative)
            gain = max(then.one_stream / now.one_stream, then.crowd / now.crowd)
            if gain >= _MUCH_BETTER * max(1, expected):
                better[f"--{key.replace('_', '-')} {value}"] = then
    return better


def _options(
    model: ModelDescription, rounded: Mapping[str, ModelDescription], settings: PipelineSettings
) -> Iterator[tuple[str, str | int]]:
    yield from (("quantize", kind) for kind in rounded)
    if context_length(model, settings) > _SHORT_CONTEXT and not settings.cache.kv_cache_tokens:
        yield "max_model_len", _SHORT_CONTEXT
    yield "optimize", "throughput" if settings.cluster.optimize == "latency" else "latency"


def _weight_bytes(plan: Plan) -> int:
    return sum(stage.device.ranks * stage.load.weight_bytes for stage in plan.stages)

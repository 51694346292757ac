"""Whether the first stage should run the LM head for every other batch of decodes.

The head costs as much as several layers in a decode and nothing in a prompt. Shared, it leaves the
cuts free to suit both. A head that is tied to the embedding is on the first stage already.
"""

from cluster.config import PipelineSettings
from cluster.errors import ConfigError
from cluster.plan.costs import STEP_REQUESTS, Costs
from cluster.plan.description import ModelDescription
from cluster.plan.objectives import NEAR_TIE
from cluster.plan.plan import Plan

_PROMPT_TOKENS = 48


def check_settings(model: ModelDescription, settings: PipelineSettings) -> None:
    if settings.cluster.share_head == "on" and (why := _why_not(model, settings)):
        raise ConfigError(f"share_head is on, but {why}")


def may_share(model: ModelDescription, settings: PipelineSettings, plan: Plan) -> bool:
    cluster, devices = settings.cluster, [stage.device for stage in plan.stages]
    is_wanted = cluster.optimize == "throughput" and cluster.link != "ray"
    return (
        {"on": True, "off": False, "auto": is_wanted}[cluster.share_head]
        and not _why_not(model, settings)
        and plan.ranges[0].stage != plan.ranges[-1].stage
        and not any(device.is_gpu or device.ranks > 1 for device in devices)
    )


def is_better(
    model: ModelDescription, settings: PipelineSettings, shared: Plan, usual: Plan
) -> bool:
    """In decodes and prompts together."""

    def slowness(plan: Plan) -> float:
        dtype = settings.model.dtype
        decodes = Costs(model, dtype, 1, STEP_REQUESTS, prompt_tokens=0, head_share=plan.head_share)
        prompts = Costs(model, dtype, 1, 0, prompt_tokens=_PROMPT_TOKENS)
        return max(plan.steps_s(decodes)) * max(plan.steps_s(prompts))

    if not may_share(model, settings, shared):
        return False
    return settings.cluster.share_head == "on" or NEAR_TIE * slowness(shared) < slowness(usual)


def _why_not(model: ModelDescription, settings: PipelineSettings) -> str | None:
    if not model.can_share_head:
        return "that needs an LM head that is tied to the embedding, in a model that is not sharded"
    return "its extra hops would slow the checking of a draft" if settings.model.draft else None

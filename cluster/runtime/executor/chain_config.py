"""What a plan and the settings imply for a chain: its links, its budgets and each rank's spec."""

import itertools
from collections.abc import Collection

from cluster.checkpoint.source import ModelSource
from cluster.config import PipelineSettings
from cluster.config.parts import MTP, CacheSettings, SchedulerSettings
from cluster.messages import blocks_for
from cluster.model.spec import StageSpec, activations_for
from cluster.plan.devices import Device
from cluster.plan.nodes import GB
from cluster.plan.plan import Place, Plan
from cluster.runtime.transport.messages import LinkKind, SessionSpec

NodePair = tuple[str, str]  # The ids of a hop's sender and receiver.

_CACHED_REQUESTS = 2  # Of full length.
_TOKENS_PER_THREAD, _MAX_CPU_TOKENS, _GPU_TOKENS = 48, 512, 2048
_TOKENS_PER_EXPERT = 32  # With fewer, a step takes longer to read an expert than to multiply by it.
_UNPIPELINED_TOKENS_PER_EXPERT = 96  # A lone stage has no other to keep busy.


def link_between(sender: Device, receiver: Device, setting: str, has_nccl: bool = True) -> LinkKind:
    # NCCL refuses two ranks on one GPU.
    by_nccl = has_nccl and all(d.is_gpu and d.share == 1 for d in (sender, receiver))
    if setting == "ray" or (setting == "auto" and not by_nccl):
        return "inline"
    return "nccl" if by_nccl else "gloo"


def node_pair(plan: Plan, sender: int, receiver: int) -> NodePair:
    return plan.stages[sender].device.node.id, plan.stages[receiver].device.node.id


def links_of(plan: Plan, setting: str, without_nccl: Collection[NodePair] = ()) -> list[LinkKind]:
    """The link into each range after the first."""

    def link(a: int, b: int) -> LinkKind:
        has_nccl = node_pair(plan, a, b) not in without_nccl
        return link_between(plan.stages[a].device, plan.stages[b].device, setting, has_nccl)

    stages = (part.stage for part in plan.ranges)
    return ["direct" if a == b else link(a, b) for a, b in itertools.pairwise(stages)]


def token_budget(plan: Plan, settings: SchedulerSettings) -> int:
    """Small steps fill the pipeline sooner, and large ones use a fast device better."""
    for_expert = _TOKENS_PER_EXPERT if len(plan.stages) > 1 else _UNPIPELINED_TOKENS_PER_EXPERT
    least = round(for_expert / plan.chosen_share) if plan.chosen_share < 1 else 0

    def on(device: Device) -> int:
        tokens = max(least, _TOKENS_PER_THREAD * device.threads * device.ranks)
        return _GPU_TOKENS if device.is_gpu else min(_MAX_CPU_TOKENS, tokens)

    return settings.max_num_batched_tokens or min(on(stage.device) for stage in plan.stages)


def cached_blocks(plan: Plan, settings: CacheSettings) -> int:
    """The prefix cache's size. A GPU's pool is allocated anyway, but a CPU's only when used."""
    if settings.prefix_cache_tokens is not None:
        return blocks_for(settings.prefix_cache_tokens)
    on_gpus = all(stage.device.is_gpu for stage in plan.stages)
    return plan.kv_blocks if on_gpus else _CACHED_REQUESTS * plan.least_blocks


def session_spec(
    epoch: int, source: ModelSource, plan: Plan, settings: PipelineSettings, place: Place
) -> SessionSpec:
    stage, rank = place
    planned = plan.stages[stage]
    device, weight_bytes = planned.device, planned.load.weight_bytes - planned.load.state_bytes
    ranges = {at: (p.start, p.end) for at, p in enumerate(plan.ranges) if p.stage == stage}
    stage_spec = StageSpec(
        source,
        list(ranges.values()),
        "cuda:0" if device.is_gpu else "cpu",  # Ray shows each actor only its own GPU.
        device.threads,
        settings.model.dtype,
        settings.model.quantize,
        activations_for(source, settings.model.activations),
        settings.cache.kv_dtype,
        "mtp" if settings.model.draft == MTP else "lm",
        plan.has_encoder,
        settings.scheduler.max_seqs,
    )
    return SessionSpec(
        epoch,
        f"rank {rank} of " * (device.ranks > 1) + plan.stage_name(stage),
        stage_spec,
        tuple(ranges),
        len(plan.ranges),
        settings.cluster.stage_timeout,
        settings.scheduler.max_seqs,
        stage,
        rank,
        device.ranks,
        plan.pools,
        int(settings.cluster.weight_cache_gb * GB),
        weight_bytes - planned.paged_bytes if planned.paged_bytes else None,
        settings.cluster.link,
    )

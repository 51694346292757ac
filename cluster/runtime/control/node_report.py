"""Each node as the engine knows it, and why it holds what it holds."""

from cluster.engine_status import NodeDescription, NodeState
from cluster.plan.choosing.shortfall import size
from cluster.plan.nodes import Node, allowed, nodes_of_replica
from cluster.plan.plan import Plan
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.nodes.registry import DRAINED, DRAINING, SILENT
from cluster.runtime.nodes.versions import UPGRADED

_STATES: dict[str, NodeState] = {
    SILENT: "silent",
    DRAINED: "drained",
    DRAINING: "drained",
    UPGRADED: "upgraded",
}


def describe_nodes(supervisor: Supervisor, replica: int) -> list[NodeDescription]:
    registry, chain = supervisor.registry, supervisor.chain or supervisor.next
    plan, entries = chain.plan if chain else None, list[NodeDescription]()
    homes = [stage.device.node.id for stage in plan.stages] if plan else []
    unusable = registry.reasons([node.id for node in registry.listed])
    for listed in sorted(registry.listed, key=lambda node: (node.address, node.id)):
        node = (surveyed := registry.surveyed(listed.id)) or listed
        stages = [stage for stage, home in enumerate(homes) if home == node.id]
        if why := unusable.get(node.id):
            state, reason = _STATES[why], f"it {why}"
        elif plan and stages:
            state, reason = "serving", _why_these(supervisor, plan, stages)
        else:
            state, reason = "idle", _why_none(supervisor, plan, listed, replica)
        entries.append(
            {
                "node_id": node.id,
                "address": node.address,
                "hostname": node.hostname,
                "cores": node.cores,
                "gpus": node.gpus,
                "gpu_name": node.gpu_name,
                "memory_bytes": node.memory_bytes if surveyed else None,
                "gpu_memory_bytes": node.gpu_memory_bytes if surveyed else None,
                "bytes_per_s": node.speed.bytes_per_s if node.speed else None,
                "flops": node.speed.flops if node.speed else None,
                "layers": sum(len(plan.layer_set(stage)) for stage in stages) if plan else 0,
                "state": state,
                "reason": reason,
            }
        )
    return entries


def _why_these(supervisor: Supervisor, plan: Plan, stages: list[int]) -> str:
    settings = supervisor.settings
    if paged_bytes := sum(plan.stages[index].paged_bytes for index in stages):
        return f"too little memory is left, so it reads {size(paged_bytes)} of them from disk"
    if supervisor.chain and not plan.is_like(supervisor.chosen):
        return "the layers were dealt again when a node was lost or drained"
    if len(plan.node_ids) == 1:
        return "it is the only node in use"
    if settings.split.has_cuts:
        return "the settings give these layers"
    if all(_is_full(plan, index) for index in stages):
        return "its memory has no room for another layer"
    if settings.cluster.optimize == "latency":
        return "this share gives one stream the shortest steps"
    return "this share suits its speed, beside the others'"


def _is_full(plan: Plan, index: int) -> bool:
    stage, layers = plan.stages[index], len(plan.layer_set(index))
    needed = stage.load.weight_bytes + plan.kv_bytes(index, plan.least_blocks)
    return needed * (layers + 1) / layers > stage.device.memory_bytes


def _why_none(supervisor: Supervisor, plan: Plan | None, node: Node, replica: int) -> str:
    settings, registry = supervisor.settings, supervisor.registry
    if not allowed([node], settings):
        return "`nodes` does not name it"
    if settings.cluster.device == "cuda" and not node.gpus:
        return "it has no GPU, and `device` is cuda"
    if node.id not in {own.id for own in nodes_of_replica(registry.listed, settings, replica)}:
        return "it is another replica's"
    if not (registry.surveyed(node.id) or any(idle.id == node.id for idle in registry.idle)):
        return "it has no free core or GPU"
    if node.id in registry.suspects:
        return "a stage failed to start on it a short while ago"
    if not plan:
        return "there is no split yet"
    count = settings.split.stage_count
    if any(device.node.id == node.id for device in plan.left_out):
        if count and len(plan.stages) >= count:
            return "other nodes suit the number of stages that the settings ask for"
        return "it is too slow or too small to help, or its link is too slow"
    if settings.cluster.rebalance == "never":
        return "it was not there when the split was made, and `rebalance` is never"
    return "no split with it has yet been predicted to be clearly faster for long enough"

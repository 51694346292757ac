"""Whether the next plan's weights and KV fit beside what the last plan still holds."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from cluster.config import PipelineSettings
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.devices import USABLE_MEMORY, WORKER_BYTES
from cluster.plan.plan import Place, Plan
from cluster.plan.splits.split import LayerRange


def fits_beside(
    model: ModelDescription,
    settings: PipelineSettings,
    old: Plan,
    new: Plan,
    reused: Mapping[Place, int | None],
    touched_blocks: int,
    used_blocks: int,
) -> bool:
    """`reused` has the new places that an existing worker takes, with that worker's old stage.

    On a CPU, the old pool takes memory only for `touched_blocks`, and the new for `used_blocks`.
    A GPU's old pool is freed before the new one is made, and its KV waits on the host.
    """
    weights = Costs(model, settings.model.dtype, state_slots=0)
    node_bytes, node_gpus = _mirror_bytes(old, touched_blocks), defaultdict[str, float](float)
    for node_id in old.spare_nodes:
        node_bytes[node_id] += settings.cluster.spares * WORKER_BYTES
    for stage, _ in old.places:
        device, load = old.stages[stage].device, old.stages[stage].load
        kv_bytes = old.kv_bytes(stage, touched_blocks)
        resident = load.weight_bytes - old.stages[stage].paged_bytes
        node_bytes[device.node.id] += WORKER_BYTES + resident + kv_bytes
        node_gpus[device.node.id] += device.share * device.is_gpu

    for place in new.places:
        device, load = new.stages[place[0]].device, new.stages[place[0]].load
        node, gained, held = device.node, load.weight_bytes, 0
        if new.stages[place[0]].paged_bytes:
            return False
        if (old_stage := reused.get(place)) is not None:
            before = old.stages[old_stage]
            held = before.load.weight_bytes + old.kv_bytes(old_stage)
            common = _common(old.layers_of(old_stage), new.layers_of(place[0]))
            if common and before.device.ranks == device.ranks and not before.paged_bytes:
                gained -= weights.of_ranges(device, common).weight_bytes
        if device.is_gpu:
            node_gpus[node.id] += device.share * (place not in reused)
            if held + gained > device.memory_bytes or node_gpus[node.id] > node.gpus + 1e-6:
                return False
            continue
        kv_bytes = new.kv_bytes(place[0], used_blocks)
        node_bytes[node.id] += gained + kv_bytes + WORKER_BYTES * (place not in reused)
        if node_bytes[node.id] > USABLE_MEMORY * node.memory_bytes:
            return False
    return True


def blocks_beside(
    old: Plan, new: Plan, holders: Collection[Place], keepers: Collection[Place], touched: int
) -> int:
    """How many blocks the CPUs of `new` can copy in, once the old weights are gone.

    The old `holders` have `touched` blocks until then. The new `keepers` copy none.
    """
    taken, per_block = _mirror_bytes(old, touched), defaultdict[str, float](float)
    for stage, _ in holders:
        if not (device := old.stages[stage].device).is_gpu:
            taken[device.node.id] += old.kv_bytes(stage, touched)
    nodes = {}
    for place in new.places:
        if not (own := new.stages[place[0]]).device.is_gpu:
            nodes[node_id := own.device.node.id] = own.device.node
            taken[node_id] += WORKER_BYTES + own.load.weight_bytes - own.paged_bytes
            per_block[node_id] += new.kv_bytes(place[0], 1) * (place not in keepers)
    counts = (
        (USABLE_MEMORY * node.memory_bytes - taken[node.id]) // per_block[node.id]
        for node in nodes.values()
        if per_block[node.id]
    )
    return int(min([new.kv_blocks, *counts]))


def _mirror_bytes(plan: Plan, blocks: int) -> defaultdict[str, float]:
    by_node = defaultdict[str, float](float)
    for index, stage in enumerate(plan.stages):
        if stage.mirror:
            by_node[stage.mirror.id] += plan.mirror_bytes(index, blocks)
    return by_node


def _common(a: list[tuple[int, int]], b: list[tuple[int, int]]) -> list[LayerRange]:
    overlaps = (LayerRange(0, max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b)
    return [part for part in overlaps if part.start < part.end]

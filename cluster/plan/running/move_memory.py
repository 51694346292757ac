"""Whether the next plan's weights and KV fit beside what the last plan still holds."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from cluster.config import PipelineSettings
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.memory import NO_KV, Account, Holding, Load, Memory, StageLoad
from cluster.plan.plan import Place, Plan
from cluster.plan.splits.split import LayerRange

_NO_LAYERS: StageLoad = Load(0, 0, NO_KV, 0.0, 0.0)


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
    account = Account(new.pools, old.filled(old.holdings, touched_blocks))
    gpus = defaultdict[str, float](float)
    for device in (stage.device for stage in old.stages if stage.device.is_gpu):
        gpus[device.node.id] += device.share * device.ranks

    for place in new.places:
        stage, held, kept = new.stages[place[0]], list[Holding[int]](), _NO_LAYERS
        device = stage.device
        if (old_stage := reused.get(place)) is not None:
            before = old.stages[old_stage]
            held = old.filled(before.holdings, old.kv_blocks)
            common = _common(old.layers_of(old_stage), new.layers_of(place[0]))
            if common and before.device.ranks == device.ranks and not before.paged_bytes:
                kept = weights.of_ranges(device, common)
        gained = new.filled(stage.holdings, 0 if device.is_gpu else used_blocks)
        if place in reused:
            gained += [Holding(h.memories, -h.fixed_bytes, NO_KV) for h in device.holdings(kept)]
        account.add(*(h._replace(memories=(h.memories[place[1]],)) for h in gained))
        if device.is_gpu:  # Ray chooses each worker's GPU, so a worker must fit in its own part.
            node, part_bytes = device.node, device.memories[0].part_bytes
            gpus[node.id] += device.share * (place not in reused)
            on_gpu = sum(h.fixed_bytes for h in held + gained if h.memories[0].gpu is not None)
            if on_gpu > part_bytes or gpus[node.id] > node.gpus + 1e-6:
                return False
    pages = any(stage.paged_bytes for stage in new.stages)
    return not pages and all(account.left(host) >= 0 for host in _hosts(new))


def blocks_beside(
    old: Plan, new: Plan, holders: Collection[Place], keepers: Collection[Place], touched: int
) -> int:
    """How many blocks the CPUs of `new` can copy in, once the old weights are gone.

    The old `holders` have `touched` blocks until then. The new `keepers` copy none.
    """
    account = Account(new.pools, old.filled(old.mirrors, touched))
    account.add(*(holding for stage in new.stages for holding in stage.holdings))
    for index, rank in holders:
        memory = old.stages[index].device.memories[rank]
        account.add(Holding((memory,), old.kv_bytes(index, touched), NO_KV))
    block_bytes = defaultdict[Memory, int](int)
    for index, rank in set(new.places).difference(keepers):
        block_bytes[new.stages[index].device.memories[rank]] += new.kv_bytes(index, 1)
    counts = (account.left(host) // block_bytes[host] for host in _hosts(new) if block_bytes[host])
    return min([new.kv_blocks, *counts])


def _hosts(plan: Plan) -> set[Memory]:
    """Those in which its stages hold anything."""
    used = (holding.memories[0] for stage in plan.stages for holding in stage.holdings)
    return {memory for memory in used if memory.gpu is None}


def _common(a: list[tuple[int, int]], b: list[tuple[int, int]]) -> list[LayerRange]:
    overlaps = (LayerRange(0, max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b)
    return [part for part in overlaps if part.start < part.end]

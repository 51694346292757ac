"""Plan again for a pipeline that is running, changing as little as will do."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cluster.config import Settings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import named_nodes, offer_of, plan_pipeline
from cluster.plan.split import settings_for
from cluster.validation import validated

_CUT_KEYS = (
    "stages", "layers", "offsets", "chunks", "placement", "schedule",
    "count_mtp", "count_embedding", "count_output",
)  # fmt: skip
NO_CUTS = {key: Settings.model_fields[key].default for key in _CUT_KEYS}
SPLIT_KEYS = "stages", "layers", "offsets", "chunks", "placement", "tp", "nodes"


def replan(
    model: ModelDescription, current: Plan, nodes: Sequence[Node], settings: Settings
) -> Plan:
    """A plan on `nodes`, which may lack some of the current ones. It may have fewer stages."""
    if current.node_ids <= {node.id for node in nodes}:
        return current
    for changes in _lesser_changes(current, nodes):
        with contextlib.suppress(CapacityError, ConfigError):
            return _uncrowded(model, nodes, settings.model_copy(update=NO_CUTS | changes))
    anything = NO_CUTS | {"nodes": (), "tp": None}
    return _uncrowded(model, nodes, settings.model_copy(update=anything))


def as_asked(model: ModelDescription, nodes: Sequence[Node], settings: Settings) -> Plan:
    """The plan that a fresh start would make or, if there is none, the best of any shape."""
    with contextlib.suppress(CapacityError):
        return _uncrowded(model, nodes, settings)
    tp = settings.tp if len(settings.degrees) == 1 else None
    return _uncrowded(model, nodes, settings.model_copy(update=NO_CUTS | {"nodes": (), "tp": tp}))


def falls_short(plan: Plan, settings: Settings) -> bool:
    """Whether a recovery or a drain has left fewer stages than were asked for."""
    return len(plan.stages) < (settings.stage_count or 0)


def with_split(settings: Settings, current: Plan, split: Mapping[str, Any]) -> Settings:
    """`settings` with new cuts. Without any, the planner deals the layers to as many stages."""
    if unknown := split.keys() - set(SPLIT_KEYS):
        raise ConfigError(f"{min(unknown):.60} cannot change: only {', '.join(SPLIT_KEYS)} can")
    uncut = settings.model_copy(update=NO_CUTS | {"nodes": named_nodes(settings)})
    given = validated(Settings, {"model": settings.model, **split})
    changes = {key: getattr(given, key) for key in split}
    if not (given.stage_count or given.nodes):
        changes["stages"] = len(current.stages)
    stages = given.stage_count or changes.get("stages")
    if "tp" not in split and len(settings.degrees) not in (1, stages):
        raise ConfigError(f"tp names {len(settings.degrees)} stages, so give it anew")
    return uncut.model_copy(update=changes)


def resplit(
    model: ModelDescription, current: Plan, nodes: Sequence[Node], settings: Settings, stay: bool
) -> Plan:
    """With `stay`, as many stages as before keep their nodes if they can."""
    if illegal := set(settings.degrees) - {1, *model.split_layers}:
        legal = ", ".join(map(str, (1, *model.split_layers)))
        raise ConfigError(f"the model cannot take tp {min(illegal)}. These degrees would: {legal}")
    if stay and settings.stage_count == len(current.stages):
        homes = tuple(stage.device.node.id for stage in current.stages)
        with contextlib.suppress(CapacityError):
            return plan_pipeline(model, nodes, settings.model_copy(update={"nodes": homes}))
    return plan_pipeline(model, nodes, settings)


def _uncrowded(model: ModelDescription, nodes: Sequence[Node], settings: Settings) -> Plan:
    """A lone survivor is better off with fewer stages than with several on each core."""
    offer_of(model, nodes, settings, crowd=False)
    return plan_pipeline(model, nodes, settings)


def _lesser_changes(current: Plan, nodes: Sequence[Node]) -> Iterator[dict[str, Any]]:
    """Stand-ins for the lost nodes, then the survivors in their order, then any order."""
    devices, present = [stage.device for stage in current.stages], {node.id for node in nodes}
    degrees = tuple(device.ranks for device in devices)
    lost = {d.node.id: d.is_gpu for d in devices if d.node.id not in present}
    unused = [node for node in nodes if node.id not in current.node_ids]
    unused.sort(key=lambda node: -node.best_speed.bytes_per_s)
    for first in range(len(unused) - len(lost) + 1):
        stand_ins = dict(zip(lost, unused[first:], strict=False))
        if all(bool(node.gpus) == lost[node_id] for node_id, node in stand_ins.items()):
            homes = tuple(stand_ins.get(d.node.id, d.node).id for d in devices)
            yield settings_for(current.ranges) | {"nodes": homes, "tp": degrees}
    survivors = [device for device in devices if device.node.id in present]
    if survivors and not any(bool(node.gpus) in lost.values() for node in unused):
        homes, ranks = zip(*((device.node.id, device.ranks) for device in survivors), strict=True)
        yield {"stages": len(survivors), "nodes": homes, "tp": ranks}
    if len(set(degrees)) == 1:
        yield {"nodes": (), "tp": degrees[:1]}

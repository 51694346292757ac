"""Plan again for a pipeline that is running, changing as little as will do."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from cluster.config import PipelineSettings
from cluster.config.split import NO_CUTS, SPLIT_FLAGS, SplitSettings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.description import ModelDescription
from cluster.plan.devices import candidates
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.splits.split import settings_for
from cluster.validation import validated


def replan(
    model: ModelDescription, current: Plan, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan:
    """A plan on `nodes`, which may lack some of the current ones. It may have fewer stages."""
    if current.node_ids <= {node.id for node in nodes}:
        return current
    for changes in _smallest_changes(current, nodes):
        with contextlib.suppress(CapacityError, ConfigError):
            return _plan_without_oversubscribing(
                model, nodes, settings.updated(**NO_CUTS | changes)
            )
    anything = NO_CUTS | {"nodes": (), "tp": None}
    return _plan_without_oversubscribing(model, nodes, settings.updated(**anything))


def as_asked(model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings) -> Plan:
    """The plan that a fresh start would make or, if there is none, the best of any shape."""
    with contextlib.suppress(CapacityError):
        return _plan_without_oversubscribing(model, nodes, settings)
    tp = settings.split.tp if len(settings.split.degrees) == 1 else None
    return _plan_without_oversubscribing(
        model, nodes, settings.updated(**NO_CUTS | {"nodes": (), "tp": tp})
    )


def again(
    model: ModelDescription, plan: Plan, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan:
    """The split of `plan`, on its nodes or on those that now have their addresses."""
    devices, present = [stage.device for stage in plan.stages], {node.id for node in nodes}
    homes = tuple(d.node.id if d.node.id in present else d.node.address for d in devices)
    split = settings_for(plan.ranges) | {"nodes": homes, "tp": tuple(d.ranks for d in devices)}
    return plan_pipeline(model, nodes, settings.updated(**NO_CUTS | split))


def falls_short(plan: Plan, settings: PipelineSettings) -> bool:
    """Whether a recovery or a drain has left fewer stages than were asked for."""
    return len(plan.stages) < (settings.split.stage_count or 0)


def with_split(
    settings: PipelineSettings, current: Plan, split: Mapping[str, object]
) -> PipelineSettings:
    """`settings` with a new split. Given no cuts, the planner cuts for as many stages as now."""
    if unknown := split.keys() - set(SPLIT_FLAGS):
        raise ConfigError(f"{min(unknown):.60} cannot change: only {', '.join(SPLIT_FLAGS)} can")
    uncut = settings.updated(**NO_CUTS | {"nodes": settings.split.named_nodes})
    given = validated(SplitSettings, split)
    changes = {key: getattr(given, key) for key in split}
    if not (given.stage_count or given.nodes):
        changes["stages"] = len(current.stages)
    stages = given.stage_count or changes.get("stages")
    if "tp" not in split and len(settings.split.degrees) not in (1, stages):
        raise ConfigError(f"tp names {len(settings.split.degrees)} stages, so give it anew")
    return uncut.updated(**changes)


def resplit(
    model: ModelDescription,
    current: Plan,
    nodes: Sequence[Node],
    settings: PipelineSettings,
    stay: bool,
) -> Plan:
    """With `stay`, as many stages as before keep their nodes if they can."""
    if illegal := set(settings.split.degrees) - {1, *model.split_layers}:
        legal = ", ".join(map(str, (1, *model.split_layers)))
        raise ConfigError(f"the model cannot take tp {min(illegal)}. These degrees would: {legal}")
    if stay and settings.split.stage_count == len(current.stages):
        with contextlib.suppress(CapacityError):
            return in_same_order(model, current, nodes, settings)
    return plan_pipeline(model, nodes, settings)


def in_same_order(
    model: ModelDescription, current: Plan, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan:
    """Each stage stays on its node."""
    homes = tuple(stage.device.node.id for stage in current.stages)
    count = {} if settings.split.stage_count else {"stages": len(homes)}
    return plan_pipeline(model, nodes, settings.updated(nodes=homes, **count))


def _plan_without_oversubscribing(
    model: ModelDescription, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan:
    """Never puts several stages on one core: fewer stages would be faster."""
    candidates(nodes, settings, oversubscribe=False)
    return plan_pipeline(model, nodes, settings)


def _smallest_changes(current: Plan, nodes: Sequence[Node]) -> Iterator[dict[str, object]]:
    """Settings to try in turn: replace the lost nodes, keep the survivors, or use any nodes."""
    devices, present = [stage.device for stage in current.stages], {node.id for node in nodes}
    degrees = tuple(device.ranks for device in devices)
    lost = {d.node.id: d.is_gpu for d in devices if d.node.id not in present}
    unused = [node for node in nodes if node.id not in current.node_ids]
    unused.sort(key=lambda node: -node.best_speed.bytes_per_s)
    for first in range(len(unused) - len(lost) + 1):
        replacements = dict(zip(lost, unused[first:], strict=False))
        if all(bool(node.gpus) == lost[node_id] for node_id, node in replacements.items()):
            homes = tuple(replacements.get(d.node.id, d.node).id for d in devices)
            yield settings_for(current.ranges) | {"nodes": homes, "tp": degrees}
    survivors = [device for device in devices if device.node.id in present]
    if survivors and not any(bool(node.gpus) in lost.values() for node in unused):
        homes, ranks = zip(*((device.node.id, device.ranks) for device in survivors), strict=True)
        yield {"stages": len(survivors), "nodes": homes, "tp": ranks}
    if len(set(degrees)) == 1:
        yield {"nodes": (), "tp": degrees[:1]}

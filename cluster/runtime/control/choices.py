"""The splits to which a pipeline could move of its own accord."""

from collections.abc import Callable, Sequence

from cluster.errors import CapacityError, ConfigError
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.running import replan
from cluster.plan.running.balance import gain
from cluster.runtime.control.supervisor import Supervisor

# A plan that means less loading is taken, unless a fresh one should be this many times as fast.
_BEATS_THE_ORDER, _BEATS_THE_OLD = 1.1, 1.25


async def best_plans(supervisor: Supervisor, nodes: Sequence[Node]) -> list[Plan]:
    """What a fresh start would choose and, before it, the split that a node's loss ended.

    The nodes have the weights of that one on their disks.
    """
    model, settings = supervisor.model.description, supervisor.settings
    if not (fresh := await _loadable(supervisor, nodes, replan.as_asked, model, nodes, settings)):
        return []
    current = supervisor.serving.plan
    is_recut = fresh.node_ids == current.node_ids and len(fresh.stages) == len(current.stages)
    if is_recut and not replan.falls_short(current, settings):
        # Stages that change places would each have to load every layer.
        terms = model, current, nodes, settings
        kept = await _loadable(supervisor, nodes, replan.in_same_order, *terms)
        if kept and gain(model, settings, kept, fresh, nodes) < _BEATS_THE_ORDER:
            fresh = kept
    is_missed = not supervisor.chosen.addresses <= current.addresses
    old = await again(supervisor, supervisor.chosen, nodes) if is_missed else None
    if old and gain(model, settings, old, fresh, nodes) < _BEATS_THE_OLD:
        return [old, fresh]
    return [fresh]


async def again(supervisor: Supervisor, plan: Plan, nodes: Sequence[Node]) -> Plan | None:
    """The same layers on the same machines, if those still have room."""
    terms = supervisor.model.description, plan, nodes, supervisor.settings
    return await _loadable(supervisor, nodes, replan.again, *terms)


async def _loadable(
    supervisor: Supervisor, nodes: Sequence[Node], planner: Callable[..., Plan], *args: object
) -> Plan | None:
    try:
        plan = await supervisor.executor.run_blocking(planner, *args)
    except (CapacityError, ConfigError):
        return None
    shard_map = await supervisor.shard_map(nodes)
    return None if shard_map and not shard_map.can_load(plan) else plan

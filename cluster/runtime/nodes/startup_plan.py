"""Wait for the cluster to have room, survey it, and make the first plan."""

import time
from collections.abc import Callable

from cluster.config import PipelineSettings
from cluster.config.parts import ClusterSettings
from cluster.errors import CapacityError, PipelineError
from cluster.plan.choosing.context_fit import plan_with_longest_context
from cluster.plan.devices import candidates
from cluster.plan.nodes import Node, nodes_of_replica
from cluster.plan.splits.split import given_ranges
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes import survey, upgrades
from cluster.runtime.nodes.base import StartupPlan
from cluster.runtime.nodes.shard_map import ShardMap
from cluster.runtime.nodes.versions import UPGRADED


def find_plan(
    model: ModelInfo,
    settings: PipelineSettings,
    replica: int,
    report: Callable[[str], None],
    timed: bool = False,
) -> StartupPlan:
    """Nodes are timed if there is a choice among them, or if `timed` asks for it."""
    settings = model.with_stored_split(settings)
    deadline, tried, problem = time.monotonic() + settings.cluster.node_wait, None, None
    while True:
        everything = survey.all_nodes(use_gpus=settings.cluster.device != "cpu")
        nodes = survey.free_part(nodes_of_replica(everything, settings, replica))
        left_s = deadline - time.monotonic()
        last_try = left_s <= 0 or survey.is_private(everything)  # Nobody can join a private Ray.
        if last_try or nodes != tried:
            tried = nodes
            upgraded = upgrades.upgraded(nodes, settings.cluster.stage_timeout)
            notes = "".join(f". Node {n.address} {UPGRADED}" for n in nodes if n.id in upgraded)
            nodes = [node for node in nodes if node.id not in upgraded]
            try:
                nodes, pinned = _pinned_to_shards(nodes, model, settings)
                offer = candidates(nodes, pinned, oversubscribe=last_try)
                wanted = {device.node.id for device in offer.devices}
                found = _surveyed(nodes, settings.cluster, timed or len(wanted) > 1, report)
                plan, pinned = plan_with_longest_context(
                    model.description, found, pinned, may_wait=not last_try
                )
                return StartupPlan(plan, found, pinned, upgraded)
            except CapacityError as error:
                problem = f"{error}{notes}"
                if last_try:
                    raise CapacityError(problem) from error
        report(f"waiting up to {settings.cluster.node_wait:g} s for nodes: {problem}")
        time.sleep(0.5)


def _surveyed(
    nodes: list[Node], settings: ClusterSettings, timed: bool, report: Callable[[str], None]
) -> list[Node]:
    """A busy node may be slow to answer, so it is asked again for `node_wait` more seconds."""
    report("surveying the nodes")
    deadline = None
    while True:
        try:
            return survey.surveyed(nodes, settings, timed)
        except survey.SurveyError as error:
            deadline = deadline or time.monotonic() + settings.node_wait
            if time.monotonic() >= deadline:
                raise PipelineError(f"{error}, and --node-wait gives a busy node longer") from error
            report(f"trying again for up to {settings.node_wait:g} s: {error}")
        time.sleep(0.5)
        alive = {node.id for node in survey.all_nodes(use_gpus=False)}
        nodes = [node for node in nodes if node.id in alive]


def _pinned_to_shards(
    nodes: list[Node], model: ModelInfo, settings: PipelineSettings
) -> tuple[list[Node], PipelineSettings]:
    """On the stored split, with no nodes named, each stage starts where its folders are."""
    shards, layers = model.shards, len(model.description.layers)
    if not shards or not model.has_local_shards:
        return nodes, settings
    if len(nodes) < 2 or settings.split.nodes or settings.split.schedule:
        return nodes, settings
    if settings.split.stage_count != len(shards.degrees):
        return nodes, settings
    if given_ranges(settings.split, layers, len(shards.degrees)) != list(shards.ranges):
        return nodes, settings
    timeout_s = settings.cluster.node_wait + settings.cluster.stage_timeout
    shard_map = ShardMap.unless_complete(model, survey.rank_folders(model.source, nodes, timeout_s))
    return shard_map.pin(nodes, settings) if shard_map else (nodes, settings)

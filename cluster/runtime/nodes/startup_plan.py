"""Wait for the cluster to have room, plan over it, and reserve what the plan uses."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import placement_group

from cluster.config import Settings
from cluster.errors import CapacityError
from cluster.plan.devices import Device
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import nodes_of_replica, offer_of, plan_pipeline
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes import survey
from cluster.runtime.nodes.shard_map import beside_shards


class Placement(NamedTuple):
    plan: Plan
    nodes: list[Node]
    settings: Settings


def find_plan(
    model: ModelInfo,
    settings: Settings,
    replica: int,
    report: Callable[[str], None],
    timed: bool = False,
) -> Placement:
    """Nodes are timed if there is a choice among them, or if `timed` asks for it."""
    settings = model.with_stored_split(settings)
    deadline, tried, problem = time.monotonic() + settings.node_wait, None, None
    while True:
        everything = survey.all_nodes(use_gpus=settings.device != "cpu")
        nodes = survey.free_part(nodes_of_replica(everything, settings, replica))
        left_s = deadline - time.monotonic()
        last_try = left_s <= 0 or survey.is_private(everything)  # Nobody can join a private Ray.
        if last_try or nodes != tried:
            tried = nodes
            try:
                nodes, terms = beside_shards(nodes, model, settings)
                offer = offer_of(model.description, nodes, terms, crowd=last_try)
                wanted = {device.node.id for device in offer.devices}
                report("surveying the nodes")
                found = survey.surveyed(nodes, settings, timed or len(wanted) > 1)
                return Placement(plan_pipeline(model.description, found, terms), found, terms)
            except CapacityError as error:
                if last_try:
                    raise
                problem = error
        report(f"waiting up to {settings.node_wait:g} s for nodes: {problem}")
        time.sleep(0.5)


def bundle_of(device: Device) -> dict[str, float]:
    """What is reserved: one rank's part of a GPU, or a node's free cores for all its ranks."""
    if device.is_gpu:
        return {"GPU": math.floor(device.share * 1000) / 1000}
    if survey.is_private([device.node]):
        return {"CPU": 0.001}  # Only our own pipelines are here, and they may share cores.
    return {"CPU": device.node.cores}


def request(device: Device) -> Any:
    """A placement group, which is yet to be granted. It ends with this process."""
    selector = {"ray.io/node-id": device.node.id}
    return placement_group([bundle_of(device)], bundle_label_selector=[selector])


def why_not_reserved(device: Device) -> str:
    free = {k: v for k, v in ray.available_resources().items() if k in ("CPU", "GPU")}
    return (
        f"something else took the planned devices: needed {bundle_of(device)} on "
        f"{device.node.address}; free in the cluster: {free or 'none'}"
    )

"""Choose the node that mirrors each stage's KV, and make room there."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from cluster.errors import CapacityError
from cluster.messages import BLOCK_TOKENS
from cluster.plan.costs import STEP_REQUESTS
from cluster.plan.nodes import GB, Node
from cluster.plan.plan import Plan

MIRROR_PROCESS_BYTES = GB // 10
HOST_SHARE = 0.5  # Of a GPU node's own memory. The rest is for its workers, and for moves.
_LINK_SHARE = 0.5  # A mirror copies for at most this share of the time.


def with_mirrors(plan: Plan, setting: str) -> Plan:
    """`auto` may shrink the pool on CPUs, where a node's KV and mirror share one memory.

    Only `on` shrinks it on GPUs, and ignores slow links.
    """
    if setting == "off":
        return replace(plan, why_no_mirror="kv_mirror is off")
    nodes = {stage.device.node.id: stage.device.node for stage in plan.stages}
    room, token_bytes = _room(plan), defaultdict[str, np.ndarray](lambda: np.zeros(2, np.int64))
    for stage in plan.stages:
        if not stage.device.is_gpu:
            token_bytes[stage.device.node.id] += stage.device.ranks * np.array(
                stage.load.token_bytes
            )
    stages, capacities = list(plan.stages), dict[str, int]()
    for index, stage in sorted(enumerate(stages), key=lambda pair: -sum(pair[1].load.token_bytes)):
        own = stage.device.ranks * np.array(stage.load.token_bytes)
        fixed = stage.device.ranks * stage.load.state_bytes
        options = {
            node_id: int(
                plan.pools.tokens_within(room[node_id] - fixed, *token_bytes[node_id] + own)
            )
            for node_id in nodes
            if node_id != stage.device.node.id or len(nodes) == 1
        }
        host = max(options, key=options.__getitem__)
        room[host] -= fixed
        token_bytes[host] += own
        stages[index], capacities[host] = replace(stage, mirror=nodes[host]), options[host]

    mirrored = replace(plan, stages=tuple(stages))
    for node_id, tokens in capacities.items():
        needed = plan.kv_blocks if setting == "auto" and nodes[node_id].gpus else plan.least_blocks
        if tokens // BLOCK_TOKENS < needed:
            why = (
                f"node {nodes[node_id].address} has memory to mirror {max(0, tokens):,} tokens "
                f"of KV, and {needed * BLOCK_TOKENS:,} are needed"
            )
            if setting == "on":
                raise CapacityError(f"kv_mirror is on, but {why}")
            return replace(plan, why_no_mirror=why)
    if setting == "auto" and (slow := _slow_node(mirrored)):
        return replace(plan, why_no_mirror=f"the link of node {slow.address} is too slow")
    most = min(plan.most_blocks, min(capacities.values()) // BLOCK_TOKENS)
    return replace(mirrored, kv_blocks=min(plan.kv_blocks, most), most_blocks=most)


def _room(plan: Plan) -> dict[str, int]:
    """By node, the bytes for a mirror and, on a CPU, for the node's own KV."""
    room = defaultdict[str, int](lambda: -MIRROR_PROCESS_BYTES)
    for stage in plan.stages:
        if (device := stage.device).is_gpu:
            room[device.node.id] = int(HOST_SHARE * device.node.host_memory_bytes)
        else:
            main, window = stage.load.token_bytes
            own = plan.pools.nbytes(stage.kv_capacity_tokens, max(1, main), window)
            room[device.node.id] += device.ranks * own
    return room


def _slow_node(plan: Plan) -> Node | None:
    """One whose link could not carry the KV that decodes make."""
    rates = defaultdict[str, float](float)
    for stage in plan.stages:
        if stage.mirror and stage.mirror.id != stage.device.node.id:
            step_bytes = STEP_REQUESTS * stage.device.ranks * sum(stage.load.token_bytes)
            for node, way in (stage.device.node, "out"), (stage.mirror, "in"):
                rates[node.id + way] += step_bytes / plan.slowest_s
                if rates[node.id + way] > _LINK_SHARE * node.link.bytes_per_s:
                    return node
    return None

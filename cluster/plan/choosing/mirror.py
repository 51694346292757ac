"""Choose the node that mirrors each stage's KV, and make room there."""

from collections import defaultdict
from dataclasses import replace

from cluster.errors import CapacityError
from cluster.messages import BLOCK_TOKENS
from cluster.plan.costs import STEP_REQUESTS
from cluster.plan.memory import NO_KV, Account, Holding
from cluster.plan.nodes import GB, Node
from cluster.plan.plan import Plan

MIRROR_PROCESS_BYTES = GB // 10
_LINK_SHARE = 0.5  # A mirror copies for at most this share of the time.


def with_mirrors(plan: Plan, setting: str) -> Plan:
    """`auto` may shrink the pool on CPUs, where a node's KV and mirror share one memory.

    Only `on` shrinks it on GPUs, and ignores slow links.
    """
    if setting == "off":
        return replace(plan, why_no_mirror="kv_mirror is off")
    nodes = {stage.device.node.id: stage.device.node for stage in plan.stages}
    account, hosts = _account(plan), list(nodes.values())
    stages, capacities = list(plan.stages), dict[str, int]()
    for index, stage in sorted(enumerate(stages), key=lambda pair: -sum(pair[1].load.token_bytes)):
        others = [node for node in hosts if node.id != stage.device.node.id] or hosts
        options = {node.id: account.tokens_beside(stage.mirrored_on(node)) for node in others}
        host = nodes[max(options, key=options.__getitem__)]
        account.add(stage.mirrored_on(host))
        stages[index], capacities[host.id] = replace(stage, mirror=host), options[host.id]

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


def _account(plan: Plan) -> Account:
    """A CPU node's KV gives up only whole tokens, so the bytes that they leave count as taken."""
    account = Account(plan.pools, plan.holdings)
    on_cpus = {s.device.node.host: s.kv_capacity_tokens for s in plan.stages if not s.device.is_gpu}
    for host, tokens in on_cpus.items():
        account.add(Holding((host,), MIRROR_PROCESS_BYTES + account.left(host, tokens), NO_KV))
    return account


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

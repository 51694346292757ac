"""A cluster's machines, as `status` and the page list them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cluster.engine_status import Description, NodeDescription


@dataclass(frozen=True)
class Member:
    name: str
    address: str
    state: str
    detail: str = ""  # Why it is not ready, or what else is wrong with it.
    is_head: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    cores: int = 0
    gpus: int = 0
    gpu_name: str = ""
    memory_bytes: int | None = None
    bytes_per_s: float | None = None
    urls: list[str] = field(default_factory=list)
    layers: int = 0
    reason: str = ""  # Why it holds those, or none.


Members = Callable[[], Sequence[Member]]  # As a daemon knows them.


def with_nodes(members: Sequence[Member], state: Description) -> list[Member]:
    """With what the engine knows. On a Ray that has no daemons, its nodes are the members."""
    if not members:
        nodes = state["nodes"] if len(state["nodes"]) > 1 else []
        return [_with_node(Member(n["hostname"], n["address"], "ready"), n) for n in nodes]
    # A machine that has come back is listed twice, until Ray has given up its old node.
    in_order = sorted(state["nodes"], key=lambda node: (node["layers"], node["state"] != "silent"))
    by_address = {node["address"]: node for node in in_order}
    return [
        _with_node(member, node) if (node := by_address.get(member.address)) else member
        for member in members
    ]


def _with_node(member: Member, node: NodeDescription) -> Member:
    is_news = member.state == "ready" and node["state"] not in ("serving", "idle")
    return replace(
        member,
        name=member.name or member.address,
        state=node["state"] if is_news else member.state,
        cores=member.cores or node["cores"],
        gpus=node["gpus"],
        gpu_name=node["gpu_name"],
        memory_bytes=member.memory_bytes or node["memory_bytes"],
        bytes_per_s=node["bytes_per_s"] or member.bytes_per_s,
        layers=node["layers"],
        reason=node["reason"],
    )

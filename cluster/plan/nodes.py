"""Machines as the planner sees them, whether surveyed or described in a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import Field

from cluster.config import PipelineSettings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.memory import Memory
from cluster.validation import Amount, Count, Natural, Positive, Strict, read_yaml, validated

MEMBER_LABEL = "stagecoach/stagecoach"  # A node of `up` or `join` has it. It holds the version.
GB = 10**9
USABLE_MEMORY = 0.9
HOST_SHARE = 0.5  # Of a GPU node's own memory. The rest is for its workers, and for moves.


@dataclass(frozen=True)
class Speed:
    bytes_per_s: float  # Reading weights.
    flops: float

    @classmethod
    def typical(cls, cores: int, gpu: bool) -> "Speed":
        return cls(500e9, 50e12) if gpu else cls(min(cores, 8) * 10e9, cores * 60e9)

    def scaled(self, share: float) -> "Speed":
        return Speed(self.bytes_per_s * share, self.flops * share)


@dataclass(frozen=True)
class Link:
    latency_s: float = 0.001
    bytes_per_s: float = 125e6


@dataclass(frozen=True)
class Node:
    """What is free of a machine. With GPUs, its speed is that of the slowest one."""

    id: str
    address: str
    cores: int
    memory_bytes: int  # The host's.
    speed: Speed | None = None  # None: not measured.
    gpus: int = 0
    gpu_name: str = ""
    link: Link = Link()
    hostname: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    gpu_memory_bytes: int = 0  # Of the fullest, since Ray chooses which GPU a worker gets.

    @cached_property
    def host(self) -> Memory:
        share = HOST_SHARE if self.gpus else USABLE_MEMORY
        return Memory(self.id, None, int(share * self.memory_bytes))

    @property
    def gpu_memories(self) -> list[Memory]:
        usable = int(USABLE_MEMORY * self.gpu_memory_bytes)
        return [Memory(self.id, gpu, usable) for gpu in range(self.gpus)]

    @property
    def slots(self) -> int:
        """Workers that it holds without any two sharing a core or a GPU."""
        return self.gpus or self.cores

    @property
    def best_speed(self) -> Speed:
        return self.speed or Speed.typical(max(1, self.cores), bool(self.gpus))

    def matches(self, selector: str) -> bool:
        if "=" in selector:
            key, _, value = selector.partition("=")
            return self.labels.get(key) == value
        return selector in (self.id, self.address, self.hostname)


def selected(nodes: Sequence[Node], selector: str) -> list[Node]:
    if found := [node for node in nodes if node.matches(selector)]:
        return found
    known = ", ".join(node.address for node in nodes) or "none"
    raise CapacityError(f"no node matches '{selector}' (the cluster has: {known})")


def allowed(nodes: Sequence[Node], settings: PipelineSettings) -> list[Node]:
    selectors = settings.split.named_nodes
    return [node for node in nodes if not selectors or any(map(node.matches, selectors))]


def nodes_of_replica(nodes: Sequence[Node], settings: PipelineSettings, replica: int) -> list[Node]:
    """One replica's part. Each works it out alone, so `nodes` holds totals, which do not change.

    Replicas get whole nodes where there are enough, so that a lost node stops only one.
    """
    if (replicas := settings.cluster.replicas) == 1:
        return list(nodes)
    whole_nodes = len(settings.split.named_nodes) < 2  # Each needs every node named for a stage.
    usable = [node for node in allowed(nodes, settings) if node.slots]
    usable.sort(key=lambda node: (-node.gpus, -node.cores, node.id))
    if whole_nodes and len(usable) >= replicas:
        hands: list[list[Node]] = [[] for _ in range(replicas)]
        for node in usable:
            min(hands, key=lambda hand: sum(held.slots for held in hand)).append(node)
        return hands[replica]
    if whole_nodes and usable:
        turn = replica % len(usable)
        return [_divided(usable[turn], len(range(turn, replicas, len(usable))))]
    return [_divided(node, replicas) for node in usable]


def _divided(node: Node, ways: int) -> Node:
    node = replace(node, memory_bytes=node.memory_bytes // ways)
    if node.gpus:
        cores = node.cores // ways if node.gpus >= ways else 0
        return replace(node, gpus=node.gpus // ways, cores=cores)
    cores = max(1, node.cores // ways)
    return replace(node, cores=cores, speed=node.speed and node.speed.scaled(cores / node.cores))


class _DescribedNode(Strict):
    name: str
    count: Count = 1
    cores: Count = 1
    gpus: Natural = 0
    gpu_name: str = ""
    memory_gb: Positive
    host_memory_gb: Positive | None = None
    bandwidth_gb_s: Positive | None = None
    tflops: Positive | None = None
    link_gbit_s: Positive = 1
    link_latency_ms: Amount = 1
    labels: dict[str, str] = Field(default_factory=dict)


class _DescribedCluster(Strict):
    nodes: tuple[_DescribedNode, ...]


def read_nodes(path: str) -> list[Node]:
    nodes = []
    for entry in validated(_DescribedCluster, read_yaml(path), origin=path).nodes:
        typical = Speed.typical(entry.cores, bool(entry.gpus))
        speed = Speed(
            entry.bandwidth_gb_s * GB if entry.bandwidth_gb_s else typical.bytes_per_s,
            entry.tflops * 1e12 if entry.tflops else typical.flops,
        )
        link = Link(entry.link_latency_ms / 1e3, entry.link_gbit_s * GB / 8)
        gpu_gb = entry.memory_gb if entry.gpus else 0
        host_gb = (entry.host_memory_gb or entry.gpus * gpu_gb) if gpu_gb else entry.memory_gb
        for number in range(1, entry.count + 1):
            name = entry.name if entry.count == 1 else f"{entry.name}-{number}"
            nodes.append(
                Node(
                    name, name, entry.cores, int(host_gb * GB), speed,
                    entry.gpus, entry.gpu_name, link, entry.name, entry.labels, int(gpu_gb * GB),
                )
            )  # fmt: skip
    names = [node.id for node in nodes]
    if not names:
        raise ConfigError(f"{path} lists no nodes")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{path} has two nodes named '{twice[0]}'")
    return nodes

"""Divide nodes into devices: the cores or GPUs, and the memory, that one stage would get."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from cluster.cache_spec import Size
from cluster.config import PipelineSettings
from cluster.errors import CapacityError
from cluster.plan.memory import Holding, Load, Memory, Seconds
from cluster.plan.nodes import GB, Node, Speed, selected

# What a worker takes besides weights and KV: its libraries or GPU context, and a step's work.
WORKER_BYTES, GPU_STEP_BYTES = GB // 2, GB


@dataclass(frozen=True)
class Device:
    """Every figure is for one rank."""

    node: Node
    memories: tuple[Memory, ...]  # Where each rank computes.
    threads: int
    share: float  # Of the node's free cores, or of one GPU.
    speed: Speed

    def holdings(self, load: Load[Size, Seconds]) -> list[Holding[Size]]:
        """Where a stage's bytes lie, with its own memories first. Nothing else decides that."""
        return [Holding(self.memories, self._worker_bytes + load.weight_bytes, load.token_bytes)]

    @property
    def _worker_bytes(self) -> int:
        return WORKER_BYTES + GPU_STEP_BYTES * self.is_gpu

    @property
    def memory_bytes(self) -> int:
        """For weights and KV."""
        return self.memories[0].part_bytes - self._worker_bytes

    @property
    def ranks(self) -> int:
        return len(self.memories)

    @property
    def is_gpu(self) -> bool:
        return self.memories[0].gpu is not None

    @property
    def kind(self) -> Hashable:
        """Devices of one kind can change places in a plan."""
        return self.ranks, self.is_gpu, self.memory_bytes, self.speed, self.node.link

    @property
    def location(self) -> tuple[str, bool, int]:
        return self.node.id, self.is_gpu, self.ranks

    @property
    def name(self) -> str:
        if self.is_gpu:
            unit = self.node.gpu_name or "GPU"
        else:
            unit = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return unit if self.ranks == 1 else f"{self.ranks} x {unit}"


class Candidates(NamedTuple):
    """The planner takes `stages` of `devices`, or as many as help if that is None."""

    devices: list[Device]
    stages: int | None
    in_order: bool = False


def candidates(
    nodes: Sequence[Node], settings: PipelineSettings, oversubscribe: bool = True
) -> Candidates:
    """With `oversubscribe`, a lone machine may hold more stages than it has cores or GPUs."""
    stages, degrees = settings.split.stage_count, settings.split.degrees
    oversubscribe = oversubscribe and len(nodes) == 1
    if settings.cluster.device == "cuda" and not (nodes := [n for n in nodes if n.gpus]):
        raise CapacityError("device is cuda, but no node has a free GPU")
    choices = [selected(nodes, selector) for selector in settings.split.named_nodes]
    if choices:
        nodes = list({node.id: node for choice in choices for node in choice}.values())
        if not stages and all(len(choice) == 1 and choice[0].gpus <= 1 for choice in choices):
            stages = len(choices)
    mixed = len(set(degrees)) > 1
    if (pinned := stages == len(choices)) or mixed:
        assert stages
        each = degrees if mixed else [degrees[0]] * stages
        return Candidates(
            _assign(choices if pinned else [nodes] * stages, each, oversubscribe), stages, True
        )
    degree = degrees[0]
    natural = [
        device
        for node in nodes
        if node.slots >= degree
        for device in devices_of(node, [degree] * (node.gpus // degree or 1))
    ]
    if len(natural) >= (stages or 1):
        return Candidates(natural, stages)
    stages = stages or 1
    return Candidates(_assign([nodes] * stages, [degree] * stages, oversubscribe), stages)


def _assign(
    choices: Sequence[Sequence[Node]], degrees: Sequence[int], oversubscribe: bool
) -> list[Device]:
    """A device for each stage. Stages share a node only once all their `choices` are used."""
    nodes = {node.id: node for choice in choices for node in choice}
    held: dict[str, list[int]] = {name: [] for name in nodes}

    def taken(node: Node) -> int:
        return sum(degrees[stage] for stage in held[node.id])

    def appeal(node: Node) -> tuple[bool, float]:
        return not taken(node), node.best_speed.flops / (1 if node.gpus else 1 + taken(node))

    for stage in sorted(range(len(degrees)), key=lambda s: (len(choices[s]), -degrees[s])):
        room = [node for node in choices[stage] if node.slots - taken(node) >= degrees[stage]]
        if not room and oversubscribe:  # NCCL cannot put two ranks on one GPU.
            room = [n for n in choices[stage] if n.slots and (max(degrees) == 1 or not n.gpus)]
        if not room:
            raise CapacityError(_shortage(list(nodes.values()), degrees))
        held[max(room, key=appeal).id].append(stage)
    devices: dict[int, Device] = {}
    for name, stages in held.items():
        if stages := sorted(stages):
            devices.update(
                zip(stages, devices_of(nodes[name], [degrees[s] for s in stages]), strict=True)
            )
    return [devices[stage] for stage in range(len(degrees))]


def _shortage(nodes: Sequence[Node], degrees: Sequence[int]) -> str:
    each = "one a stage" if max(degrees) == 1 else "one a rank, with a stage's ranks on one node"
    listed = ", ".join(
        f"{node.address}: {node.slots} {'GPU' if node.gpus else 'CPU'}" for node in nodes
    )
    return (
        f"not enough CPUs or GPUs: {sum(degrees)} needed ({each}), "
        f"{sum(node.slots for node in nodes)} free ({listed or 'no node'})"
    )


def devices_of(node: Node, degrees: Sequence[int]) -> list[Device]:
    """Its GPUs or else its cores, and their memory, dealt among stages of these degrees."""
    workers, memories = sum(degrees), node.gpu_memories or [node.host]
    most = -(-workers // len(memories))  # Workers in one memory.
    dealt = (memories * most)[:workers]
    parts = (Memory(node.id, m.gpu, m.part_bytes // most, dealt.count(m)) for m in dealt)
    devices, spare = [], node.cores % workers if node.cores > workers else 0
    for ranks in degrees:
        threads, share = 1, 1 / most
        if not node.gpus:
            extra = spare >= ranks
            spare -= extra * ranks
            threads = max(1, node.cores // workers) + extra
            share = threads / max(node.cores, workers)
        speed = node.best_speed.scaled(share)
        devices.append(Device(node, tuple(islice(parts, ranks)), threads, share, speed))
    return devices


[ANY_CPU] = devices_of(Node("any", "any", cores=4, memory_bytes=0), [1])  # To weigh layers on.

"""Ask the live cluster what it has free, and how fast it is."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import ray
from ray import ObjectRef
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from cluster.checkpoint import pinning
from cluster.checkpoint.copies import Copies
from cluster.checkpoint.meta import present_ranks, read_topology
from cluster.checkpoint.pieces import pieces_of, span_of_rank
from cluster.checkpoint.source import ModelSource
from cluster.config.parts import ClusterSettings
from cluster.disk.memo import Content
from cluster.errors import ModelError, PipelineError
from cluster.plan.nodes import Link, Node, Speed
from cluster.runtime.file_peers import Manner
from cluster.runtime.nodes.probe import Probe, Resources, cpu_resources, glance
from cluster.runtime.peer_files import PeerFiles
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import failure, on_node
from cluster.runtime.ray_env.local import PRIVATE_LABEL

_T = TypeVar("_T")
_COMPILE_S = 300  # The first survey of a node compiles a kernel.


class SurveyError(PipelineError):
    """A node was too slow to answer, or its probe was lost. Another try may succeed."""


def is_private(nodes: Sequence[Node]) -> bool:
    return any(PRIVATE_LABEL in node.labels for node in nodes)


def starter(nodes: Sequence[Node]) -> int | None:
    """The id of the process that started this Ray, if it is a private one."""
    return int(nodes[0].labels[PRIVATE_LABEL]) if is_private(nodes) else None


def all_nodes(use_gpus: bool) -> list[Node]:
    """Live nodes and all that they have, by Ray's account. The head comes first."""
    entries = [entry for entry in ray.nodes() if entry["Alive"]]
    entries.sort(key=lambda e: (compat.HEAD_RESOURCE not in e["Resources"], e["NodeName"]))
    return [
        Node(
            entry["NodeID"],
            entry["NodeManagerAddress"],
            cores=int(entry["Resources"].get("CPU", 0)),
            memory_bytes=int(entry["Resources"].get("memory", 0)),
            gpus=int(entry["Resources"].get("GPU", 0)) * use_gpus,
            hostname=entry["NodeManagerHostname"],
            labels=entry.get("Labels", {}),
        )
        for entry in entries
    ]


def free_part(nodes: Sequence[Node]) -> list[Node]:
    available = compat.free_resources_by_node()
    free = []
    for node in nodes:
        cores, gpus = (available.get(node.id, {}).get(name, 0) for name in ("CPU", "GPU"))
        # A sliver taken from a core, as by a helper actor, does not use it up.
        cores, gpus = min(node.cores, int(cores + 0.1)), min(node.gpus, int(gpus))
        free.append(replace(node, cores=0 if node.gpus and not gpus else cores, gpus=gpus))
    return free


@contextlib.contextmanager
def probes(nodes: Sequence[Node]) -> Iterator[list[ActorHandle[Probe]]]:
    remote = ray.remote(Probe)
    actors = [
        remote.options(
            num_cpus=0, num_gpus=node.gpus, max_concurrency=16, **on_node(node.id)
        ).remote(node.gpus)
        for node in nodes
    ]
    try:
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


def surveyed(nodes: Sequence[Node], settings: ClusterSettings, timed: bool) -> list[Node]:
    """`nodes` with their real free memory and, if `timed`, their speeds and links."""
    usable = [node for node in nodes if node.slots]
    # On any other Ray, only a worker has the environment in which its limit on memory is set.
    if not timed and is_private(nodes) and not any(node.gpus for node in usable):
        found = [_limited(node, cpu_resources(), settings) for node in usable]
    else:
        with probes(usable) as actors:
            timeout_s = settings.node_wait + settings.stage_timeout
            real: list[Resources] = _ask(usable, [a.resources.remote() for a in actors], timeout_s)
            found = [_limited(*pair, settings) for pair in zip(usable, real, strict=True)]
            if timed:
                found = _timed(found, actors, settings.stage_timeout)
    return found + [node for node in nodes if not node.slots]


def glanced(node: Node, settings: ClusterSettings) -> Node:
    """With its free memory and its last speed. A task leaves its process for a worker to use."""
    task = ray.remote(glance).options(num_cpus=0, num_gpus=node.gpus, **on_node(node.id))
    timeout_s = settings.node_wait + settings.stage_timeout
    call = task.remote(node.cores, node.gpus)
    found: list[tuple[Resources, Speed | None]] = _ask([node], [call], timeout_s)
    [(real, speed)] = found
    return replace(_limited(node, real, settings), speed=speed)


def check_access(
    source: ModelSource, layers: int, nodes: Sequence[Node], settings: ClusterSettings
) -> None:
    """Raises if no node can get the weights. If one is slow to say, the stages will find out.

    It also completes the source's identity, with the files that the command's node lacks.
    """
    if source.identity and source.identity.missing:
        pinning.complete(source.identity, _weights_on(nodes, source))
    is_on_the_nodes = cache(partial(_is_on_the_nodes, source, layers, settings))
    # The nodes are asked before the Hub, which is slow to say that it is out of reach.
    if not source.weight_files() and is_on_the_nodes():
        return
    if not (why := _why_no_access(source)):
        return
    here = ray.get_runtime_context().get_node_id()
    calls = _on_each([node for node in nodes if node.id != here], _why_no_access, source)
    with contextlib.suppress(RayError):
        if all(ray.get(calls, timeout=settings.stage_timeout)) and not is_on_the_nodes():
            raise ModelError(f"no node can load the model: {why}")


def _is_on_the_nodes(source: ModelSource, layers: int, settings: ClusterSettings) -> bool:
    """In files or in copies. It asks for each layer's largest tensor, which no stage leaves out."""
    manner = Manner(settings.stage_timeout, settings.link, is_background=True)
    with (
        contextlib.suppress(ModelError),
        contextlib.closing(PeerFiles(source, lambda *_: None, manner)) as files,
    ):
        pieces = pieces_of(files.source, files.stored_header)
        needed = [own for (_, layer), own in pieces.items() if layer in range(layers)]
        largest = [max(own, key=lambda span: span.nbytes) for own in needed or pieces.values()]
        return bool(largest) and all(map(files.is_on_a_node, largest))
    return False


def _weights_on(nodes: Sequence[Node], source: ModelSource) -> dict[str, dict[str, Content]]:
    """By each node's address. A first reading takes long, so only a node's death ends the wait."""
    found = {}
    for node, call in zip(nodes, _on_each(nodes, _own_weights, source, max_retries=0), strict=True):
        while not ray.wait([call], timeout=1)[0]:
            if all(other.id != node.id for other in all_nodes(use_gpus=False)):
                break
        with contextlib.suppress(RayError):
            if offer := ray.get(call, timeout=1):
                found[node.address] = offer
    return found


def _own_weights(source: ModelSource) -> dict[str, Content]:
    assert source.identity
    is_useful = any(map(source.local, source.identity.missing)) and pinning.has_same_config(source)
    return pinning.local_contents(source, source.identity.weights) if is_useful else {}


def _why_no_access(source: ModelSource) -> str | None:
    try:
        source.check_access()
        for name in source.identity.weights if source.identity and not source.commit else ():
            if path := source.local(name):
                pinning.checked(source, name, path, lambda *_: None)
    except ModelError as error:
        return str(error)
    return None


def rank_folders(
    source: ModelSource, nodes: Sequence[Node], timeout_s: float
) -> dict[str, set[int]]:
    """The rank folders that each node has, by its id. A node that does not answer has none.

    If they are all here, where the pipeline runs, any node can copy any of them. Any node can
    also copy one that another has copied.
    """
    own, shards = set.union(*_own_rank_folders(source)), read_topology(source.folder())
    if shards and len(own) == sum(shards.degrees):
        return dict.fromkeys((node.id for node in nodes), own)
    calls = _on_each(nodes, _own_rank_folders, source)
    none = set[int](), set[int]()
    found = [none if isinstance(one, Exception) else one for one in answers(calls, timeout_s)]
    copied = {rank for _, ranks in found for rank in ranks}
    return {node.id: ranks | copied for node, (ranks, _) in zip(nodes, found, strict=True)}


def _own_rank_folders(source: ModelSource) -> tuple[set[int], set[int]]:
    """Those in its folder, and those of which it has copies."""
    own = set(present_ranks(source.root) if pinning.has_same_shards(source) else ())
    if not source.identity:
        return own, set()
    names, ranks = Copies.of(source.identity).names(), range(len(source.identity.weights))
    return own, {rank for rank in ranks if span_of_rank(source, rank).name in names}


def _limited(node: Node, real: Resources, settings: ClusterSettings) -> Node:
    memory, cores = real.memory_bytes, node.cores
    is_ours = is_private([node]) and not node.gpus
    if not is_ours or settings.replicas > 1:  # The node's owner may have set a limit.
        memory = min(memory, node.memory_bytes)
    if is_ours:  # Ray counts the machine's cores, even those we may not run on.
        cores = min(cores, real.cores)
    return replace(node, **real._replace(cores=cores, memory_bytes=memory)._asdict())


def _timed(nodes: list[Node], actors: list[ActorHandle[Probe]], timeout_s: float) -> list[Node]:
    pairs = list(zip(nodes, actors, strict=True))
    _ask(nodes, [actor.prepare.remote(node.cores) for node, actor in pairs], _COMPILE_S)
    speeds: list[Speed] = _ask(nodes, [actor.speed.remote() for actor in actors], _COMPILE_S)
    # Each node calls its neighbour in a ring, and is credited with the better of its two hops.
    calls = [a.link.remote(actors[i - 1], timeout_s) for i, a in enumerate(actors)]
    hops: list[Link] = _ask(nodes, calls, 2 * timeout_s, "reach its neighbour")
    links = [
        Link(min(a.latency_s, b.latency_s), max(a.bytes_per_s, b.bytes_per_s))
        for a, b in zip(hops, hops[1:] + hops[:1], strict=True)
    ]
    return [replace(n, speed=s, link=k) for n, s, k in zip(nodes, speeds, links, strict=True)]


def _on_each(
    nodes: Sequence[Node], task: Callable[[ModelSource], _T], source: ModelSource, **options: int
) -> list[ObjectRef[_T]]:
    remote = ray.remote(task).options
    return [remote(num_cpus=0, **options, **on_node(node.id)).remote(source) for node in nodes]


def answers(calls: Iterable[ObjectRef[_T]], timeout_s: float) -> Iterator[_T | Exception]:
    """Each call's answer, or Ray's error in its place."""
    deadline = time.monotonic() + timeout_s
    for call in calls:
        try:
            yield ray.get(call, timeout=max(0.01, deadline - time.monotonic()))
        except RayError as error:
            yield error


def _ask(
    nodes: Sequence[Node], calls: list[ObjectRef[_T]], timeout_s: float, task: str = "be surveyed"
) -> list[_T]:
    for node, error in zip(nodes, answers(calls, timeout_s), strict=True):
        if isinstance(error, Exception):
            is_lasting = isinstance(error, RayTaskError) and not isinstance(error.cause, RayError)
            raise (PipelineError if is_lasting else SurveyError)(
                f"node {node.address} could not {task}: {failure(error)}. "
                "`stagecoach doctor` may say more"
            ) from error
    return ray.get(calls)

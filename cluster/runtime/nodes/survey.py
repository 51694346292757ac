"""Ask the live cluster what it has free, and how fast it is."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray

from cluster.checkpoint import pinning
from cluster.checkpoint.meta import present_ranks, read_topology
from cluster.checkpoint.source import ModelSource
from cluster.config.parts import ClusterSettings
from cluster.disk.memo import Content
from cluster.errors import ModelError, PipelineError
from cluster.plan.nodes import Link, Node
from cluster.runtime.nodes.probe import Probe, Resources, cpu_resources
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import failure, on_node
from cluster.runtime.ray_env.local import PRIVATE_LABEL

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
def probes(nodes: Sequence[Node]) -> Iterator[list[Any]]:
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
            resources = _ask(usable, [actor.resources.remote() for actor in actors], timeout_s)
            found = [_limited(*pair, settings) for pair in zip(usable, resources, strict=True)]
            if timed:
                found = _timed(found, actors, settings.stage_timeout)
    return found + [node for node in nodes if not node.slots]


def check_access(source: ModelSource, nodes: Sequence[Node], settings: ClusterSettings) -> None:
    """Raises if no node can get the weights. If one is slow to say, the stages will find out.

    It also completes the source's identity, with the files that the command's node lacks.
    """
    if source.identity and source.identity.missing:
        pinning.complete(source.identity, _weights_on(nodes, source))
    if not (why := _why_no_access(source)):
        return
    here, check = ray.get_runtime_context().get_node_id(), ray.remote(_why_no_access).options
    calls = [check(num_cpus=0, **on_node(n.id)).remote(source) for n in nodes if n.id != here]
    with contextlib.suppress(ray.exceptions.RayError):
        if all(ray.get(calls, timeout=settings.stage_timeout)):
            raise ModelError(f"no node can load the model: {why}")


def _weights_on(nodes: Sequence[Node], source: ModelSource) -> dict[str, dict[str, Content]]:
    """By each node's address. A first reading takes long, so only a node's death ends the wait."""
    look, found = ray.remote(_own_weights).options, {}
    calls = {n: look(num_cpus=0, max_retries=0, **on_node(n)).remote(source) for n in _ids(nodes)}
    for node in nodes:
        while not ray.wait([calls[node.id]], timeout=1)[0]:
            if node.id not in _ids(all_nodes(use_gpus=False)):
                break
        with contextlib.suppress(ray.exceptions.RayError):
            if offer := ray.get(calls[node.id], timeout=1):
                found[node.address] = offer
    return found


def _ids(nodes: Sequence[Node]) -> list[str]:
    return [node.id for node in nodes]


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

    If they are all here, where the pipeline runs, any node can copy any of them.
    """
    own, shards = set(_own_rank_folders(source)), read_topology(source.folder())
    if shards and len(own) == sum(shards.degrees):
        return dict.fromkeys((node.id for node in nodes), own)
    look = ray.remote(_own_rank_folders).options
    calls = {node.id: look(num_cpus=0, **on_node(node.id)).remote(source) for node in nodes}
    done, late = ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout_s)
    for call in late:
        ray.cancel(call)
    found = {node_id: set[int]() for node_id in calls}
    for node_id, call in calls.items():
        with contextlib.suppress(ray.exceptions.RayError):
            found[node_id].update(ray.get(call) if call in done else ())
    return found


def _own_rank_folders(source: ModelSource) -> list[int]:
    return present_ranks(source.root) if pinning.has_same_shards(source) else []


def _limited(node: Node, real: Resources, settings: ClusterSettings) -> Node:
    memory, cores = real.memory_bytes, node.cores
    is_ours = is_private([node]) and not node.gpus
    if not is_ours or settings.replicas > 1:  # The node's owner may have set a limit.
        memory = min(memory, node.memory_bytes)
    if is_ours:  # Ray counts the machine's cores, even those we may not run on.
        cores = min(cores, real.cores)
    return replace(node, **real._replace(cores=cores, memory_bytes=memory)._asdict())


def _timed(nodes: list[Node], actors: list[Any], timeout_s: float) -> list[Node]:
    pairs = list(zip(nodes, actors, strict=True))
    _ask(nodes, [actor.prepare.remote(node.cores) for node, actor in pairs], _COMPILE_S)
    speeds = _ask(nodes, [actor.speed.remote() for actor in actors], _COMPILE_S)
    # Each node calls its neighbour in a ring, and is credited with the better of its two hops.
    calls = [a.link.remote(actors[i - 1], timeout_s) for i, a in enumerate(actors)]
    hops = _ask(nodes, calls, 2 * timeout_s, "reach its neighbour")
    links = [
        Link(min(a.latency_s, b.latency_s), max(a.bytes_per_s, b.bytes_per_s))
        for a, b in zip(hops, hops[1:] + hops[:1], strict=True)
    ]
    return [replace(n, speed=s, link=k) for n, s, k in zip(nodes, speeds, links, strict=True)]


def _ask(
    nodes: Sequence[Node], calls: list[Any], timeout_s: float, task: str = "be surveyed"
) -> list[Any]:
    deadline, answers = time.monotonic() + timeout_s, []
    for node, call in zip(nodes, calls, strict=True):
        try:
            answers.append(ray.get(call, timeout=max(0.1, deadline - time.monotonic())))
        except ray.exceptions.RayError as error:
            is_lasting = isinstance(error, ray.exceptions.RayTaskError) and not isinstance(
                error.cause, ray.exceptions.RayError
            )
            raise (PipelineError if is_lasting else SurveyError)(
                f"node {node.address} could not {task}: {failure(error)}. "
                "`stagecoach doctor` may say more"
            ) from error
    return answers

"""Find the nodes whose code has changed under them."""

from collections.abc import Sequence

import ray

from cluster.plan.nodes import Node
from cluster.runtime.nodes import survey, versions
from cluster.runtime.ray_env.calls import on_node


def upgraded(nodes: Sequence[Node], timeout_s: float) -> set[str]:
    """Their ids. If a node is slow to say, its workers will."""
    asked = [] if survey.is_private(nodes) else [node for node in nodes if node.slots]
    task = ray.remote(versions.have_changed).options
    calls = [task(num_cpus=0, **on_node(node.id)).remote() for node in asked]
    answers = zip(asked, survey.answers(calls, timeout_s), strict=True)
    return {node.id for node, answer in answers if answer is True}

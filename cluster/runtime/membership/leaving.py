"""Let the cluster's pipelines finish with this node before it ends."""

import time
from collections.abc import Callable

import ray

from cluster.errors import PipelineError
from cluster.runtime.membership.record import Membership, mark_unfinished
from cluster.runtime.ray_env import compat, departures
from cluster.runtime.ray_env.connect import connected

_POLL_S = 0.5
_ENDING = "waiting for servers and jobs to end, which `--force` does not"
_FORCE = "The node stays: `stagecoach down --force` ends it anyway"


def leave(member: Membership, timeout_s: float, report: Callable[[str], None]) -> None:
    """Layers move off a node. The head runs the servers, so they finish their requests and end."""
    with connected(member.head):
        here = ray.get_runtime_context().get_node_id()
        who = departures.EVERYONE if member.is_head else here
        deadline = time.monotonic() + timeout_s
        departures.announce(who)
        try:
            while _is_needed(None if member.is_head else here):
                report(_ENDING if member.is_head else "moving layers away")
                if why := departures.objection(who):
                    raise PipelineError(f"{why}. {_FORCE}")
                if time.monotonic() > deadline:
                    raise PipelineError(f"a pipeline still runs after {timeout_s:g} s. {_FORCE}")
                time.sleep(_POLL_S)
        except BaseException:
            departures.withdraw(who)
            raise
        mark_unfinished()  # From here on, the next command would end the node.
        departures.confirm(who)


def _is_needed(node_id: str | None) -> bool:
    return any(
        actor["State"] != "DEAD"
        and actor["ActorClassName"] in ("StageWorker", "Owner")
        and node_id in (None, actor["Address"]["NodeID"])
        for actor in compat.actor_table()
    )

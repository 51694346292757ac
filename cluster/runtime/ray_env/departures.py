"""The nodes that `stagecoach down` is about to end. Ray's own drain cannot be taken back.

Until it is confirmed, a mark counts only while the command that made it runs. So a command that
is killed leaves none.
"""

from collections.abc import Iterable

import ray

from cluster.runtime.ray_env import compat

EVERYONE = "all"  # The head is leaving.
_MARKS, _MAKERS = "stagecoach-departures", "stagecoach-departure-jobs"


def announce(node_id: str) -> None:
    compat.kv_put(node_id, ray.get_runtime_context().get_job_id(), namespace=_MAKERS)
    compat.kv_put(node_id, "", namespace=_MARKS)


def confirm(node_id: str) -> None:
    """The mark now lasts as long as the node."""
    compat.kv_delete(node_id, namespace=_MAKERS)


def withdraw(node_id: str) -> None:
    compat.kv_delete(node_id, namespace=_MARKS)


def announced() -> set[str]:
    marked = [key.decode() for key in compat.kv_list("", namespace=_MARKS)]
    makers = {node_id: compat.kv_get(node_id, namespace=_MAKERS) for node_id in marked}
    ended = compat.ended_jobs() if any(makers.values()) else set()
    return {node_id for node_id, job in makers.items() if not job or job.decode() not in ended}


def object_to(node_ids: Iterable[str], why: str) -> None:
    for node_id in announced().intersection(node_ids):
        compat.kv_put(node_id, why, namespace=_MARKS)


def objection(node_id: str) -> str:
    """Why a pipeline cannot do without the node, if one has said so."""
    return (compat.kv_get(node_id, namespace=_MARKS) or b"").decode()

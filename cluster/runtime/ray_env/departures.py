"""The nodes that `stagecoach down` is about to end. Ray's own drain cannot be taken back."""

from collections.abc import Iterable

from cluster.runtime.ray_env import compat

EVERYONE = "all"  # The head is leaving.
_NAMESPACE = "stagecoach-departures"


def announce(node_id: str) -> None:
    compat.kv_put(node_id, "", namespace=_NAMESPACE)


def withdraw(node_id: str) -> None:
    compat.kv_delete(node_id, namespace=_NAMESPACE)


def announced() -> set[str]:
    return {key.decode() for key in compat.kv_list("", namespace=_NAMESPACE)}


def object_to(node_ids: Iterable[str], why: str) -> None:
    for node_id in announced().intersection(node_ids):
        compat.kv_put(node_id, why, namespace=_NAMESPACE)


def objection(node_id: str) -> str:
    """Why a pipeline cannot do without the node, if one has said so."""
    return (compat.kv_get(node_id, namespace=_NAMESPACE) or b"").decode()

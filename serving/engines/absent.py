"""What `/v1/pipeline` says of a replica that has no engine."""

from cluster.config import PipelineSettings
from cluster.engine_status import Description

_WHY = "there is no engine"


def absent_description(
    settings: PipelineSettings, replica: int, max_model_len: int, last: Description | None
) -> Description:
    return {
        "state": "",
        "detail": "",
        "model": settings.model.name,
        "replica": replica,
        "replicas": settings.cluster.replicas,
        "stages": [],
        "nodes": [],
        "spares": [],
        "idle_nodes": [],
        "resident_bytes": 0,
        "drained": [],
        "max_model_len": max_model_len,
        "kv_cache_tokens": 0,
        "kv_used_tokens": 0,
        "kv_mirror": {
            "is_on": False,
            "detail": _WHY,
            "running_tokens": 0,
            "covered_tokens": 0,
            "pending_tokens": 0,
            "processes": [],
        },
        "cover": {
            "is_on": False,
            "detail": _WHY,
            "copied_bytes": 0,
            "pending_bytes": 0,
            "losses": [],
        },
        "degraded": None,
        "requests_running": 0,
        "requests_waiting": 0,
        "preemptions": 0,
        "prefix_cache_queries": 0,
        "prefix_cache_hits": 0,
        "draft": None,
        "steps": 0,
        "recoveries": 0,
        "moves": 0,
        "events": last["events"] if last else [],
    }

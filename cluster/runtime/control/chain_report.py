"""A chain's stages and mirrors, as `/v1/pipeline` gives them."""

from typing import Any

from cluster.engine.scheduler import Scheduler
from cluster.engine_status import MirrorDescription
from cluster.runtime.control.copies import Copies
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import ProcessHandle
from cluster.runtime.stats import StepStats
from cluster.runtime.worker.mirror_store import MirrorStore


def describe_stages(chain: Chain, stats: StepStats, is_starting: bool) -> list[dict[str, Any]]:
    stages: list[dict[str, Any]] = chain.plan.describe()
    for position, entry in enumerate(stages):
        workers = [rank.worker for rank in chain.ranks_of(chain.plan.ranges[position].stage)]
        entry["pids"] = [worker.pid for worker in workers if worker.pid]
        entry["is_lost"] = any(worker.loss for worker in workers)
        entry["interface"] = workers[0].info and workers[0].info.interface
        entry["link"] = chain.links[position - 1] if position else None
        entry["link_bytes"] = stats.link_bytes[position]
        entry["busy_s"] = round(stats.busy_s.get(position, 0.0), 6)
        if is_starting:
            entry["progress"] = workers[0].heartbeat.progress._asdict()
    return stages


def describe_mirror(
    chain: Chain | None, copies: Copies | None, scheduler: Scheduler
) -> MirrorDescription:
    covered, pending = copies.progress(MirrorStore) if copies else (0, 0)
    return {
        "is_on": bool(chain and not chain.plan.why_no_mirror),
        "detail": chain.plan.why_no_mirror if chain else "",
        "running_tokens": sum(request.sent for request in scheduler.running),
        "covered_tokens": covered,
        "pending_tokens": pending,
        "processes": [
            describe_process(host) | {"resident_bytes": host.heartbeat.resident_bytes}
            for host in (copies.hosts(MirrorStore) if copies else ())
        ],
    }


def describe_process(process: ProcessHandle) -> dict[str, str | int | None]:
    return {"node_id": process.node_id, "address": process.node.address, "pid": process.pid}

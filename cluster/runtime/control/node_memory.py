"""Lower a node's memory by what other programs have taken since it was surveyed."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

from cluster.plan.nodes import Node
from cluster.runtime.executor.worker_handle import ProcessHandle, WorkerHandle
from cluster.runtime.transport.calls import FreeMemory
from cluster.runtime.transport.peer import WorkerError

_ANSWER_S = 1
_STEPS = 20  # A smaller change is within what every plan leaves free.


async def as_now(
    nodes: Sequence[Node],
    workers: Sequence[WorkerHandle],
    stores: Sequence[ProcessHandle],
    draft_bytes: int,
) -> list[Node]:
    """What our own processes hold is free to plan with."""

    async def lowered(node: Node) -> Node:
        own = [worker for worker in workers if worker.node_id == node.id and worker.info]
        if node.gpus or not own:
            return node
        try:
            async with asyncio.timeout(_ANSWER_S):
                room = await own[0].client.call(FreeMemory()) + draft_bytes
        except (TimeoutError, WorkerError):
            return node
        room += sum(p.heartbeat.resident_bytes for p in (*own, *stores) if p.node_id == node.id)
        steps = min(_STEPS, math.ceil(_STEPS * room / max(1, node.memory_bytes)))
        return replace(node, memory_bytes=node.memory_bytes * steps // _STEPS)

    return await asyncio.gather(*map(lowered, nodes))

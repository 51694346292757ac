"""Give up a frozen process that a recovery or a move can do without, long before `stage_timeout`.

A large transfer can delay heartbeats that share its link, so a process counts as frozen only
while no KV arrives either.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator

from cluster.runtime.executor.worker_handle import ProcessHandle, WorkerHandle
from cluster.runtime.transport.calls import AskHeartbeat
from cluster.runtime.transport.peer import WorkerError

# Ticks are counted, not seconds, so that a stall here is not blamed on the helper.
_TICK_S, _TICKS_TO_DOUBT, _QUIET_TICKS = 0.25, 2, 4
Activity = Callable[[], Awaitable[object]]  # Its answer changes while a wait is not in vain.


async def check(helpers: Collection[ProcessHandle], activity: Activity | None = None) -> None:
    """Returns once each has answered, or has been lost."""
    await asyncio.gather(*(_check(helper, activity) for helper in helpers if helper.info))


@contextlib.contextmanager
def watching(
    helpers: Collection[ProcessHandle], activity: Activity, patience: int = 1
) -> Iterator[None]:
    async def watch(helper: ProcessHandle) -> None:
        while not helper.loss:
            await _check(helper, activity, patience)
            await asyncio.sleep(_TICK_S)

    tasks = [asyncio.create_task(watch(helper)) for helper in helpers if helper.info]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def kv_moved_by(workers: Collection[WorkerHandle]) -> int | None:
    with contextlib.suppress(WorkerError):
        beats = await asyncio.gather(*(worker.client.call(AskHeartbeat(0)) for worker in workers))
        return sum(beat.kv_moved_bytes for beat in beats)
    return None


async def _check(helper: ProcessHandle, activity: Activity | None, patience: int = 1) -> None:
    answer = asyncio.create_task(helper.check())
    try:
        for _ in range(_TICKS_TO_DOUBT):
            await asyncio.wait([answer], timeout=_TICK_S)
        before: object = object()
        quiet_ticks = 0
        while not answer.done():
            now = await activity() if activity else None
            before, quiet_ticks = now, quiet_ticks + 1 if now == before else 0
            if quiet_ticks >= patience * _QUIET_TICKS and not answer.done():
                helper.lose("it stopped answering while it was needed")
            await asyncio.wait([answer], timeout=_TICK_S)
    finally:
        answer.cancel()

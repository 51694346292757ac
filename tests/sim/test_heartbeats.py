"""How long a silent worker is waited for."""

import asyncio
from types import SimpleNamespace

from cluster.config import load_settings
from cluster.runtime.executor.worker_pool import WorkerHandle


def test_the_longer_wait_for_a_start_ends_as_soon_as_the_worker_is_prepared():
    async def verdict():
        worker, said = WorkerHandle.__new__(WorkerHandle), []
        worker._settings = load_settings("m", stage_timeout=0.1, node_wait=3)
        worker.actor = SimpleNamespace(heartbeat=SimpleNamespace(remote=lambda _: asyncio.Future()))
        worker.facts, worker.lose = {}, said.append
        asyncio.get_running_loop().call_soon(worker.facts.update, {"pid": 1})
        await worker._watch()
        return said

    assert asyncio.run(verdict()) == ["it has not answered for 0.1 s"]

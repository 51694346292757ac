"""Where NCCL is used, since it cannot be encrypted."""

from itertools import pairwise

import pytest

from cluster.runtime.transport import tls
from tests.sim.test_cover import Members
from tests.sim.test_scenarios import in_virtual_time


@pytest.mark.parametrize(
    ("has_tls", "link", "crosses"),
    [(False, "auto", True), (True, "auto", False), (True, "collective", True)],
)
def test_under_tls_it_leaves_a_machine_only_when_named(monkeypatch, has_tls, link, crosses):
    @in_virtual_time
    async def start():
        world = Members()
        for gpus in 2, 1:
            world.add(memory_gb=8, gpus=gpus)
        await world.serve(stages=3, link=link, cover="off")
        for before, stage in pairwise(world.pipeline.describe()["stages"]):
            is_local = before["address"] == stage["address"]
            by_nccl[is_local] = stage["link"] == "nccl"
        world.pipeline.close()

    monkeypatch.setattr(tls, "of_ray", lambda: has_tls)
    by_nccl = {}  # By whether the link stays on one machine.
    start()
    assert by_nccl == {True: True, False: crosses}

"""The account of what each memory holds, with a kind of device that the planner has never seen."""

from dataclasses import replace

import pytest

from cluster.config import load_settings
from cluster.errors import CapacityError
from cluster.messages import AttentionShape
from cluster.plan import devices
from cluster.plan.choosing.mirror import MIRROR_PROCESS_BYTES
from cluster.plan.description import LayerDescription
from cluster.plan.memory import Account, Holding
from cluster.plan.nodes import GB, USABLE_MEMORY
from cluster.plan.running.move_memory import fits_beside
from tests.unit.test_planner import model_of, node, plan, split

MODEL = model_of([5 * 10**8] * 12, head=1)  # 1 GB a layer.


class Offloading(devices.Device):
    """A GPU that keeps nine tenths of its weights in its host's memory."""

    def holdings(self, load):
        away, none = load.weight_bytes * 9 // 10, 0 * load.weight_bytes
        rest = super().holdings(load._replace(weight_bytes=load.weight_bytes - away))
        return [*rest, Holding((self.node.host,) * self.ranks, away, (none, none))]

    @property
    def kind(self):
        return super().kind, self.node.memory_bytes


@pytest.fixture
def offloading(monkeypatch):
    monkeypatch.setattr(devices, "Device", Offloading)


def cards(*host_gb):
    return [node(f"n{i}", 4, gpus=1, host_gb=size) for i, size in enumerate(host_gb)]


def test_a_model_fits_once_a_device_places_weights_on_its_host(request):
    with pytest.raises(CapacityError, match="does not fit"):
        plan(MODEL, cards(40))
    request.getfixturevalue("offloading")
    [stage] = plan(MODEL, cards(40)).stages
    assert stage.device.is_gpu and stage.load.weight_bytes > 12 * GB
    with pytest.raises(CapacityError, match="does not fit"):
        plan(MODEL, cards(20))  # A plan may fill half of it, and 10.8 GB are needed.


def test_the_cuts_follow_the_room_in_every_memory(offloading):
    assert dict(split(plan(MODEL, cards(40, 40), stages=2))) == {"n0": 6, "n1": 6}
    assert dict(split(plan(MODEL, cards(40, 6), stages=2))) == {"n0": 9, "n1": 3}


def test_a_mirror_gets_only_what_the_weights_leave_of_a_host(offloading):
    roomy, tight = (plan(MODEL, cards(size, size), stages=2, kv_mirror="on") for size in (40, 11))
    assert tight.kv_blocks < roomy.kv_blocks
    account = Account(tight.pools, tight.holdings)
    for stage in tight.stages:
        assert 0 <= account.left(stage.device.node.host, tight.kv_tokens) < GB / 1000


@pytest.mark.parametrize(("host_gb", "fits"), [(22, True), (21, False)])
def test_a_move_counts_what_a_host_gains(offloading, host_gb, fits):
    nodes = [replace(card, gpu_memory_bytes=9 * GB) for card in cards(host_gb, host_gb)]
    old, new = (
        plan(MODEL, nodes, layers=[6, 6], nodes=order, kv_mirror="off")
        for order in (["n0", "n1"], ["n1", "n0"])
    )
    swapped = {(0, 0): 1, (1, 0): 0}  # So each host holds 10.8 GB for a while.
    assert fits_beside(MODEL, load_settings("m"), old, new, swapped, 1, 1) == fits


def test_stages_that_keep_only_windows_do_not_each_lend_a_mirror_the_same_room():
    layer = LayerDescription(10**8, AttentionShape(8, 2, 64, 0.125, window=128))
    model, machine = replace(MODEL, layers=(layer,) * 10), node("a", 3.7, cores=2)
    result = plan(model, [machine], stages=2, spares=0)
    used = MIRROR_PROCESS_BYTES + sum(
        devices.WORKER_BYTES + stage["weight_bytes"] + stage["kv_bytes"] + stage["mirror_bytes"]
        for stage in result.describe()
    )
    assert not result.why_no_mirror and used <= USABLE_MEMORY * machine.memory_bytes

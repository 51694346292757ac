"""Where mirrors go, what they take, and when there is none."""

import random
from collections import Counter

import pytest

from cluster.errors import CapacityError
from cluster.plan.devices import WORKER_BYTES
from cluster.plan.nodes import GB, USABLE_MEMORY, Link
from tests.unit.test_planner import model_of, node, plan

MODEL = model_of([10**8] * 12)  # 2.4 GB.


def test_each_mirror_is_on_another_node_if_there_is_one_and_fits_there():
    draw, outcomes = random.Random(0), Counter()
    for _ in range(200):
        count = draw.randint(1, 4)
        nodes = [node(f"n{i}", 0.56 + draw.uniform(2.75, 3.4) / count) for i in range(count)]
        try:
            result = plan(MODEL, nodes, spares=0, stages=count, max_model_len=512)
        except CapacityError:
            continue
        used = Counter()
        for index, stage in enumerate(result.stages):
            own = stage.device.node.id
            used[own] += WORKER_BYTES + stage.load.weight_bytes + result.kv_bytes(index)
            if stage.mirror:
                assert (stage.mirror.id == own) == (count == 1)
                used[stage.mirror.id] += result.describe()[index]["mirror_bytes"]
        assert all(used[n.id] <= USABLE_MEMORY * n.memory_bytes for n in nodes)
        assert result.kv_blocks >= result.least_blocks
        outcomes[bool(result.why_no_mirror)] += 1
    assert min(outcomes[True], outcomes[False]) > 10, outcomes


def test_a_slow_link_turns_auto_off_but_not_on():
    nodes = [node(name, link=Link(0.001, 1e5)) for name in "ab"]
    assert "link of node" in plan(MODEL, nodes, stages=2).why_no_mirror
    assert not plan(MODEL, nodes, stages=2, kv_mirror="on").why_no_mirror


def test_only_on_shrinks_a_gpus_pool_to_what_the_host_can_hold_or_refuses():
    def gpus(host_gb):
        return [node(name, 24, gpus=1, host_gb=host_gb) for name in "ab"]

    roomy, auto = (plan(MODEL, gpus(size), stages=2) for size in (64, 0.1))
    assert not roomy.why_no_mirror and "has memory to mirror" in auto.why_no_mirror
    forced = plan(MODEL, gpus(0.1), stages=2, kv_mirror="on")
    assert forced.kv_blocks < auto.kv_blocks == roomy.kv_blocks
    assert max(entry["mirror_bytes"] for entry in forced.describe()) <= 0.05 * GB
    with pytest.raises(CapacityError, match=r"kv_mirror is on, but node . has memory to mirror"):
        plan(MODEL, gpus(0.001), stages=2, kv_mirror="on")

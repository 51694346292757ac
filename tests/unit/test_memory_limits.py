"""A plan stays under the limit at which Ray kills workers."""

import random
from types import SimpleNamespace

import psutil
import pytest

from cluster.plan.nodes import GB, USABLE_MEMORY
from cluster.runtime.nodes import cgroups
from cluster.runtime.nodes.probe import cpu_resources
from cluster.runtime.ray_env import compat

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="Ray watches memory only on Linux")


@pytest.fixture
def planned_gb(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    (tmp_path / "own").write_text("0::/\n")

    def planned(total, free, group=None, limit="memory.max", **ray):
        """`group` is a limit and what is free under it."""
        machine = SimpleNamespace(total=int(total * GB), available=int(free * GB))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
        monkeypatch.setattr("os.environ", {f"RAY_{k}": str(v) for k, v in ray.items()})
        most, left = (int(gb * GB) for gb in group or (0, 0))
        (tmp_path / limit).write_text(str(most) if group else "max")
        (tmp_path / "memory.current").write_text(str(most - left))
        return USABLE_MEMORY * cpu_resources().memory_bytes / GB

    return planned


def test_a_plan_never_reaches_rays_limit_and_gives_up_little_for_that(planned_gb):
    for seed in range(300):
        draw = random.Random(seed)
        total, threshold = draw.uniform(4, 500), draw.choice([None, 0.8, 0.99])
        free = draw.uniform(0, total)
        given = {"memory_usage_threshold": threshold} if threshold else {}
        room = max(0, free - total * (1 - (threshold or 0.95)))
        in_a_container = planned_gb(2000, 1000, (total, free), **given)
        for planned in planned_gb(total, free, **given), in_a_container:
            assert 0.89 * room <= planned <= 0.96 * room


def test_a_container_is_not_charged_for_its_hosts_margin(planned_gb):
    assert planned_gb(1000, 40, (8, 8)) == pytest.approx(7.2)


def test_a_limit_that_throttles_counts_too(planned_gb):
    assert planned_gb(64, 60, (10, 8), "memory.high") == pytest.approx(7.2)


@pytest.mark.parametrize("given", [{"memory_monitor_refresh_ms": 0}, {"min_memory_free_bytes": 9}])
def test_nothing_is_given_up_where_ray_keeps_nothing_free(planned_gb, given):
    assert planned_gb(100, 20, **given) == pytest.approx(18)


def test_our_own_ray_leaves_a_plan_its_usual_share(planned_gb, monkeypatch):
    planned_gb(100, 20)
    assert planned_gb(100, 20, memory_usage_threshold=compat.own_memory_threshold()) > 17.99
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.7")
    assert compat.own_memory_threshold() == 0.7

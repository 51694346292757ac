"""Limits and folders of the machine: control groups, logs and the kernel cache."""

import math
import os

import pytest

from cluster.errors import ConfigError
from cluster.runtime.nodes import cgroups
from cluster.runtime.ray_env.run_folder import KEPT_RUNS, run_folder
from cluster.scratch import scratch_folder

VERSION_2 = {
    "own": "0::/jobs/7/step",
    "jobs/memory.max": "1000",
    "jobs/memory.current": "900",
    "jobs/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
    "jobs/cpu.max": "250000 100000",
    "jobs/7/step/memory.max": "800",
    "jobs/7/step/memory.current": "10",
    "jobs/7/step/cpu.max": "max 100000",
    "jobs/7/memory.max": "max",
    "jobs/7/memory.current": "10",
}
# As in a container that shows the host's path, but has its own group at the root.
VERSION_1 = {
    "own": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "700",
    "memory/memory.stat": "total_inactive_file 100",
    "cpu,cpuacct/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "limits"), [(VERSION_2, (400, 3)), (VERSION_1, (400, 3)), ({}, (math.inf, math.inf))]
)
def test_the_tightest_limit_of_any_enclosing_group_counts(tmp_path, monkeypatch, files, limits):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    assert (cgroups.free_memory(), cgroups.cores()) == limits


def test_only_running_and_recent_runs_keep_their_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    ended = []
    with run_folder() as running:
        os.utime(running, (0, 0))
        for when in range(1, 7):
            with run_folder() as folder:
                ended.append(folder)
            os.utime(folder, (when, when))
        assert set(running.parent.glob("run-*")) == {running, *ended[-KEPT_RUNS:]}


@pytest.mark.parametrize("trap", ["a link", "open to all"])
def test_a_scratch_folder_that_others_could_write_is_refused(tmp_path, trap):
    folder = scratch_folder(str(tmp_path))
    if trap == "a link":
        folder.rmdir()
        folder.symlink_to(tmp_path)
    else:
        folder.chmod(0o777)
    with pytest.raises(ConfigError, match="not this user's own"):
        scratch_folder(str(tmp_path))

"""A job's batch output outlives the folders that Ray and its private home lose."""

import os

from cluster.runtime.ray_env.local import quiet_environment
from serving.batch.keeping import kept


def test_on_our_own_ray_it_is_kept_in_the_user_s_home(tmp_path, monkeypatch):
    copy, private = tmp_path / "working_dir_files/_ray_pkg_1", tmp_path / "private"
    copy.mkdir(parents=True)
    private.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    for name, value in quiet_environment(private).items():
        monkeypatch.setenv(name, value)
    assert os.environ["HOME"] == str(private)
    expected = tmp_path / "user/.local/share/stagecoach/batch/_ray_pkg_1/out.jsonl"
    assert kept(copy / "out.jsonl") == expected

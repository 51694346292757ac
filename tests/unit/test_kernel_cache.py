"""A compiled kernel that was damaged on disk is compiled again."""

import pytest

from cluster.kernels.cpu.base import jit
from tests.support.damage import damage


def successor(number):
    return number + 1


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, monkeypatch, pattern):
    def hits():
        kernel = jit.kernel()(successor)
        assert kernel(1) == 2
        return sum(kernel.stats.cache_hits.values())

    monkeypatch.setattr(jit, "cache_folder", lambda: tmp_path)
    assert [hits(), hits()] == [0, 1]
    for seed in 0, 3:
        damage(next(tmp_path.glob(pattern)), seed)
        assert [hits(), hits()] == [0, 1]

"""Fixtures that several test files share."""

import gc
import os
import tempfile

import pytest

os.environ.pop("RAY_ADDRESS", None)  # No test may join a cluster that it did not start.
_NO_STATE = tempfile.TemporaryDirectory()  # Nor one that `stagecoach up` started.
os.environ["XDG_STATE_HOME"] = _NO_STATE.name
os.environ["OMP_WAIT_POLICY"] = "passive"  # Spinning threads would hold up the other test workers.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Or those would starve Ray's actors.)
gc.set_threshold(100_000)  # Imports go a fifth quicker.

# Longest first, so that the workers end together.
LONG_GROUPS = [
    "cluster",
    "test_membership",
    "test_heads",
    "test_splits",
    "test_faults",
    "clients",
    "test_commands",
    "test_http",
    "test_lifecycle",
]


def _group(item):
    """Tests that share a server must share a worker."""
    folder = item.path.parent.name
    return folder if folder in ("clients", "cluster") else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    rank = {name: index for index, name in enumerate(LONG_GROUPS)}
    items.sort(key=lambda item: rank.get(_group(item), len(rank)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A Llama of four layers with tied embeddings, whose tokenizer adds BOS."""
    import torch

    from tests.support import tiny

    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_model(folder, dtype=torch.bfloat16, tie_word_embeddings=True)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def shared_ray():
    from cluster.runtime.ray_env.compat import PATIENT_SERVE
    from cluster.runtime.ray_env.connect import connected, preparing

    with preparing("local", PATIENT_SERVE), connected("local"):
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache folder, but for the kernels."""
    from cluster.disk import caches

    usual, root = caches.folder, tmp_path / "own cache"
    monkeypatch.setattr(caches, "folder", lambda kind: root / kind if kind else usual(kind))
    return root

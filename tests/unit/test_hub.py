"""Downloads, against a local stand-in for the Hub."""

import json
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from cluster.checkpoint import download
from cluster.checkpoint.source import ModelSource
from cluster.errors import ModelError
from cluster.model.stage import Stage
from tests.support import tiny
from tests.support.live import wait_until
from tests.support.stand_in_hub import REPO, Hub

FILE = "model.safetensors"


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    root = tmp_path_factory.mktemp("revisions")
    (root / "pickled").mkdir()
    (root / "pickled" / "config.json").write_text("{}")
    (root / "pickled" / "pytorch_model.bin").write_text("never opened")
    return {
        "main": tiny.save_model(root / "main", "mixtral", shard_size="150KB"),
        "single": tiny.save_model(root / "single"),
        "pickled": root / "pickled",
    }


@pytest.fixture
def hub(revisions, tmp_path, monkeypatch):
    with Hub(revisions) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub
        hub.shutdown()


@pytest.mark.parametrize(
    ("layers", "prefixes"),
    [
        ((0, 1), ("model.embed_tokens.", "model.layers.0.")),
        ((1, 3), ("model.layers.1.", "model.layers.2.")),
        ((3, 4), ("model.layers.3.", "model.norm.", "lm_head.")),
    ],
)
def test_a_stage_fetches_no_file_that_it_does_not_need(hub, revisions, layers, prefixes):
    files = json.loads(Path(revisions["main"], f"{FILE}.index.json").read_text())["weight_map"]
    needed, reports = {file for name, file in files.items() if name.startswith(prefixes)}, []
    Stage(ModelSource.find(REPO), [layers], on_progress=lambda *report: reports.append(report))
    assert sorted(name for name, _ in hub.sent if name.endswith(".safetensors")) == sorted(needed)
    assert needed < set(files.values())
    finished = {what for what, done, total in reports if done == total}
    assert finished >= {f"downloading {name}" for name in needed}


def test_looking_for_files_again_leaves_no_thread_behind(hub):
    """A stage does this at every move and recovery."""
    source = ModelSource.find(REPO, "single")
    source.fetch(FILE)
    before = set(threading.enumerate())
    for _ in range(3):
        source.folder()
    wait_until(lambda: set(threading.enumerate()) <= before, 20)


def interrupt(source, monkeypatch, kept):
    """Leave what a process leaves that was stopped after `kept`."""

    def stopped(url, file, **_):
        file.write(kept)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(download, "http_get", stopped)
        source.fetch(FILE)


def test_an_interrupted_download_carries_on(hub, revisions, monkeypatch):
    source, whole = ModelSource.find(REPO, "single"), Path(revisions["single"], FILE).read_bytes()
    interrupt(source, monkeypatch, whole[:1000])
    assert source.fetch(FILE).read_bytes() == whole
    assert [first for name, first in hub.sent if name == FILE] == [1000]


def test_a_damaged_first_part_is_noticed_and_dropped(hub, revisions, monkeypatch):
    source = ModelSource.find(REPO, "single")
    interrupt(source, monkeypatch, bytes(1000))
    with pytest.raises(ModelError, match="arrived damaged"):
        source.fetch(FILE)
    assert source.fetch(FILE).read_bytes() == Path(revisions["single"], FILE).read_bytes()


def test_a_revision_is_pinned_to_its_commit(hub, revisions):
    assert ModelSource.find(REPO, "single").commit == hub.commits["single"]
    with pytest.raises(ModelError, match="no such revision"):
        ModelSource.find(REPO, "nightly")
    with pytest.raises(ModelError, match="is a folder, so it has no revision"):
        ModelSource.find(revisions["main"], "single")


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(ModelError, match=r"gated .* HF_TOKEN"):
        ModelSource.find(REPO, "single")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert ModelSource.find(REPO, "single").fetch(FILE).is_file()


def test_offline_mode_serves_what_is_cached_and_names_what_is_not(hub, monkeypatch):
    loaded = Stage(ModelSource.find(REPO), [(0, 1)]).weight_bytes
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    requests = hub.requests
    assert Stage(ModelSource.find(REPO), [(0, 1)]).weight_bytes == loaded
    with pytest.raises(ModelError, match=r"cannot get model-.* HF_HUB_OFFLINE"):
        Stage(ModelSource.find(REPO), [(3, 4)])
    assert hub.requests == requests


def test_pickled_weights_are_refused_without_being_fetched(hub):
    with pytest.raises(ModelError, match="only pickle files"):
        ModelSource.find(REPO, "pickled").check_access()
    assert hub.sent == [("config.json", 0)]

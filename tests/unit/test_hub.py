"""Downloads, against a local stand-in for the Hub."""

import contextlib
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from cluster.checkpoint import download
from cluster.checkpoint.source import ModelSource
from cluster.errors import ModelError
from cluster.model.stage import Stage
from tests.support import tiny
from tests.support.live import wait_until
from tests.support.stand_in_hub import REPO, serving_as_the_hub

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
    with serving_as_the_hub(revisions, tmp_path, monkeypatch) as hub:
        yield hub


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


@pytest.mark.parametrize("outage", [("GET", FILE), ("GET", "config.json"), ("GET", "/single")])
def test_a_passing_error_of_the_hub_is_retried(hub, revisions, outage):
    hub.outages.append(outage)
    fetched = ModelSource.find(REPO, "single").fetch(FILE)
    assert fetched.read_bytes() == Path(revisions["single"], FILE).read_bytes() and not hub.outages


def test_a_file_that_has_xet_is_left_to_the_hubs_client(hub, monkeypatch):
    source, usual = ModelSource.find(REPO, "single"), download.huggingface_hub.get_hf_file_metadata

    def with_xet(*args, **options):
        return replace(usual(*args, **options), xet_file_data="some")

    monkeypatch.setattr(download.huggingface_hub, "get_hf_file_metadata", with_xet)
    monkeypatch.setattr(download, "is_xet_available", lambda: True)
    monkeypatch.setattr(download, "http_get", lambda *_, **__: pytest.fail("it used plain HTTP"))
    assert source.fetch(FILE).is_file()


def test_two_nodes_share_a_cache_whose_locks_do_not_hold(hub, revisions, monkeypatch):
    source, whole = ModelSource.find(REPO, "single"), Path(revisions["single"], FILE).read_bytes()
    usual = download.http_get

    def overtaken(url, file, **_):
        file.write(whole[:1000])
        file.flush()
        monkeypatch.setattr(download, "http_get", usual)
        assert source.fetch(FILE).read_bytes() == whole
        file.write(whole[1000:])

    monkeypatch.setattr(download, "WeakFileLock", contextlib.nullcontext)
    monkeypatch.setattr(download, "http_get", overtaken)
    assert source.fetch(FILE).read_bytes() == whole


def test_further_chat_templates_are_fetched_and_other_folders_are_not(hub, revisions, tmp_path):
    hub.folders[hub.commits["single"]] = copy = shutil.copytree(revisions["single"], tmp_path / "m")
    names = "additional_chat_templates/tool_use.jinja", "onnx/config.json"
    for name in names:
        (copy / name).parent.mkdir()
        (copy / name).write_text(name)
    folder = ModelSource.find(REPO, "single").folder()
    assert [(folder / name).exists() for name in names] == [True, False]


def test_weights_in_several_files_need_their_index(hub, revisions, tmp_path):
    hub.folders[hub.commits["main"]] = copy = shutil.copytree(revisions["main"], tmp_path / "m")
    (copy / f"{FILE}.index.json").unlink()
    with pytest.raises(ModelError, match=f"but no {FILE}.index.json"):
        ModelSource.find(str(copy))
    with pytest.raises(ModelError, match=f"but no {FILE}.index.json"):
        Stage(ModelSource.find(REPO), [(0, 1)])

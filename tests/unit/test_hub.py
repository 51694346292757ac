"""Downloads, against a local stand-in for the Hub."""

import contextlib
import json
import shutil
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import pytest
from huggingface_hub import constants

from cluster.checkpoint import download
from cluster.checkpoint.files import Files
from cluster.checkpoint.pinning import identity_of, pinned
from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.disk import digests, memo
from cluster.errors import ModelError
from cluster.runtime.model_info import inspect_model
from tests.parity.gguf.samples import sample
from tests.support import tiny
from tests.support.damage import flip_a_bit
from tests.support.in_process import stage_of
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
    stage_of(REPO, [layers], on_progress=lambda *report: reports.append(report))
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
    loaded = stage_of(REPO, [(0, 1)]).weight_bytes
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    requests = hub.requests
    assert stage_of(REPO, [(0, 1)]).weight_bytes == loaded
    with pytest.raises(ModelError, match=r"cannot get model-.* HF_HUB_OFFLINE"):
        stage_of(REPO, [(3, 4)])
    assert hub.requests == requests


@pytest.fixture
def snapshot(hub, revisions, tmp_path):
    """All of a repository that has more files than a model needs, in the cache."""
    hub.folders[hub.commits["single"]] = copy = shutil.copytree(revisions["single"], tmp_path / "m")
    tiny.byte_tokenizer().save_pretrained(copy)
    for name in "all_results.json", "merges.txt", "vocab.json", "tiny-Q8_0.gguf":
        (copy / name).write_text("{}")
    source = ModelSource.find(REPO, "single")
    source.fetch("tiny-Q8_0.gguf")
    return source.fetch(FILE).parent


def test_offline_mode_serves_a_snapshot_that_lacks_only_what_is_not_read(snapshot, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in "all_results.json", "merges.txt", "vocab.json":
        (snapshot / name).unlink()
    source = pinned(ModelSource.find(REPO, "single"))
    source.check_access()
    assert source.folder() == snapshot and stage_of(source, [(0, 4)], warm=False).weight_bytes
    (snapshot / "config.json").unlink()
    assert ModelSource.find(f"{REPO}:Q8_0", "single").gguf == ("tiny-Q8_0.gguf",)


@pytest.mark.parametrize(
    "name",
    [FILE, "config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"],
)
def test_offline_mode_names_a_file_that_is_needed(snapshot, monkeypatch, name):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (snapshot / name).unlink()
    with pytest.raises(ModelError, match=f"cannot get {name} of {REPO}: .* HF_HUB_OFFLINE"):
        ModelSource.find(REPO, "single").check_access()


def test_weights_that_were_damaged_in_the_hubs_cache_are_fetched_again(snapshot, monkeypatch):
    source, whole = pinned(ModelSource.find(REPO, "single")), (snapshot / FILE).read_bytes()
    flip_a_bit(snapshot / FILE, -1)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=f"{FILE} was altered"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        Files(source, print).whole(FILE)
    assert Files(source, print).whole(FILE).path.read_bytes() == whole


def test_a_gguf_file_that_was_damaged_in_the_hubs_cache_gives_no_config(hub, tmp_path):
    hub.folders[hub.commits["main"]] = folder = tmp_path / "m"
    folder.mkdir()
    name = shutil.copy(sample("qwen3"), folder / "tiny-Q4_0.gguf").name
    settings = load_settings(f"{REPO}:Q4_0").pipeline
    source = inspect_model(settings).source
    path, key = source.fetch(name), b"rope.freq_base"
    flip_a_bit(path, path.read_bytes().index(key) + len(key) + 6)
    assert inspect_model(settings).source.identity == source.identity
    assert path.read_bytes() == sample("qwen3").read_bytes()


def test_weights_that_the_user_put_in_the_hubs_cache_are_refused_and_kept(snapshot):
    (snapshot / FILE).unlink()
    (snapshot / FILE).write_bytes(b"my own")
    with pytest.raises(ModelError, match=f"{FILE} was altered"):
        Files(pinned(ModelSource.find(REPO, "single")), print).whole(FILE)
    assert (snapshot / FILE).read_bytes() == b"my own"


@pytest.mark.usefixtures("own_cache")
def test_a_download_changes_no_identity_and_is_not_read_a_second_time(hub, monkeypatch):
    monkeypatch.setattr(memo, "LEAST_BYTES", 1)
    source = pinned(ModelSource.find(REPO, "single"))
    source.fetch(FILE)
    assert identity_of(ModelSource.find(REPO, "single")) == source.identity
    monkeypatch.setattr(digests, "of_file", None)
    assert Files(source, print).whole(FILE).stamp


@pytest.fixture
def slept(monkeypatch):
    usual, seconds = time.sleep, []
    monkeypatch.setattr(time, "sleep", lambda s: seconds.append(s) if s >= 1 else usual(s))
    return seconds


@pytest.mark.parametrize(
    ("method", "end", "headers"),
    [
        ("GET", "/single", {"RateLimit": '"api";r=0;t=280'}),
        ("HEAD", "/config.json", {"RateLimit": '"resolvers";r=0;t=280'}),
        ("GET", "/config.json", {"Retry-After": 280}),
        ("HEAD", FILE, {"Retry-After": 280}),
        ("GET", FILE, {"RateLimit": '"resolvers";r=0;t=280'}),
    ],
)
def test_a_rate_limit_is_waited_out_as_told_and_that_is_said(
    hub, slept, caplog, method, end, headers
):
    hub.limits += [(method, end, headers)] * 2
    said = []
    found = Files(ModelSource.find(REPO, "single"), lambda what, *_: said.append(what)).whole(FILE)
    assert found.path.is_file() and not hub.limits and set(slept) == {281}
    assert "the Hub limits requests: waiting 281 s, as it asks" in said + caplog.messages


def test_a_rate_limit_may_give_a_date_and_a_very_long_one_is_an_error(hub, slept):
    in_100_s = formatdate(time.time() + 100, usegmt=True)
    hub.limits += [("GET", "/single", {"Retry-After": after}) for after in (in_100_s, 86400)]
    with pytest.raises(ModelError, match="limits requests for another 86,401 s"):
        ModelSource.find(REPO, "single")
    assert len(slept) == 1 and 1 < slept[0] <= 101


@pytest.mark.parametrize("has_model", [True, False])
def test_a_repository_with_an_adapter_is_refused(hub, revisions, tmp_path, has_model):
    hub.folders[hub.commits["single"]] = folder = tmp_path / "m"
    shutil.copytree(revisions["single"], folder) if has_model else folder.mkdir()
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    (folder / "adapter_model.safetensors").write_text("never opened")
    words = "has an adapter beside its model" if has_model else "is an adapter for some/base"
    with pytest.raises(ModelError, match=words):
        ModelSource.find(REPO, "single")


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
        stage_of(REPO, [(0, 1)])

"""A model is known by its content, which is read once."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cluster.checkpoint import own_folders, pinning
from cluster.checkpoint.files import Files
from cluster.checkpoint.identity import INDEX_FILE, MODEL_FILE, Identity
from cluster.checkpoint.pinning import identity_of, pinned
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.config import load_settings
from cluster.disk import caches, digests, memo
from cluster.disk.memo import Content
from cluster.errors import ModelError
from cluster.runtime.model_info import inspect_model
from cluster.runtime.peer_files import loading
from tests.parity.gguf.samples import sample
from tests.support import tiny
from tests.support.damage import damage, flip_a_bit, overwrite

pytestmark = pytest.mark.usefixtures("own_cache")

NORM = "model.norm.weight"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch):
    """The size of each large file that is read whole. Here, a tiny model's weights are large."""
    usual, sizes = digests.of_file, []

    def counting(descriptor, *rest):
        sizes.extend(size for size in [os.fstat(descriptor).st_size] if size >= memo.LEAST_BYTES)
        return usual(descriptor, *rest)

    monkeypatch.setattr(memo, "LEAST_BYTES", 50_000)
    monkeypatch.setattr(digests, "of_file", counting)
    return sizes


def identity(path):
    return identity_of(ModelSource.find(str(path)))


@pytest.mark.parametrize("algorithm", ["xxh3", "sha256", "crc32"])
def test_a_change_to_any_byte_is_seen_at_the_same_size_and_time(tmp_path, monkeypatch, algorithm):
    monkeypatch.setattr(memo, "LEAST_BYTES", 1)
    monkeypatch.setattr(digests, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 8000)
    chance, size = random.Random(0), 50_500
    (path := tmp_path / "weights").write_bytes(chance.randbytes(size))
    seen = [memo.content_of(path, algorithm)[0]]
    for at in [0, 999, 1000, 7999, 8000, size - 1, *chance.sample(range(size), 6)]:
        flip_a_bit(path, at, chance.randrange(8))
        seen.append(memo.content_of(path, algorithm)[0])
    assert len(set(seen)) == len(seen)


def test_weights_are_read_once_with_progress_and_never_for_a_plan(model, hashed):
    settings, said = load_settings(model).pipeline, []
    size = (model / MODEL_FILE).stat().st_size
    assert not inspect_model(settings, with_rounded=True).source.identity and not hashed
    first = inspect_model(settings, lambda *progress: said.append(progress)).source
    assert said[-1] == ("hashing the weights (only the first time)", size, size)
    assert inspect_model(settings).source.identity == first.identity
    Weights(first, print).read(NORM)
    assert hashed == [size]


def test_stages_that_start_together_read_a_file_once(model, hashed):
    with ThreadPoolExecutor(4) as threads:
        found = set(threads.map(memo.content_of, [model / MODEL_FILE] * 4))
    assert len(found) == len(hashed) == 1


def test_files_that_are_checked_together_are_each_judged_alone(tmp_path):
    source = pinned(ModelSource.find(tiny.save_model(tmp_path / "model", shard_size="100KB")))
    wrong, *right = names = list(source.identity.weights)
    flip_a_bit(source.root / wrong, -1)
    said = []
    files = Files(source, lambda *progress: said.append(progress))
    files.check_together(names)
    total = sum(content.size for content in source.identity.weights.values())
    assert all(map(files.own, right)) and max(said) == ("checking the weights", total, total)
    with pytest.raises(ModelError, match=f"{wrong} was altered"):
        files.own(wrong)


def test_a_home_that_cannot_be_written_still_remembers(model, hashed, own_cache, monkeypatch):
    own_cache.write_text("a file is in the way")
    monkeypatch.setattr(memo, "scratch_folder", lambda: model.parent)
    assert identity(model) == identity(model) and len(hashed) == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_memo_is_not_believed(model, hashed, own_cache, seed):
    expected = identity(model)
    [entry] = (own_cache / "digests").glob("*-xxh3")
    damage(entry, seed)
    assert identity(model) == expected and len(hashed) == 2


def test_the_digest_is_of_weights_and_config_and_not_of_paths_or_templates(model, tmp_path):
    before = identity(model)
    (model / "notes.json").write_text("{}")
    (model / "unused.safetensors").write_text("never opened")
    model = model.rename(tmp_path / "moved")
    assert identity(model) == before
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert identity(model) != before and identity(model).digest == before.digest
    seen = {before.digest}
    for name in "config.json", MODEL_FILE:
        flip_a_bit(model / name, -1)
        seen.add(identity(model).digest)
    assert len(seen) == 3
    renamed = shutil.copy(sample("qwen3"), tmp_path / "renamed.gguf")
    assert identity(renamed).digest == identity(sample("qwen3")).digest


@pytest.mark.parametrize("is_in_place", [True, False])
def test_weights_that_change_before_or_during_a_load_are_not_read(model, tmp_path, is_in_place):
    source, path = pinned(ModelSource.find(str(model))), model / MODEL_FILE
    begun, data = Weights(source, print), path.read_bytes()
    expected = begun.read(NORM)
    if not is_in_place:
        os.replace(shutil.copy2(path, tmp_path / "new"), path)
    flip_a_bit(path, -1)
    with pytest.raises(ModelError, match=f"{MODEL_FILE} was changed while it was being read"):
        begun.read(NORM)
    with pytest.raises(ModelError, match=f"{MODEL_FILE} was altered.* not of the model that was"):
        Weights(source, print)
    overwrite(path, data)
    assert torch.equal(Weights(source, print).read(NORM), expected)


def test_a_config_that_changes_during_a_load_fails_it_and_the_next_has_the_old_one(model):
    source, config = pinned(ModelSource.find(str(model))), model / "config.json"
    before, words = config.read_bytes(), "config.json was changed while it was being read"
    with pytest.raises(ModelError, match=words), loading(source, print, 1):
        config.write_text("{}")
    with loading(source, print, 1):
        assert (source.folder() / "config.json").read_bytes() == before


def test_files_that_change_while_the_model_is_inspected_are_not_pinned(model):
    source = ModelSource.find(str(model))
    flip_a_bit(model / "config.json", -1)
    with pytest.raises(ModelError, match="changed while they were being read"):
        pinned(source)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "hf_quant_config.json"])
def test_a_pinned_folder_is_not_used_once_a_small_file_has_changed_or_come(model, name):
    source = pinned(ModelSource.find(str(model)))
    (model / name).write_text("{}")
    with pytest.raises(ModelError, match=f"{name} of {model} on this node is not as it was"):
        source.folder()


def test_a_single_file_goes_before_an_index_that_was_left_over(model, tmp_path):
    old = tiny.save_model(tmp_path / "old", shard_size="100KB", tie_word_embeddings=True)
    for path in (tmp_path / "old").glob("model*"):
        shutil.copy(path, model)
    ours = Weights(source := pinned(ModelSource.find(str(model))), print)
    assert (model / INDEX_FILE).exists() and list(source.identity.weights) == [MODEL_FILE]
    assert (
        ours.info(NORM).dtype
        == torch.bfloat16
        != Weights(ModelSource.find(old), print).info(NORM).dtype
    )


def test_any_damaged_or_missing_file_of_a_gguf_files_folder_is_made_again():
    source = ModelSource.find(str(sample("qwen3")))
    folder, known = source.folder(), pinned(source)
    written = {path: path.read_bytes() for path in own_folders.files_in(folder).values()}
    assert json.loads(written[folder / "tokenizer.json"])
    for seed, path in enumerate([*written, folder / ".seal"]):
        damage(path, seed)
        assert not source.local_folder()
        path.unlink()
        assert not source.local_folder()
        path.write_bytes(written.get(path, b""))
    for again in source, known:
        damage(folder / "tokenizer.json", 1)
        assert again.folder() == folder and {p: p.read_bytes() for p in written} == written


def test_files_that_the_commands_node_lacks_come_from_nodes_that_agree_with_it():
    ours, other, second, third = (Content(1, digest) for digest in "abcd")
    found = Identity({}, {"1": ours, "2": None, "3": None})
    pinning.complete(found, {"x": {"1": other, "2": third}, "y": {"1": ours, "2": second}})
    assert found.weights == {"1": ours, "2": second}
    with pytest.raises(ModelError, match="nodes x and y have different files as 3"):
        pinning.complete(Identity({}, {"3": None}), {"x": {"3": third}, "y": {"3": other}})


def test_eviction_takes_the_least_recently_used_and_nothing_in_vain(tmp_path):
    entries = [tmp_path / "entries" / name for name in "abcd"]
    for age, entry in enumerate(reversed(entries)):
        caches.write(entry, bytes(100 - digests.DIGEST_BYTES))
        os.utime(entry, (0, 1000 - age))
    assert caches.read(entries[0]) and not caches.evict(entries, 401)
    assert caches.evict(entries, 101)
    assert [entry.exists() for entry in entries] == [True, False, False, True]

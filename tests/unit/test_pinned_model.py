"""A pinned model as bytes, and its small files, on a machine that never had the model."""

import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import msgspec
import pytest

from cluster.checkpoint import small_files
from cluster.checkpoint.gguf import folder as gguf_folder
from cluster.checkpoint.pinning import pinned
from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.disk import digests
from cluster.errors import ModelError
from cluster.model.hf.trace import Trace
from cluster.runtime import pinned_model
from cluster.runtime.model_info import inspect_model
from cluster.runtime.pinned_model import pack, unpack
from tests.parity.gguf.samples import sample

pytestmark = pytest.mark.usefixtures("own_cache")
RELEASED = Path(__file__).parents[1] / "support" / "released"


def decoded(model):
    """A trace holds sets, which are encoded in any order."""
    trace = msgspec.msgpack.decode(model.trace.data, type=Trace)
    return model._replace(trace=model.trace._replace(data=trace))


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_it_opens_without_the_models_files_and_after_an_upgrade(
    tiny_model, tmp_path, own_cache, monkeypatch, kind
):
    folder = shutil.copytree(tiny_model, tmp_path / "gone")
    (folder / "own.jinja").write_text("{{ messages }}")
    if kind == "gguf":
        path, given = shutil.copy(sample("qwen3"), folder), {}
    else:
        path, given = folder, {"draft": str(folder)}
    settings = load_settings(path, chat_template=str(folder / "own.jinja"), **given).pipeline
    data = pack(model := inspect_model(settings))
    files = small_files.read(model.source)
    for gone in folder, own_cache:
        shutil.rmtree(gone)

    same = unpack(data, settings)
    assert not same.source.local_folder()
    small_files.store(same.source, files)
    monkeypatch.setattr(pinned_model, "_code", lambda: "another")
    for found in same, unpack(data, settings):
        assert decoded(found) == decoded(model) and found.source.identity == model.source.identity
        assert found.kv_scope(settings) == model.kv_scope(settings)
        assert kind == "gguf" or found.draft.source.identity == model.draft.source.identity


def test_a_new_reader_of_gguf_makes_the_small_files_again(monkeypatch):
    def another_reader(parts, folder, candidates):
        write_folder(parts, folder, candidates)
        (folder / "note.json").write_text("{}")

    settings = load_settings(sample("qwen3")).pipeline
    data, write_folder = pack(model := inspect_model(settings)), gguf_folder.write_folder
    monkeypatch.setattr(gguf_folder, "write_folder", another_reader)
    monkeypatch.setattr(digests, "of_code", lambda *_: "another")
    found = unpack(data, settings)
    assert (found.source.folder() / "note.json").exists()
    assert found.source.identity.digest == model.source.identity.digest


def test_the_same_code_opens_it_without_torch(tiny_model):
    code = (
        "import sys; from cluster.runtime.pinned_model import unpack\n"
        "unpack(sys.stdin.buffer.read(), None); assert 'torch' not in sys.modules"
    )
    data = pack(inspect_model(load_settings(tiny_model)))
    subprocess.run([sys.executable, "-c", code], input=data, check=True)


def test_the_first_format_opens(monkeypatch):
    monkeypatch.chdir(RELEASED)
    settings = load_settings("shards-v3").pipeline
    found, fresh = unpack(Path("listing.bin").read_bytes(), settings), inspect_model(settings)
    assert (found.description, found.shards) == (fresh.description, fresh.shards)
    assert found.source.identity == fresh.source.identity


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"junk", "is damaged"),
        (zlib.compress(msgspec.msgpack.encode({"format": 1})), "is damaged"),
        (zlib.compress(msgspec.msgpack.encode({"format": 2})), "a newer Stagecoach"),
    ],
)
def test_other_bytes_are_refused(data, words):
    with pytest.raises(ModelError, match=words):
        unpack(data, load_settings("model").pipeline)


@pytest.mark.parametrize("name", ["config.json", "../../outside", "vocab.txt"])
def test_small_files_that_are_not_the_pinned_ones_are_not_stored(tiny_model, own_cache, name):
    source = pinned(ModelSource.find(tiny_model))
    with pytest.raises(ModelError, match=name):
        small_files.store(source, small_files.read(source) | {name: b"{}"})
    assert not list((own_cache / "configs").iterdir())

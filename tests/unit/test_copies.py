"""Copying a model's bytes from another node: checked, resumable, and nothing but the model."""

import os
import random
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest

from cluster.checkpoint import copies
from cluster.checkpoint.copies import Copies, PeerError, Span
from cluster.checkpoint.identity import MODEL_FILE
from cluster.checkpoint.pinning import pinned
from cluster.checkpoint.source import ModelSource
from cluster.disk.memo import Version
from cluster.errors import ModelError
from cluster.runtime import file_server
from cluster.runtime.file_server import FileServer, Holdings, PrepareFile, ReadChunk, ReadHeader
from cluster.runtime.transport.peer import WorkerError, decoder, encoder
from tests.parity.gguf.samples import sample
from tests.support.damage import damage, flip_a_bit
from tests.support.peers import without_ray

pytestmark = pytest.mark.usefixtures("own_cache")

CHUNK = 100
DATA = random.Random(0).randbytes(2000)
SPAN = Span("weights", 17, 1050)


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """It has the sizes that it `sent`, and passes each answer and its number through `fault`."""
    monkeypatch.setattr(copies, "CHUNK_BYTES", CHUNK)
    (path := tmp_path / SPAN.filename).write_bytes(DATA)

    def fetch(chunks):
        for number, wanted in enumerate(chunks):
            crc32, data = copies.answer(Version(path), *wanted)
            fetch.sent += [len(data)] if data else []
            yield crc32, fetch.fault(number, data)

    fetch.sent, fetch.fault = [], lambda _, data: data
    return fetch


def lose(_):
    raise PeerError("its node died")


@pytest.mark.parametrize("fault", [lose, lambda data: data[:-1], lambda data: data[::-1]])
def test_a_copy_that_fails_is_not_used_and_goes_on_from_what_is_right(tmp_path, fetch, fault):
    store, progress = Copies(tmp_path / "copies" / "model"), []
    fetch.fault = lambda number, data: fault(data) if number == 6 else data
    with pytest.raises(PeerError):
        store.copy(SPAN, fetch, progress.append)
    assert not store.path(SPAN).exists() and progress == list(range(100, 700, 100))

    with store.path(SPAN).with_suffix(".partial").open("r+b") as file:
        file.write(b"as after a power cut")
    fetch.sent, fetch.fault = [], lambda _, data: data
    assert store.copy(SPAN, fetch, progress.append).path.read_bytes() == DATA[17:1067]
    assert fetch.sent == [100] * 5 + [50] and progress[-1] == SPAN.nbytes
    store.copy(SPAN, lose, lose)


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_that_was_damaged_later_is_not_used_and_is_mended(tmp_path, fetch, seed):
    store = Copies(tmp_path / "copies" / "model")
    copy = store.copy(SPAN, fetch, print).path
    assert store.get(SPAN).path == copy
    damage(copy.with_suffix(".digest") if seed == 5 else copy, seed)
    assert store.get(SPAN) is None
    fetch.sent = []
    store.copy(SPAN, fetch, print)
    assert store.get(SPAN).path.read_bytes() == DATA[17:1067]
    assert len(fetch.sent) == 1 or seed  # For one flipped bit.


def test_a_full_disk_loses_other_models_copies_and_then_says_so(tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    (other / "tensor").write_bytes(bytes(SPAN.nbytes))
    monkeypatch.setattr(copies, "_SPARE_BYTES", 1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(1 << 30))
    Copies(tmp_path / "model").make_room([SPAN])
    assert not other.exists()
    with pytest.raises(ModelError, match=r"which has 1,073,741,824 free.*XDG_CACHE_HOME"):
        Copies(tmp_path / "model").make_room([SPAN._replace(nbytes=1 << 30)])


def server_of(source):
    peer = without_ray(lambda: FileServer(encoder.encode(source)))
    return lambda call: peer.ask(call).result()


def holdings(source):
    return decoder(Holdings).decode(file_server.holdings(encoder.encode(source)))


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname", "notes.txt", "qwen3.gguf", ""])
def test_a_node_gives_no_file_but_the_models(tiny_model, tmp_path, name):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(sample("qwen3"), folder)
    for path in tmp_path / "secret", folder / "notes.txt":
        path.write_text("not for others")
    source = ModelSource.find(str(folder))
    ask = server_of(source)
    assert ask(ReadChunk((Span("config.json", 0, 1), None)))[1] == b"{"
    assert list(holdings(source).weights) == ["model.safetensors"]
    assert ask(PrepareFile(name)) == "it has no such file"
    for call in ReadHeader(name), ReadChunk((Span(name, 0, 9), None)):
        with pytest.raises(WorkerError, match="not a file of the model"):
            ask(call)


def test_a_node_gives_no_weights_but_those_that_were_pinned(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    ask = server_of(source := pinned(ModelSource.find(str(folder))))
    read = ReadChunk((Span(MODEL_FILE, 8, 1), None))
    assert ask(PrepareFile(MODEL_FILE)) is None and ask(read)[1] == b"{"
    flip_a_bit(folder / MODEL_FILE, -1)
    with pytest.raises(WorkerError, match="was changed while it was being read"):
        ask(read)
    assert "not of the model that was started" in server_of(source)(PrepareFile(MODEL_FILE))
    flip_a_bit(folder / "config.json", -1)
    assert not holdings(source).small


def test_a_new_process_knows_what_its_hub_cache_holds(tmp_path):
    """The Hub's client imports its parts lazily, and a worker has used none of them yet."""
    (snapshot := tmp_path / "models--a--b" / "snapshots" / ("c" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    code = (
        "from cluster.checkpoint.source import ModelSource\n"
        "print(*ModelSource('a/b', 'c' * 40).small_files())"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment) == b"config.json\n"
    )

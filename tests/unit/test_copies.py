"""Copying a model's bytes from another node: checked, resumable, and nothing but the model."""

import os
import random
import shutil
import subprocess
import sys
import time
from collections import namedtuple

import psutil
import pytest

from cluster.checkpoint import copies
from cluster.checkpoint.copies import Copies, PeerError, Span
from cluster.checkpoint.identity import MODEL_FILE
from cluster.checkpoint.pieces import BEFORE_THE_LAYERS, pieces_of
from cluster.checkpoint.pinning import pinned
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.disk.memo import Version
from cluster.disk.volumes import server_of
from cluster.errors import ModelError
from cluster.runtime import file_server
from cluster.runtime.file_peers import FilePeer, Manner, NoCopyError
from cluster.runtime.file_server import FileServer, Holdings
from cluster.runtime.peer_files import PeerFiles
from cluster.runtime.transport.peer import decoder, encoder
from tests.parity.gguf.samples import sample
from tests.support.damage import damage, flip_a_bit
from tests.support.live import wait_until
from tests.support.peers import without_ray

pytestmark = pytest.mark.usefixtures("own_cache")

CHUNK = 100
DATA = random.Random(0).randbytes(2000)
SPAN = Span("weights", 17, 1050)


@pytest.fixture
def fetch(tmp_path):
    """It has the sizes that it `sent`, and passes each answer and its number through `fault`."""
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
        store.copy(SPAN, fetch, progress.append, CHUNK)
    assert not store.path(SPAN).exists() and progress == list(range(100, 700, 100))

    with store.path(SPAN).with_suffix(".partial").open("r+b") as file:
        file.write(b"as after a power cut")
    fetch.sent, fetch.fault = [], lambda _, data: data
    assert store.copy(SPAN, fetch, progress.append, CHUNK).path.read_bytes() == DATA[17:1067]
    assert fetch.sent == [100] * 5 + [50] and progress[-1] == SPAN.nbytes
    store.copy(SPAN, lose, lose, CHUNK)


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_that_was_damaged_later_is_not_used_and_is_mended(tmp_path, fetch, seed):
    store = Copies(tmp_path / "copies" / "model")
    copy = store.copy(SPAN, fetch, print, CHUNK).path
    assert store.get(SPAN).path == copy and store.names() == {SPAN.name}
    damage(copy.with_suffix(".digest") if seed == 5 else copy, seed)
    assert store.get(SPAN) is None and not store.names()
    fetch.sent = []
    store.copy(SPAN, fetch, print, CHUNK)
    assert store.names() == {SPAN.name}
    assert store.get(SPAN).path.read_bytes() == DATA[17:1067]
    assert len(fetch.sent) == 1 or seed  # For one flipped bit.


def test_a_copy_that_was_written_to_is_not_counted_even_before_it_is_read(tmp_path, fetch):
    store = Copies(tmp_path / "copies" / "model")
    copy = store.copy(SPAN, fetch, print, CHUNK).path
    wait_until(lambda: copy.write_bytes(bytes(SPAN.nbytes)) and not store.names())


def with_free(monkeypatch, free):
    usage = namedtuple("usage", "free total")(free, 10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def filled(folder, name="tensor", age_s=0):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(bytes(SPAN.nbytes))
    os.utime(folder, (time.time() - age_s,) * 2)
    return folder / name


def test_a_stage_on_a_full_disk_takes_what_is_least_needed_and_then_says_so(tmp_path, monkeypatch):
    store, held = Copies(tmp_path / "model"), Span("weights", 0, 17)
    with_free(monkeypatch, copies.SPARE_BYTES)
    needed, spare = filled(store.folder, held.name), filled(store.folder, "spare")
    old, served = filled(tmp_path / "old", age_s=3600), filled(tmp_path / "served")
    for gone in old, spare, served:
        assert gone.exists()
        store.make_room([held, SPAN], [SPAN], lambda: True)
        assert not gone.exists()
    only_copy = filled(store.folder, "spare")
    with pytest.raises(ModelError, match=r"which has 268,435,456 free.*XDG_CACHE_HOME"):
        store.make_room([held, SPAN], [SPAN], lambda: False)
    assert needed.exists() and only_copy.exists()


def test_a_spare_copy_leaves_the_reserve_and_every_served_model(tmp_path, monkeypatch):
    store = Copies(tmp_path / "model")
    with_free(monkeypatch, reserve := 20 * 10**9)
    old, served = filled(tmp_path / "old", age_s=3600), filled(tmp_path / "served")
    own = filled(store.folder)
    assert store.room() == (reserve + SPAN.nbytes, reserve)
    store.make_spare_room(SPAN)
    with pytest.raises(ModelError, match="no room beyond its reserve"):
        store.make_spare_room(SPAN)
    assert (old.exists(), served.exists(), own.exists()) == (False, True, True)


def test_a_cache_that_cannot_be_written_has_no_room(tmp_path):
    (tmp_path / "file").touch()
    assert Copies(tmp_path / "file" / "model").room() == (0, 0)


def peer_of(source, **manner):
    peer = FilePeer(source, "id", "there", Manner(5, **manner))
    peer._server, peer.survey = without_ray(FileServer, encoder.encode(source)), None
    return peer


def read(peer, span, chunk_bytes=CHUNK):
    answers = peer.fetch(span, ((chunk, None) for chunk in span.chunks(chunk_bytes)))
    return b"".join(data for _, data in answers)


def holdings(source):
    return decoder(Holdings).decode(file_server.holdings(encoder.encode(source)))


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname", "notes.txt", "qwen3.gguf", ""])
def test_a_node_gives_no_file_but_the_models(tiny_model, tmp_path, name):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(sample("qwen3"), folder)
    for path in tmp_path / "secret", folder / "notes.txt":
        path.write_text("not for others")
    peer = peer_of(source := pinned(ModelSource.find(str(folder))))
    assert "config.json" in peer.small_files() and name not in peer.small_files()
    assert list(holdings(source).weights) == ["model.safetensors"]
    assert peer.prepare(name, print) == "it has no such file"
    with pytest.raises(NoCopyError):
        peer.header(name)
    with pytest.raises(NoCopyError):
        read(peer, Span(name, 0, 9))


def test_a_node_gives_no_weights_but_those_that_were_pinned(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    peer = peer_of(source := pinned(ModelSource.find(str(folder))))
    assert peer.prepare(MODEL_FILE, print) is None and read(peer, Span(MODEL_FILE, 8, 1)) == b"{"
    flip_a_bit(folder / MODEL_FILE, -1)
    with pytest.raises(PeerError, match="was changed while it was being read"):
        read(peer, Span(MODEL_FILE, 8, 1))
    assert "not of the model that was started" in peer_of(source).prepare(MODEL_FILE, print)
    flip_a_bit(folder / "config.json", -1)
    assert not holdings(source).has_small_files


@pytest.mark.parametrize("link", ["auto", "ray"])
@pytest.mark.parametrize("is_background", [False, True])
def test_a_node_passes_on_its_sound_copies(tiny_model, fetch, link, is_background):
    source, other = pinned(ModelSource.find(tiny_model)), SPAN._replace(offset=900)
    store = Copies.of(source.identity)
    for span in SPAN, other:
        store.copy(span, fetch, print, CHUNK)
    assert holdings(source).copies == {SPAN.name, other.name}
    peer = peer_of(source, link=link, is_background=is_background)
    next(peer.fetch(other, ((chunk, None) for chunk in other.chunks(CHUNK))))  # It is given up.
    assert read(peer, SPAN) == DATA[17:1067]
    flip_a_bit(store.path(other), -1)
    with pytest.raises(NoCopyError):
        read(peer, other)
    assert read(peer, SPAN, 7) == DATA[17:1067] and holdings(source).copies == {SPAN.name}


@pytest.mark.parametrize("name", ["qwen3", "folder"])
def test_the_pieces_hold_each_tensor_that_a_stage_reads_under_its_layer(tiny_model, name):
    source = pinned(ModelSource.find(tiny_model if name == "folder" else str(sample(name))))
    files = PeerFiles(source, print, Manner(1))
    pieces = pieces_of(source, files.stored_header)
    layers = {span: layer for (_, layer), spans in pieces.items() for span in spans}
    files.prefetch = lambda tensors: read.extend(tensor.span for tensor in tensors)
    weights, seen = Weights(source, print, files), set()
    for tensor in weights.names():
        read = []
        weights.prefetch([tensor])
        seen.update(read)
        if "layers." in tensor:
            assert {layers[span] for span in read} == {int(tensor.split(".")[2])}
    assert seen == layers.keys() and min(layers.values()) == BEFORE_THE_LAYERS


@pytest.mark.parametrize(
    ("device", "kind", "options", "server"),
    [
        ("/dev/sdb", "ext4", "rw", ""),
        ("nas:/models", "nfs4", "rw,clientaddr=10.0.0.2,addr=10.0.0.9", "10.0.0.9"),
        ("//box/share", "cifs", "rw", "box"),
        ("me@box:/models", "fuse.sshfs", "rw", "box"),
    ],
)
def test_a_mounted_file_is_on_its_servers_disk(
    tmp_path, monkeypatch, device, kind, options, server
):
    mount = namedtuple("mount", "device mountpoint fstype opts")
    mounts = [mount("a:/", "/", "nfs", ""), mount(device, str(tmp_path / "m"), kind, options)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    (tmp_path / "link").symlink_to(tmp_path / "m" / "model.gguf")
    assert server_of(tmp_path / "link") == server and server_of(tmp_path / "more") == "a"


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

"""A keeper in this process. Its model is on a mounted disk, so it can copy with no other node."""

import shutil
import sys
import threading

import psutil
import pytest

from cluster.checkpoint.copies import Copies
from cluster.checkpoint.pinning import pinned
from cluster.checkpoint.source import ModelSource
from cluster.disk import volumes
from cluster.runtime import peer_files
from cluster.runtime.transport.peer import encoder
from cluster.runtime.transport.stock import Keep
from cluster.runtime.worker import keeper
from tests.support.live import wait_until
from tests.support.peers import without_ray

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def source(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "mounted")
    monkeypatch.setattr(volumes, "server_of", lambda path: "box" * path.is_relative_to(folder))
    return pinned(ModelSource.find(str(folder)))


@pytest.fixture
def peer(source):
    peer = without_ray(keeper.Keeper, encoder.encode([source]), 1, "auto")
    [thread] = (thread for thread in threading.enumerate() if thread.name == "keeper")
    peer.thread, peer.keep = thread, lambda *order: peer.ask(Keep(*order)).result()
    yield peer
    peer.service._files_of = sys.exit  # Its thread would outlive the test's cache folder.
    peer.keep([], -1)
    thread.join()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_it_copies_what_is_wanted_stops_when_told_and_goes_on(source, peer, monkeypatch):
    def copied(stock):
        return [piece for piece, share in stock.shares.items() if not share.server]

    def withdraw(nbytes):
        peer.service.on_keep(Keep([], 1))
        on_progress(nbytes)

    stock, store = wait_until(lambda: peer.keep([], 1)), Copies.of(source.identity)
    assert {share[2:] for share in stock.shares.values()} == {(True, "box")} and not store.names()
    assert not psutil.LINUX or psutil.Process(peer.thread.native_id).nice() == 19
    first, second, *_ = stock.shares

    monkeypatch.setattr(peer_files, "_BACKGROUND_CHUNK_BYTES", 1000)
    on_progress, peer.service._on_progress = peer.service._on_progress, withdraw
    peer.keep([first, second], 1)
    [begun] = wait_until(lambda: [p for p in store.folder.glob("*.partial") if p.stat().st_size])
    wait_until(lambda: not peer.service._copying)
    assert begun.stat().st_size == 1000 and not store.names()

    peer.service._on_progress = on_progress
    wait_until(lambda: copied(peer.keep([first, second], 1)) == [first, second])
    on_disk = sum((store.folder / name).stat().st_size for name in store.names())
    assert on_disk == stock.shares[first].total_bytes + stock.shares[second].total_bytes

    shutil.rmtree(store.folder)
    wait_until(lambda: not copied(peer.keep([], 2)))
    full = shutil.disk_usage("/")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    wait_until(lambda: "no room beyond its reserve" in peer.keep([first], 2).trouble)
    assert not store.names()

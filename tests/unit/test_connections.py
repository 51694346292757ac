"""Calls and connections on each link, with both ends in this process."""

import asyncio
import contextlib
import itertools
import pickle
import queue
import random
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from cluster.errors import ConfigError, PipelineError
from cluster.kv_messages import NO_KV
from cluster.runtime.transport import relay, tcp, tls
from cluster.runtime.transport.calls import ImportKV
from cluster.runtime.transport.links import Connector, Service
from cluster.runtime.transport.messages import KVSource
from cluster.runtime.transport.peer import (
    Call,
    LinkError,
    Peer,
    WorkerError,
    decode_call,
    decoder,
    encode_call,
)
from cluster.runtime.transport.tcp import TcpLink
from tests.support import certificates
from tests.support.live import wait_until
from tests.support.peers import HOST, LocalPeer

BYTES = decoder(bytes)


class Add(Call[int]):
    numbers: range
    through: Peer | None = None


class Hold(Call[None]):
    """Opens a connection, whose far end the test is given."""

    refusal: str = ""


class Toy(Service):
    def __init__(self, host=HOST):
        super().__init__(host)
        self.held, self.done = queue.SimpleQueue(), threading.Event()

    def on_add(self, call):
        return call.through.ask(Add(call.numbers)).result() if call.through else sum(call.numbers)

    def on_hold(self, call, connection):
        if call.refusal:
            raise PipelineError(call.refusal)
        self.held.put(connection)
        self.done.wait()


@pytest.fixture
def peer():
    yield LocalPeer(service := Toy())
    service.done.set()


@pytest.fixture
def with_tls(tmp_path, monkeypatch):
    for name, value in (files := certificates.issue(tmp_path, HOST)).variables().items():
        monkeypatch.setenv(name, value)
    return files


@pytest.fixture(params=["socket", "socket with TLS", "ray"])
def ends(request, peer):
    link, *has_tls = request.param.split()
    if has_tls:
        request.getfixturevalue("with_tls")
    near = Connector(link.replace("socket", "auto"), 30).open(peer, Hold())
    assert near.link == link and isinstance(near._stream, tcp.TlsStream) == bool(has_tls)
    with contextlib.closing(near):
        yield near, peer.service.held.get(timeout=30)


def some_messages():
    draw = random.Random(0)
    return [draw.randbytes(draw.choice([0, 1, 900, 70_000, 3_000_000])) for _ in range(40)]


def test_a_call_may_hold_ranges_and_peers(peer):
    assert peer.ask(Add(range(2, 5), LocalPeer(Toy()))).result() == 9


def test_layers_that_have_one_source_of_kv_still_have_it_after_a_call(peer):
    """Otherwise a handover opens a connection for each layer."""
    sources = [[KVSource(one, 1)] for one in (peer, peer, LocalPeer(Toy()))]
    encoded, peers = encode_call(ImportKV(2, NO_KV, sources))
    first, second, third = decode_call(encoded, [LocalPeer(Toy()) for _ in peers]).sources
    assert first == second != third


@pytest.mark.parametrize(
    "encoded", [pickle.dumps(Add(range(1))), msgspec.msgpack.encode(["on_add", {"numbers": "1"}])]
)
def test_a_call_that_is_not_of_its_type_is_refused(encoded):
    with pytest.raises(msgspec.DecodeError):
        Toy().handle(encoded)


@pytest.mark.parametrize("direction", [1, -1])
def test_messages_arrive_whole_and_in_order_though_nobody_read_at_first(ends, direction):
    (sender, receiver), messages = ends[::direction], some_messages()
    for message in messages:
        sender.post(message)  # Far more than a link holds, so this must not wait.
    arrivals = receiver.messages(BYTES)
    assert [next(arrivals) for _ in messages] == messages
    sender.close()
    with pytest.raises(LinkError, match="closed"):
        next(arrivals)


def test_the_event_loop_reads_them_too(ends):
    async def read():
        assert [await near.next_message(BYTES) for _ in messages] == messages
        far.close()
        with pytest.raises(LinkError, match="closed"):
            await near.next_message(BYTES)

    (near, far), messages = ends, some_messages()
    for message in messages:
        far.post(message)
    asyncio.run(read())


def test_an_error_amid_raw_bytes_is_not_taken_for_them(ends):
    def parts():
        yield memoryview(b"12")
        raise PipelineError("x" * 99)

    near, far = ends
    with pytest.raises(PipelineError) as raised:
        far.send(b"header", parts())
    far.refuse(raised.value)
    assert near.receive(BYTES) == b"header"
    with pytest.raises(LinkError, match="closed"):
        near.read_into(memoryview(bytearray(4)))


def test_a_message_that_is_posted_after_the_end_raises_nothing(ends):
    _, far = ends
    for _ in range(3):
        far.post(bytes(20 << 20))  # The rest waits on another thread.
    far._sender.submit(time.sleep, 0.2)
    far.post(b"")
    far.close()
    far.on_break = (broke := threading.Event()).set
    far.post(b"")
    assert broke.wait(30)


def test_a_posted_message_that_cannot_be_sent_is_reported(ends):
    near, far = ends
    far.on_break = (broke := threading.Event()).set
    near.close()
    wait_until(lambda: far.post(b"") or broke.is_set())


@pytest.mark.parametrize("setting", ["auto", "ray"])
def test_a_handlers_error_reaches_the_caller(peer, setting):
    with pytest.raises(WorkerError, match=r"^it has no KV$"):
        Connector(setting, 30).open(peer, Hold("it has no KV")).receive(BYTES)


def test_ray_may_reorder_and_repeat_what_it_delivers(peer, monkeypatch):
    near, held = Connector("ray", 30).open(peer, Hold()), []
    monkeypatch.setattr(peer, "tell", held.append)
    for message in b"a", b"b", b"c":
        near.post(message)
    near.close()
    for index in 2, 0, 0, 3, 2, 1, 1:
        peer.ask(held[index]).result()
    far = peer.service.held.get(timeout=30)
    assert [far.receive(BYTES) for _ in range(3)] == [b"a", b"b", b"c"]
    assert held[0].key not in relay._served


def test_both_ends_may_write_and_read_at_once(ends):
    def echo():
        for _ in messages:
            far.post(far.receive(BYTES))

    (near, far), messages = ends, some_messages()
    with ThreadPoolExecutor(2) as threads:
        echoed = threads.submit(echo)
        answers = threads.submit(lambda: [near.receive(BYTES) for _ in messages])
        for message in messages:
            near.post(message)
        assert answers.result() == messages
        echoed.result()


def test_raw_bytes_arrive_however_they_are_cut(ends):
    (near, far), draw = ends, random.Random(1)
    data, arrived = memoryview(draw.randbytes(12_000_000)), memoryview(bytearray(12_000_000))

    def parts(whole):
        cuts = sorted(int(len(whole) * draw.random() ** 6) for _ in range(60))
        return [whole[a:b] for a, b in itertools.pairwise([0, *cuts, len(whole)])]

    with ThreadPoolExecutor(1) as thread:
        thread.submit(far.send, b"header", parts(data))
        assert near.receive(BYTES) == b"header"
        for part in parts(arrived):
            near.read_into(part)
    assert arrived == data


@pytest.mark.parametrize("obstacle", ["take", "offer"])
def test_ray_takes_over_where_tcp_fails_and_that_is_not_tried_again(peer, monkeypatch, obstacle):
    def fail(*_):
        tries.append(1)
        raise OSError

    tries, connector = [], Connector("auto", 1)
    monkeypatch.setattr(TcpLink, obstacle, fail)
    assert [connector.open(peer, Hold()).link for _ in range(2)] == ["ray"] * 2 and tries == [1]


def offered(timeout_s=30):
    callers = queue.SimpleQueue()
    return TcpLink().offer(HOST, timeout_s, lambda s: callers.put(s._socket.getpeername())), callers


def taken(endpoint):
    """The caller's own address, if it was let in."""
    with contextlib.suppress(OSError), TcpLink().take(None, endpoint, 30)._socket as sock:
        return sock.getsockname()
    return None


def test_a_listener_opens_once_and_only_to_its_key():
    endpoint, callers = offered()
    assert not taken(endpoint._replace(key=bytes(32)))
    with socket.create_connection(endpoint[1:]):
        assert taken(endpoint) == callers.get(timeout=30)
        assert not taken(endpoint) and callers.empty()


def test_an_offer_that_nobody_takes_is_withdrawn():
    endpoint, _ = offered(0.01)
    time.sleep(1)
    assert not taken(endpoint)


def test_a_caller_that_gave_up_on_a_slow_listener_is_not_let_in(monkeypatch):
    gave_up, greeted, compare = threading.Event(), threading.Event(), tcp.hmac.compare_digest

    def late(*keys):
        gave_up.wait()
        greeted.set()
        return compare(*keys)

    endpoint, callers = offered()
    with monkeypatch.context() as patch:
        patch.setattr(tcp, "_HANDSHAKE_S", 0.2)
        patch.setattr(tcp.hmac, "compare_digest", late)
        assert not taken(endpoint)
        gave_up.set()
        assert greeted.wait(30)
    assert taken(endpoint) == callers.get(timeout=30) and callers.empty()


@pytest.mark.parametrize("caller", ["plain", "no certificate", "another authority's"])
def test_under_tls_the_key_alone_lets_nobody_in(with_tls, tmp_path, monkeypatch, caller):
    endpoint, callers = offered()
    context = ssl.create_default_context(cafile=with_tls.authority)
    if caller == "another authority's":
        context.load_cert_chain(*certificates.issue(tmp_path / "other", HOST)[1:])
    with monkeypatch.context() as patch:
        patch.setattr(tls.Files, "client_context", lambda _: None if caller == "plain" else context)
        assert not taken(endpoint)
    assert taken(endpoint) == callers.get(timeout=30) and callers.empty()


@pytest.mark.parametrize(("authority", "address"), [("other", HOST), ("", "127.0.0.2")])
def test_the_key_is_not_sent_to_a_listener_that_has_not_proved_itself(
    with_tls, tmp_path, monkeypatch, authority, address
):
    with monkeypatch.context() as patch:
        if authority:
            patch.setattr(tls, "of_ray", lambda: certificates.issue(tmp_path / authority, HOST))
        endpoint = TcpLink().offer(address, 1, print)
    with pytest.raises(ssl.SSLCertVerificationError):
        TcpLink().take(None, endpoint, 30)


def test_tls_without_its_files_is_an_error_and_not_plain_text(monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "true")
    with pytest.raises(ConfigError, match="RAY_TLS_CA_CERT"):
        offered()

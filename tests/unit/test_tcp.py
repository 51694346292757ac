"""TCP connections over loopback, with the two ends on two threads."""

import queue
import random
import socket
import threading

import pytest

from cluster.runtime.transport import tcp
from cluster.runtime.transport.tcp import Connection, Listener, connect


@pytest.fixture
def callers():
    return queue.SimpleQueue()


@pytest.fixture
def listener(callers):
    opened = Listener("127.0.0.1", 5, callers.put)
    yield opened
    opened.close()


def test_a_listener_opens_once_and_only_to_its_key(listener, callers):
    assert connect(listener.endpoint._replace(key=bytes(32)), 5) is None
    with socket.create_connection(listener.endpoint[:2]), connect(listener.endpoint, 5) as sock:
        with callers.get(timeout=5) as far_end:
            assert far_end.getpeername() == sock.getsockname()
        assert connect(listener.endpoint, 5) is None and callers.empty()


def test_a_closed_listener_lets_nobody_in(listener):
    listener.close()
    assert connect(listener.endpoint, 5) is None


def test_messages_arrive_whole_and_in_order_though_nobody_read_at_first(listener, callers):
    draw, arrivals, broke = random.Random(0), queue.SimpleQueue(), threading.Event()
    messages = [draw.randbytes(draw.choice([0, 1, 900, 70_000, 3_000_000])) for _ in range(60)]
    near, far = (
        Connection(connect(listener.endpoint, 60), broke.set),
        Connection(callers.get(timeout=5), broke.set),
    )
    for index, message in enumerate(messages):
        near.send(message)  # Far more than the system holds, so this must not wait.
        if index == 40:
            far.listen(arrivals.put)
    assert [arrivals.get(timeout=30) for _ in messages] == messages
    assert not broke.is_set()
    near.close()
    assert broke.wait(30) and arrivals.empty()
    far.close()


def test_a_caller_that_gave_up_on_a_slow_listener_is_not_let_in(listener, callers, monkeypatch):
    gave_up, greeted, compare = threading.Event(), threading.Event(), tcp.hmac.compare_digest

    def late(*keys):
        gave_up.wait()
        greeted.set()
        return compare(*keys)

    with monkeypatch.context() as patch:
        patch.setattr(tcp, "_HANDSHAKE_S", 0.2)
        patch.setattr(tcp.hmac, "compare_digest", late)
        assert connect(listener.endpoint, 5) is None
        gave_up.set()
        assert greeted.wait(30)
    with connect(listener.endpoint, 30) as sock, callers.get(timeout=5) as far_end:
        assert far_end.getpeername() == sock.getsockname() and callers.empty()

"""KV on a connection, by each link."""

import threading

import numpy as np
import pytest

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVForm, KVQuery, Pool
from cluster.runtime.transport import kv_stream
from cluster.runtime.transport.links import Connector, Service
from cluster.runtime.transport.messages import KVSource
from tests.support.peers import HOST, LocalPeer

QUERIES = [KVQuery(Pool.MAIN, [], [], (layer, 0), range(2)) for layer in range(4)]


@pytest.fixture(params=["auto", "ray"])
def fetched(request):
    def fetch(read, timeout_s=30, on_bytes=lambda count: None):
        giver, connector = Service(HOST), Connector(request.param, timeout_s, on_bytes)
        giver.on_read_kv = lambda call, to: kv_stream.send(to, map(read, call.queries))
        return kv_stream.fetch(connector, KVSource(LocalPeer(giver), 1), QUERIES)

    return fetch


def data(query):
    """The first is empty, and the others are larger than a socket's buffer."""
    layer = query.part[0]
    size = layer, 3_000_001 * layer
    rows = np.random.default_rng(layer).integers(256, size=size, dtype=np.uint8)
    form = KVForm(query.part, range(1, layer), "bfloat16", (2, layer))
    return [KVData(form, rows), KVData(form._replace(part=(layer, 1)), rows[:1] + 1)]


def test_answers_arrive_whole_and_in_order(fetched):
    for query, answer in zip(QUERIES, fetched(data), strict=True):
        for found, given in zip(answer, data(query), strict=True):
            assert found.form == given.form and np.array_equal(found.rows, given.rows)


def test_the_givers_error_reaches_the_taker(fetched):
    def lacking(query):
        if query.part[0] == 2:
            raise PipelineError("its mirror lacks a block")
        return data(query)

    with pytest.raises(PipelineError, match="its mirror lacks a block"):
        list(fetched(lacking))


def test_a_giver_that_freezes_is_given_up(fetched):
    thawed = threading.Event()
    with pytest.raises(PipelineError, match="the KV stopped arriving"):
        list(fetched(lambda query: thawed.wait() and data(query), timeout_s=1))
    thawed.set()


def test_a_taker_hears_of_each_byte_and_can_end_its_wait_for_a_frozen_giver(fetched):
    thawed, counts = threading.Event(), []

    def on_bytes(count):
        counts.append(count)
        if not count and sum(counts) > sum(one.rows.nbytes for one in data(QUERIES[1])):
            raise PipelineError("its chain was given up")

    with pytest.raises(PipelineError, match="given up"):
        list(fetched(lambda q: (q.part[0] < 2 or thawed.wait()) and data(q), 3600, on_bytes))
    thawed.set()

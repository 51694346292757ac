"""A cluster of `up` and `join` on test hosts, and what can happen to its machines."""

import contextlib
import json
import socket
import threading
import time
from itertools import pairwise

import httpx
import msgspec

from cluster.runtime.membership.record import Machine
from cluster.runtime.membership.view import AskView
from cluster.runtime.membership.wire import BlockingLine
from tests.support.live import wait_until

STATE = ".local/state/stagecoach"


def view_of(host):
    """What its daemon knows."""
    [path] = (host.disk / STATE).glob("*.machine")
    machine = msgspec.json.decode(path.read_bytes(), type=Machine)
    sock = host.call(socket.create_connection, ("127.0.0.1", machine.port))
    with contextlib.closing(BlockingLine(sock, path.with_suffix(".pem"), machine.id, 60)) as line:
        return line.ask(AskView())


def pipeline_of(host):
    """Its answer to `/v1/pipeline`, or None."""
    with contextlib.suppress(httpx.HTTPError):
        url = "http://127.0.0.1:8000/v1/pipeline"
        return host.call(httpx.get, url, timeout=30, trust_env=False).json()
    return None


def settled(hosts, timeout_s=300):
    """Waits until they have one head and all answer, and any loss is covered. Returns the head."""

    def head():
        views = list(map(view_of, hosts))
        states = {member.address: member.state for member in views[0].members}
        if len({view.ray_address for view in views}) > 1 or not views[0].ray_address:
            return None
        if any(states[host.address] != "ready" for host in hosts):
            return None
        for state in map(pipeline_of, hosts if views[0].listings else []):
            if not state or state.get("state") != "ready" or not state["cover"]["losses"]:
                return None
            if len(hosts) > 1 and any(loss["missing_bytes"] for loss in state["cover"]["losses"]):
                return None
        return next(host for host in hosts if host.address == views[0].head_host)

    return wait_until(head, timeout_s, every_s=0.5)


@contextlib.contextmanager
def without_power(host):
    """It falls silent, and comes back with only its disk."""
    with host.unplugged():
        host.lose_power()
        yield


class Stream(threading.Thread):
    """Repeats one request to a host's own port. The first answer is the undisturbed one."""

    def __init__(self, host, body, rest_s=0.0):
        super().__init__(daemon=True)
        self.host, self._rest_s, self._stopping = host, rest_s, threading.Event()
        self._body = body | {"ignore_eos": True, "stream": True, "return_token_ids": True}
        self.answers, self.failures, self.arrivals = [], [], []
        self.start()

    def run(self):
        self.host.call(self._repeat)

    def _repeat(self):
        with httpx.Client(base_url="http://127.0.0.1:8000", timeout=300, trust_env=False) as client:
            while not self._stopping.is_set():
                try:
                    self.answers.append(self._ask(client))
                except (httpx.HTTPError, AssertionError) as error:
                    self.failures.append(repr(error))
                    self._stopping.wait(0.5)
                self._stopping.wait(self._rest_s)

    def _ask(self, client):
        ids = []
        with client.stream("POST", "/v1/completions", json=self._body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self.arrivals.append(time.monotonic())
                    chunk = json.loads(line[6:])
                    assert "error" not in chunk, chunk
                    ids += chunk["choices"][0]["token_ids"]
        assert len(ids) == self._body["max_tokens"], f"it ended after {len(ids)} tokens"
        return ids

    def flows(self, timeout_s=300):
        """Waits for a whole answer that began after now, or for a failure."""
        answers, failures = len(self.answers), len(self.failures)
        wait_until(
            lambda: len(self.answers) > answers + 1 or len(self.failures) > failures, timeout_s
        )

    def longest_gap(self, since):
        """A wait for the next answer's first token counts too."""
        return max((b - a for a, b in pairwise(list(self.arrivals)) if b > since), default=0.0)

    def end(self):
        self._stopping.set()
        self.join()


@contextlib.contextmanager
def unchanged_streams(hosts):
    """One is greedy and one is sampled on each host, and they must flow again after the block."""
    bodies = [
        {"prompt": [7 + n] * 20, "max_tokens": 60, "temperature": n, "seed": n} for n in (0, 1)
    ]
    streams = [Stream(host, body) for host in hosts for body in bodies]
    try:
        wait_until(lambda: all(stream.answers or stream.failures for stream in streams))
        yield
        for stream in streams:
            stream.flows()
    finally:
        for stream in streams:
            stream.end()
    assert [failure for stream in streams for failure in stream.failures] == []
    for index, stream in enumerate(streams):
        assert all(answer == streams[index % 2].answers[0] for answer in stream.answers)

"""What `serve` prints for a wildcard `--host` is an address that another machine can use."""

import json
import re
import shutil

import httpx
import pytest

from tests.support import hosts
from tests.support.live import wait_until
from tests.support.needs import unavailable

URLS = """
import json, sys
from cluster.config.parts import ServerSettings
from serving.deploy.urls import urls_of
at = lambda host: ServerSettings(host=host, port=81, route_prefix="/llm")
print(json.dumps({host: urls_of(at(host), "10.77.0.1") for host in sys.argv[1:]}))
"""


@pytest.fixture
def machines():
    """The first has a second network, IPv6, and a bridge for its containers."""
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(2) as (_, first, second):
        first.shell(
            "ip link set decoy-end up && ip link add docker0 up type veth peer inner && "
            "ip link set inner up && ip address add 172.17.0.1/16 dev docker0 && "
            "ip address add fd77::1/64 dev wire nodad"
        )
        second.shell("ip address add fd77::2/64 dev wire nodad")
        yield first, second


def test_a_wildcard_becomes_the_addresses_that_it_listens_on(machines):
    def urls(*given):
        return json.loads(machines[0].run("python", "-c", URLS, *given).stdout)

    ipv4, ipv6 = ["http://10.77.0.1:81/llm", "http://10.88.0.1:81/llm"], "http://[fd77::1]:81/llm"
    assert urls("0.0.0.0", "::", "0::0", "::1", "localhost") == {
        "0.0.0.0": ipv4,
        "::": [*ipv4, ipv6],
        "0::0": [*ipv4, ipv6],
        "::1": ["http://[::1]:81/llm"],
        "localhost": ["http://localhost:81/llm"],
    }
    machines[0].shell("echo 1 > /proc/sys/net/ipv6/bindv6only")
    assert urls("::") == {"::": [ipv6]}
    machines[0].shell("ip link set wire down && ip link set decoy down")
    assert urls("0.0.0.0") == {"0.0.0.0": ["http://127.0.0.1:81/llm"]}


@pytest.mark.slow
def test_a_server_started_from_a_worker_prints_the_heads_addresses(machines, tiny_model):
    head, worker = machines
    shutil.copytree(tiny_model, worker.disk / "model")
    worker.run(*head.run("stagecoach", "up", "--host=10.77.0.1").stdout.split())
    worker.start("bash", "-c", "stagecoach serve model --stages=1 --spares=0 --host=:: > log 2>&1")
    log = worker.disk / "log"
    wait_until(lambda: log.exists() and re.search("/dashboard|error:", log.read_text()), 300)
    urls = re.findall(r"http://\S+", log.read_text())
    api = [f"http://{host}:8000/v1" for host in ("10.77.0.1", "10.88.0.1", "[fd77::1]")]
    assert urls == [*api, "http://10.77.0.1:8000/dashboard"], log.read_text()
    for url in (f"{api[0]}/models", f"{api[2]}/models", urls[-1], "http://[fd77::1]:8000/"):
        answer = worker.call(httpx.get, url, trust_env=False, follow_redirects=True, timeout=60)
        assert answer.status_code == 200, url
    assert "model: ready" in worker.run("stagecoach", "status", f"--url={urls[-1]}").stdout

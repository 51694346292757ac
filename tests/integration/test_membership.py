"""`up`, `join` and `down` on three bare hosts, of which only the first has the model."""

import contextlib
import functools
import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from safetensors import safe_open

import cluster
from benchmarks.processes import frozen
from tests.cluster.jobs import ask, assert_serves, homes
from tests.parity.gguf.samples import oracle_greedy, sample
from tests.support import hosts
from tests.support.faults import Traffic
from tests.support.hosts import DISK
from tests.support.live import wait_until
from tests.support.needs import unavailable
from tests.support.site import STATE, view_of

COPIES = ".cache/stagecoach/copies"
# It keeps `down` waiting, as a pipeline does, and writes how many nodes are leaving to a file.
BUSY = """
import os, time
from serving.cli.own_cluster import use_own_cluster
use_own_cluster(None)
import ray
from cluster.runtime.ray_env import calls, departures

class StageWorker:
    pass

ray.init()
here = calls.on_node(ray.get_runtime_context().get_node_id())
worker = ray.remote(StageWorker).options(num_cpus=0, **here).remote()
while True:
    with open("leaving.new", "w") as file:
        file.write(str(len(departures.announced())))
    os.replace("leaving.new", "leaving")
    time.sleep(0.1)
"""


def refusal(host, *arguments, before=()):
    """Its one line, after at most one of progress."""
    failed = host.run(*before, "stagecoach", *arguments, code=1)
    *progress, line = failed.stderr.splitlines()
    assert not failed.stdout and len(progress) <= 1 and line.startswith("stagecoach: error: ")
    return line


def left_running(host):
    return [process.name() for process in host.processes() if process.name() != "sleep"]


@pytest.fixture(scope="module")
def site(tiny_model):
    """The first command has run."""
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(3) as (switch, head, *others):
        shutil.copytree(tiny_model, head.disk / "model")
        [line] = head.run("stagecoach", "up").stdout.splitlines()
        yield SimpleNamespace(head=head, others=others, join=line.split(), switch=switch)


@contextlib.contextmanager
def serving(head, *flags):
    server = head.start("bash", "-c", f"exec stagecoach serve model {' '.join(flags)} > log 2>&1")
    log = head.disk / "log"
    try:
        wait_until(lambda: server.poll() or (log.exists() and "Serving" in log.read_text()), 300)
        assert not server.poll(), log.read_text()
        yield server, log
    finally:
        for process in psutil.Process(server.pid).children() if server.poll() is None else ():
            process.terminate()
        server.wait(120)
        log.unlink()


def test_four_commands_to_a_first_token_and_then_a_host_dies(site, tiny_model):
    head, (second, third) = site.head, site.others
    assert re.fullmatch(r"stagecoach join 10\.77\.0\.1:6379 --token \w+", " ".join(site.join))
    typed = f"echo {site.join[-1]} | {' '.join(site.join[:3])}"
    joins = [second.start(*site.join), third.start("bash", "-c", typed)]
    assert [join.wait(300) for join in joins] == [0, 0], [join.communicate() for join in joins]
    with serving(head, "--stages=3", "--spares=0", "--cover=off") as (_, log):
        assert "using the cluster of host1, host" in log.read_text()
        assert_serves(head, "", tiny_model)
        assert homes(head) == [head.address, second.address, third.address]

        with safe_open(f"{tiny_model}/model.safetensors", "pt") as file:
            names = file.keys()
            sizes = {name: file.get_tensor(name).nbytes for name in names}
        stages = {stage["address"]: stage for stage in ask(head, "/v1/pipeline").json()["stages"]}
        for host in site.others:
            layers = range(stages[host.address]["start_layer"], stages[host.address]["end_layer"])
            own = [f"layers.{n}." for n in layers] + ["model.norm"] * (3 in layers)
            own += ["embed_tokens"] * (0 in layers or 3 in layers)
            [folder] = (host.disk / COPIES).iterdir()
            copied = sum(path.stat().st_size for path in folder.iterdir() if not path.suffix)
            assert copied == sum(n for k, n in sizes.items() if any(o in k for o in own))

        with Traffic.over(functools.partial(ask, second)).expecting("recovered") as new_events:
            third.lose_power()
        assert f"on node {third.address} is lost" in new_events[0]["detail"]
        assert third.address not in homes(head)
    assert not view_of(second).listings
    assert hosts.packets_for_outside(site.switch) == 0
    third.shell("echo > /dev/udp/10.99.0.1/9")  # The count does see such a packet.
    wait_until(lambda: hosts.packets_for_outside(site.switch) == 1, 10)


@pytest.fixture
def outsider(site):
    """A host that is not in the cluster."""
    site.others[1].run("stagecoach", "down", "--force")
    yield site.others[1]
    assert left_running(site.others[1]) == []


def test_a_wrong_token_or_port_gets_one_line(site, outsider):
    token = site.join[-1]
    assert "token is incomplete" in refusal(outsider, *site.join[1:-1], token[:-1])
    assert "refused the token" in refusal(outsider, *site.join[1:-1], token[:-32] + "0" * 32)
    assert "was not sent" in refusal(outsider, *site.join[1:-1], "sc1" + "0" * 32 + token[-32:])
    assert "port 6380 is closed" in refusal(outsider, "join", "10.77.0.1:6380", "--token=a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "text"),
    [
        ("Ray", "ray-0.0.1.dist-info/METADATA", "Name: ray\nVersion: 0.0.1\n"),
        ("Stagecoach", "sitecustomize.py", "import cluster; cluster.__version__ = '0.0.1'"),
    ],
    ids=["ray", "stagecoach"],
)
def test_another_version_gets_one_line(site, outsider, name, path, text):
    (found := outsider.disk / name / path).parent.mkdir(parents=True)
    found.write_text(text)
    paths = f"PYTHONPATH={DISK}/{name}:{Path(cluster.__file__).parents[1]}"
    line = refusal(outsider, *site.join[1:], before=["env", paths])
    assert re.search(f"host3 has {name} 0.0.1.* and host1 has .*: install", line)
    assert re.search(
        f"host3.*refused.*{name} 0.0.1",
        site.head.start("stagecoach", "status").communicate()[0],
        re.S,
    )


@pytest.mark.slow
def test_a_firewall_in_either_direction_gets_one_line(site, outsider):
    with outsider.routing_rules("to 10.77.0.1 ipproto tcp dport 6380-65534 prohibit"):
        assert re.search(r"cannot reach port \d+ of 10.77.0.1", refusal(outsider, *site.join[1:]))
    # The head's own calls come from ports in this range, and its answers from outside it.
    site.head.shell("echo 62000 63000 > /proc/sys/net/ipv4/ip_local_port_range")
    with site.head.routing_rules(f"to {outsider.address} ipproto tcp sport 62000-63000 blackhole"):
        assert "the head cannot reach port" in refusal(outsider, *site.join[1:])


def test_several_interfaces_get_one_line(outsider, request):
    outsider.shell("ip link set decoy-end up")
    request.addfinalizer(lambda: outsider.shell("ip link set decoy-end down"))
    wait_until(lambda: "state UP" in outsider.shell("ip link show decoy"))
    line = refusal(outsider, "up")
    assert "give --host" in line and "10.88.0.1 (decoy)" in line and "10.77.0.3 (wire)" in line
    assert "no address '10.1.1.1'" in refusal(outsider, "up", "--host=10.1.1.1")


def test_up_again_prints_the_same_line_and_a_head_joins_no_other_cluster(site):
    assert site.head.run("stagecoach", "up").stdout.split() == site.join
    assert "run `stagecoach down` first" in refusal(site.head, *site.join[1:-1], "sc1" + "0" * 64)
    files = [path for path in (site.head.disk / STATE).iterdir() if path.is_file()]
    private = [path for path in files if re.search(f"PRIVATE|{site.join[-1]}", path.read_text())]
    assert len(private) > 3 and not any(path.stat().st_mode & 0o077 for path in private)


@pytest.mark.slow
def test_a_job_needs_the_token_and_runs_a_gguf_file_that_only_the_head_has(site):
    head, (second, _) = site.head, site.others
    second.run(*site.join)
    shutil.copy(path := sample("experts"), head.disk)
    flags = "--prompt=hello", "--max-tokens=6", "--ignore-eos", "--json", "--stages=2"
    flags += ("--activations=exact",)
    job = "--address=http://127.0.0.1:8265", "--", "stagecoach", "generate", f"{DISK}/experts.gguf"
    head.run("ray", "job", "submit", *job, *flags, code=1)
    keys = "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN_PATH={DISK}/.local/state/stagecoach/token"
    lines = head.run("env", *keys, "ray", "job", "submit", *job, *flags).stdout.splitlines()
    answer = json.loads(next(line for line in lines if line.startswith("{")))
    assert answer["token_ids"] == oracle_greedy(path, answer["prompt_token_ids"], 6)
    assert len({stage["address"] for stage in answer["stages"]}) == 2


@pytest.mark.slow
def test_a_joined_node_offers_all_its_free_memory(site):
    site.others[0].run(*site.join)
    flags = "--nodes=10.77.0.2", "--kv-mirror=off", "--spares=0", "--json"
    with ThreadPoolExecutor(1) as pool:  # Other tests take and free gigabytes meanwhile.
        planning, free = pool.submit(site.head.run, "stagecoach", "plan", "model", *flags), []
        while not wait([planning], 0.02).done:
            free.append(psutil.virtual_memory().available)
    plan = json.loads(planning.result().stdout)
    [stage] = plan["stages"]
    room = stage["kv_capacity_tokens"] * stage["kv_bytes"] / plan["kv_cache_tokens"]
    assert 0.75 * min(free) < room < 0.9 * max(free)


def kill(command):
    for process in psutil.Process(command.pid).children():
        process.kill()
    command.wait()


def raylets(host):
    return host.processes("raylet/raylet")


@pytest.mark.slow
@pytest.mark.parametrize("is_head", [False, True])
def test_a_killed_down_leaves_no_mark(site, is_head):
    host, again = (site.head, ["stagecoach", "up"]) if is_head else (site.others[0], site.join)
    host.run(*again)
    before, count = raylets(host), host.disk / "leaving"
    busy = host.start("python", "-c", BUSY)
    try:
        wait_until(lambda: count.exists() and count.read_text() == "0", 120)
        down = host.start("stagecoach", "down")
        wait_until(lambda: count.read_text() == "1", 120)
        kill(down)
        wait_until(lambda: count.read_text() == "0")
        host.run(*again)
        assert raylets(host) == before
    finally:
        kill(busy)


@pytest.mark.slow
def test_the_next_command_starts_afresh_after_a_kill_while_ray_starts_or_ends(site, outsider):
    joining = outsider.start(*site.join)
    started = functools.partial(psutil.Process(joining.pid).children, recursive=True)
    [first] = wait_until(lambda: [one for one in started() if one.name() == "raylet"], 120)
    kill(joining)
    outsider.run(*site.join)
    [second], [daemon] = raylets(outsider), outsider.processes("membership.daemon")
    daemon.kill()  # That is how `down` begins.
    outsider.run(*site.join)
    [third], [_] = raylets(outsider), outsider.processes("membership.daemon")
    assert first != second != third
    outsider.run("stagecoach", "down")


@pytest.mark.slow
def test_nodes_leave_sleep_and_return_under_a_server_until_it_is_stopped(site, request):
    head, (second, third) = site.head, site.others
    for host in third, second, head:
        host.run("stagecoach", "down", "--force")
    request.addfinalizer(lambda: head.run("stagecoach", "up"))
    hasty = "env", "RAY_health_check_failure_threshold=5"  # Or Ray would wait for minutes.
    head.run(*hasty, "stagecoach", "up", "--cpus=1")  # So that two stages need two hosts.
    second.run(*site.join, "--cpus=1")
    bystander = second.start("sleep", "900")
    flags = "--stages=2", "--spares=0", "--stage-timeout=10", "--rebalance-after=1"
    with serving(head, *flags) as (server, log):
        traffic = Traffic.over(functools.partial(ask, head))
        head.run("stagecoach", "drain", head.address)
        assert "nowhere to go" in refusal(second, "down") and homes(head) == [second.address]
        head.run("stagecoach", "drain", head.address, "--undo")
        wait_until(lambda: homes(head) == [head.address, second.address], 200, every_s=0.5)

        recoveries = traffic.describe()["recoveries"]
        with traffic.expecting("moved"):
            assert "has left the cluster" in second.run("stagecoach", "down").stdout
        assert homes(head) == [head.address] and traffic.describe()["recoveries"] == recoveries
        assert left_running(second) == [] and bystander.poll() is None

        third.run(*site.join, "--cpus=1")
        wait_until(lambda: homes(head) == [head.address, third.address], 200, every_s=0.5)
        [raylet] = third.processes("raylet/raylet")
        with frozen(third.processes()):
            wait_until(lambda: homes(head) == [head.address], 200, every_s=0.5)
            time.sleep(70)  # By now Ray has declared it dead.
        wait_until(lambda: homes(head) == [head.address, third.address], 300, every_s=0.5)
        assert not raylet.is_running()

        assert "has stopped" in third.run("stagecoach", "stop").stdout
        assert server.wait(60) == 0 and "has stopped" in log.read_text()
    assert "goes on with host3" in head.run("stagecoach", "down").stdout
    assert left_running(head) == []
    assert "Nothing" in head.run("stagecoach", "down").stdout
    assert head.run("stagecoach", "up").stdout.split() == site.join
    doctor = "stagecoach", "doctor", "--json", "--timeout=60"
    wait_until(lambda: third.address in head.start(*doctor).communicate()[0], 300)
    third.run("stagecoach", "down")

"""What a stranger on the network of `up` and `join` can read, and which ports answer them."""

import contextlib
import json
import re
import secrets
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgspec
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import cluster
from cluster.runtime.ray_env.local import quiet_environment
from tests.support import hosts
from tests.support.capture import capturing
from tests.support.hosts import DISK
from tests.support.live import wait_until
from tests.support.needs import unavailable
from tests.support.site import STATE, pipeline_of, view_of

KEY, PROMPT = "key-" + "5ec2e7" * 6, "The combination of the safe is 31 41 59. " * 4
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
JOB = """
import os, ray, sys

@ray.remote(num_cpus=0)
def keep(*_):
    return ray.util.get_node_ip_address()

ray.init()
places = [{"ray.io/node-id": node["NodeID"]} for node in ray.nodes()]
print(sorted(ray.get([keep.options(label_selector=p).remote(*sys.argv) for p in places])))
"""


@pytest.fixture
def site(tiny_model):
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(2) as (switch, head, member):
        shutil.copytree(tiny_model, head.disk / "model")
        (head.disk / "model/chat_template.jinja").write_text(TEMPLATE)
        yield switch, head, member


def found_in(capture, token, folder):
    """The kinds of secret that it holds."""
    ids = AutoTokenizer.from_pretrained(folder).encode(PROMPT, add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        layers = model(torch.tensor([ids])).past_key_values.layers
    matrices = (w for w in load_file(f"{folder}/model.safetensors").values() if w.ndim == 2)
    exact = {
        "token": [token[-32:].encode()],
        "key": [KEY.encode()],
        "text": [PROMPT[:40].encode()],
        "ids": [b"".join(map(msgspec.msgpack.encode, ids[:24]))],
        "weights": [w[0, :16].view(torch.uint8).numpy().tobytes() for w in matrices],
    }
    patterns = {name: list(map(re.escape, some)) for name, some in exact.items()}
    # The upper half of each float32, since the lower one depends on the order of the sums.
    rows = (layer.values[0, 0, 20, :8].numpy().tobytes() for layer in layers)
    patterns["KV"] = [b"..".join(re.escape(r[n : n + 2]) for n in range(2, 32, 4)) for r in rows]
    seen = b"".join(capture.streams() + capture.other_packets)
    return {name for name, some in patterns.items() if any(re.search(p, seen, re.S) for p in some)}


def use(head, front, token, *flags):
    """A start that copies weights, a chat, its copies to a mirror, a job and `doctor`."""

    def ask(path, body=None):
        options = {"json": body, "headers": {"x-api-key": KEY}, "timeout": 300, "trust_env": False}
        method, url = "POST" if body else "GET", f"http://127.0.0.1:8000{path}"
        return front.call(httpx.request, method, url, **options).raise_for_status().json()

    serve = f"STAGECOACH_API_KEY={KEY} exec stagecoach serve model --stages=2 --spares=0"
    server, log = head.start("bash", "-c", f"{serve} {' '.join(flags)} &> log"), head.disk / "log"
    wait_until(lambda: server.poll() or (log.exists() and "Serving" in log.read_text()), 400)
    assert not server.poll(), log.read_text()
    stages = ask("/v1/pipeline")["stages"]
    assert len({stage["address"] for stage in stages}) == 2 and stages[1]["link"] == "socket"

    def is_mirrored():
        chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 300}
        with ThreadPoolExecutor(1) as thread:
            answer, covered = (
                thread.submit(ask, "/v1/chat/completions", chat | {"ignore_eos": True}),
                0,
            )
            while not (covered or answer.done()):
                covered = ask("/v1/pipeline")["kv_mirror"]["covered_tokens"]
        return answer.result() and covered

    wait_until(is_mirrored)
    (head.disk / "job.py").write_text(JOB)
    submit = "ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "python"
    variables = "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={token}"
    job = head.run("env", *variables, *submit, f"{DISK}/job.py", KEY, PROMPT)
    assert "['10.77.0.1', '10.77.0.2']" in job.stdout
    doctor = front.run("stagecoach", "doctor", "--json", "--timeout=100", "--address=auto")
    assert len(json.loads(doctor.stdout)["links"]) == 1 and "grpc" not in doctor.stderr


def greeting(address):
    """How a port meets a caller that has no certificate."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        sock = socket.create_connection(address, 1)
    except (ConnectionRefusedError, TimeoutError):
        return "closed"
    sock.settimeout(60)
    with sock, contextlib.suppress(ssl.SSLError), context.wrap_socket(sock):
        return "TLS"
    return f"plain, at {address}"


def test_nothing_crosses_in_clear_and_no_plain_port_answers(site, tiny_model):
    switch, head, member = site
    with capturing(switch) as capture:
        line = head.run("stagecoach", "up", "--cpus=2").stdout.split()
        member.run(*line, "--cpus=2")
        use(head, member, line[-1], "--tp=2")
    assert found_in(capture, line[-1], tiny_model) == set()
    assert {stream[:2] for stream in capture.streams()} == {b"\x16\x03"}  # A handshake of TLS.
    assert hosts.packets_for_outside(switch) == 0

    # The job has woken the dashboard and the agents, and each stage's ranks have a Gloo group.
    rows = [(host, row) for host in (head, member) for row in host.shell("ss -Hltn").splitlines()]
    ports = {(host.address, int(row.split()[3].rpartition(":")[2])) for host, row in rows}
    with ThreadPoolExecutor(len(ports)) as threads:
        greetings = set(threads.map(lambda port: switch.call(greeting, port), ports))
    assert greetings == {"closed", "TLS"}

    [pid] = (member.disk / STATE).glob("*.pid")
    member.run("kill", "-9", pid.read_text().strip())
    wait_until(lambda: not member.processes("ray"))


@pytest.mark.slow
def test_the_same_search_finds_them_all_on_a_ray_without_tls(site, tiny_model):
    (switch, head, member), token = site, secrets.token_hex(32)
    for host in head, member:
        host.environment |= quiet_environment(host.disk) | {"HOME": DISK}
        host.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    with capturing(switch) as capture:
        for host in head, member:
            host.start_ray()
        use(head, head, token, "--address=auto")
    assert found_in(capture, token, tiny_model) == {"token", "key", "text", "ids", "weights", "KV"}


@pytest.mark.slow
def test_serve_deploy_with_gloo_by_name_and_then_doctor_names_what_befalls_a_member(site):
    _, head, member = site
    root = Path(cluster.__file__).parents[1]
    for package in "cluster", "serving":
        shutil.copytree(root / package, member.disk / "code" / package)
    member.environment["PYTHONPATH"] = f"{DISK}/code"
    member.run(*head.run("stagecoach", "up", "--cpus=1").stdout.split(), "--cpus=1")
    config = (root / "configs/ray/serve.yaml").read_text() + "      link: collective\n"
    (head.disk / "serve.yaml").write_text(re.sub("model: .*", f"model: {DISK}/model", config))
    token = "env", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN_PATH={DISK}/{STATE}/token"
    head.run(*token, "serve", "deploy", "serve.yaml")

    def links():
        with contextlib.suppress(ValueError):  # Serve answers in plain text until it has the route.
            state = pipeline_of(head) or {}
            return state.get("state") == "ready" and [stage["link"] for stage in state["stages"]]
        return None

    assert wait_until(links, 300, every_s=0.5)[1] == "gloo"
    head.run(*token, "serve", "shutdown", "--yes")

    def problems():
        said = head.run("stagecoach", "doctor", "--json", "--timeout=100", code=1).stdout
        return json.loads(said)["problems"]

    (member.disk / "code/serving/added.py").write_text("# An upgrade.")
    [problem] = problems()
    assert "10.77.0.2 (host2) has had its code changed" in problem
    with member.unplugged():
        wait_until(lambda: view_of(head).members[1].state == "gone")
        [problem] = problems()
    assert problem.startswith("host2 (10.77.0.2) is gone: it is silent")

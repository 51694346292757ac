"""Who has a member's port 8000, over HTTP and HTTPS, and what its commands and `LLM` reach."""

import json
import shutil
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support import hosts, tiny
from tests.support.certificates import certificate
from tests.support.hosts import DISK
from tests.support.live import wait_until
from tests.support.needs import unavailable
from tests.support.site import STATE, view_of

pytestmark = pytest.mark.slow

PROMPT, MODEL = [7, 8, 9], f"{DISK}/model"
HTTPS = f"--ssl-certfile={DISK}/own.crt", f"--ssl-keyfile={DISK}/own.key"
AS_ADMIN = "env", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN_PATH={DISK}/{STATE}/token"
DASHBOARD = "--address=http://127.0.0.1:8265"
SCRIPT = f"""
import json, os, ray
from serving import LLM
for address in None, "10.77.0.1:6379", "local":
    with LLM("{MODEL}", address=address, spares=0) as llm:
        [answer] = llm.generate({PROMPT}, max_tokens=5, ignore_eos=True)
        print(json.dumps([llm.describe()["stages"][0]["address"], answer.token_ids]))
assert "RAY_AUTH_TOKEN" not in os.environ
"""


@pytest.fixture(scope="module")
def member(tiny_model):
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(1) as (_, host):
        shutil.copytree(tiny_model, host.disk / "model")
        certificate(host.disk)
        host.run("stagecoach", "up")
        yield host


@pytest.fixture(autouse=True)
def front_has_the_port(member):
    def has_it():
        front = view_of(member).front
        return front and front.urls == ["http://127.0.0.1:8000"]

    wait_until(has_it)
    yield
    wait_until(has_it)


def assert_answers(host, scheme, model):
    def ask():
        body = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "ignore_eos": True}
        options = {"json": body | {"return_token_ids": True}, "verify": False, "trust_env": False}
        try:
            reply = host.call(httpx.post, f"{scheme}://127.0.0.1:8000/v1/completions", **options)
        except httpx.TransportError:
            return None
        return reply.status_code == 200 and reply.json()["choices"][0]["token_ids"]

    assert wait_until(ask, 200, every_s=0.5) == tiny.oracle_greedy(model, PROMPT, 5)


def test_status_needs_no_model(member):
    wait_until(lambda: view_of(member).own.bytes_per_s)
    state = json.loads(member.run("stagecoach", "status", "--json", code=1).stdout)
    [own] = state["members"]
    assert (state["state"], own["name"], own["state"]) == ("idle", "host1", "ready")
    assert own["bytes_per_s"] and own["memory_bytes"] and own["versions"]["Stagecoach"]


def test_llm_uses_the_cluster_though_ray_was_imported_first(member, tiny_model):
    lines = member.run("python", "-c", SCRIPT).stdout.splitlines()
    right = tiny.oracle_greedy(tiny_model, PROMPT, 5)
    addresses = member.address, member.address, "127.0.0.1"
    assert list(map(json.loads, lines)) == [[address, right] for address in addresses]


def test_commands_reach_two_replicas_over_https(member, tiny_model):
    refused = member.run("stagecoach", "serve", MODEL, HTTPS[0], code=1)
    assert "holds no private key" in refused.stderr
    flags = "--detach", "--replicas=2", "--spares=0", "--stages=1", "--host=0.0.0.0"
    said = member.run("stagecoach", "serve", MODEL, *flags, *HTTPS).stdout
    assert f"at https://{member.address}:8000/v1" in said
    assert_answers(member, "https", tiny_model)
    said = member.run("stagecoach", "status").stdout
    assert "replica 1 of 2: ready" in said and "host1 holds 4 layers" in said
    changed = member.run("stagecoach", "repartition", "--layers=1,3", "--replica=1", "--json")
    assert [json.loads(changed.stdout)[key] for key in ("replica", "moves")] == [1, 1]
    member.run("stagecoach", "drain", "host1", "--undo")
    member.run("stagecoach", "stop")


def test_a_private_server_borrows_it(member, tiny_model):
    server = member.start("stagecoach", "serve", MODEL, "--address=local", "--spares=0", *HTTPS)
    assert_answers(member, "https", tiny_model)
    assert any("at https://127.0.0.1:8000/v1" in line for line in server.stdout)
    psutil.Process(server.pid).children()[0].terminate()
    assert server.wait(60) == 0


def test_a_job_borrows_it(member, tiny_model):
    job = DASHBOARD, "--no-wait", "--submission-id=own", "--", "stagecoach", "serve", MODEL
    member.run(*AS_ADMIN, "ray", "job", "submit", *job, "--spares=0", *HTTPS)
    assert_answers(member, "https", tiny_model)
    member.run(*AS_ADMIN, "ray", "job", "stop", DASHBOARD, "own")


def test_serve_deploy_takes_it(member, tiny_model):
    config = yaml.safe_load((Path(__file__).parents[2] / "configs/ray/serve.yaml").read_text())
    config["applications"][0]["args"] = {"model": MODEL, "spares": 0}
    (member.disk / "serve.yaml").write_text(yaml.safe_dump(config))
    member.run(*AS_ADMIN, "serve", "deploy", DASHBOARD, "serve.yaml")
    assert_answers(member, "http", tiny_model)
    assert "model: ready" in member.run("stagecoach", "status").stdout
    member.run(*AS_ADMIN, "serve", "shutdown", DASHBOARD, "--yes")

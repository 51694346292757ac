"""The command line, from a checkout and once installed elsewhere."""

import contextlib
import json
import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from benchmarks.launch import free_port
from cluster.config import load_settings
from serving.cli import main
from tests.support import tiny
from tests.support.live import assert_like_transformers, events, is_running, wait_until

ROOT = Path(__file__).parents[2]
HOME = str(ROOT / "configs/clusters/home.yaml")


@pytest.fixture
def stagecoach(capsys, monkeypatch):
    monkeypatch.setattr("serving.cli.stop_on_signals", lambda: None)

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert exited.value.code == code, err
        return err if code else out

    return run


def test_mistakes_get_one_clear_line(stagecoach, tiny_model, tmp_path):
    (config := tmp_path / "bad.yaml").write_text(f"model: {tiny_model}\nstagse: 2\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, free = taken.getsockname()[1], f"--port={free_port()}"
        for arguments, words in [
            (["serve", "./no-such-model", free], "there is no folder ./no-such-model"),
            (["serve", "not a name", free], "it is not a valid Hub id"),
            (["serve", tmp_path, free], "has no config.json"),
            (["serve", tiny_model, free, "--stages=9"], "cannot split 4 layers over 9 stages"),
            (["serve", tiny_model, free, "--layers=1,2"], "add up to 3, but the model has 4"),
            (["serve", tiny_model, f"--port={port}"], f"port {port}: Address already in use"),
            (["serve", config], "unknown key 'stagse' (did you mean 'stages'?)"),
            (["serve", tiny_model, "--link=wifi"], "link should be 'auto', 'ray' or 'collective'"),
            (["plan", tiny_model, f"--address=127.0.0.1:{free_port()}"], "no Ray answers at"),
            (["plan", tiny_model, "--cluster", HOME, "--device=cuda"], "no node has a free GPU"),
            (["generate", tiny_model, "--prompt=a", "--top-p=2"], "top_p"),
            (["shard", tiny_model, tmp_path, "--stages=2"], str(tmp_path)),
            (["consolidate", tiny_model, tmp_path / "out"], "not a distributed checkpoint"),
            (["status", f"--url=127.0.0.1:{free_port()}"], "no Stagecoach answers at"),
        ]:
            *before, last = stagecoach(*arguments, code=1).splitlines()
            assert last.startswith("stagecoach: error: ") and words in last
            assert len(before) <= 1, before
    assert stagecoach("serve", "m", "--stage=2", code=2).count("\n") == 1


def test_a_plan_needs_only_a_config(stagecoach, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | heads))
    gpus = "--cluster", ROOT / "configs/clusters/8x24gb.yaml"
    report = json.loads(stagecoach("plan", tmp_path, *gpus, "--json"))
    stages = report["stages"]
    assert [s["start_layer"] for s in stages] + [80] == [0] + [s["end_layer"] for s in stages]
    assert [(s["has_embedding"], s["has_lm_head"]) for s in (stages[0], stages[-1])] == [
        (True, False),
        (False, True),
    ]
    assert len(stages) == 8 and report["proposal"]["tp"] > 1
    rates = report["tokens_per_second"]
    assert rates["crowd"] > 10 * rates["one_stream"] > 0
    refusal = stagecoach("plan", tmp_path, "--cluster", HOME, code=1)
    assert "does not fit" in refusal and "GB short" in refusal and "--dtype bfloat16" in refusal


def test_a_plan_shows_partitions_and_schedules(stagecoach):
    drawn = stagecoach("plan", ROOT / "configs/partition.yaml", "--cluster", HOME)
    for words in ("vision layer 0-2", "language layer 0-1 (full recompute)", "language mtp 30"):
        assert words in drawn
    drawn = stagecoach("plan", ROOT / "configs/v-placement.yaml", "--cluster", HOME)
    assert "embed+0-6, 26-29+head" in drawn and " ms" in drawn
    flags = "--cluster", HOME, "--offsets", "-3,3", "--json"
    assert json.loads(stagecoach("plan", tiny.SMOLLM2, *flags))["stages"][0]["end_layer"] == 12


def test_the_kuberay_example_holds_valid_settings():
    service = yaml.safe_load((ROOT / "configs/ray/rayservice.yaml").read_text())["spec"]
    from ray.serve.schema import ServeDeploySchema

    [application] = ServeDeploySchema(**yaml.safe_load(service["serveConfigV2"])).applications
    [workers] = service["rayClusterConfig"]["workerGroupSpecs"]
    assert load_settings(**application.args).split.stages == workers["replicas"]
    # A worker that is ready gets traffic, and has no proxy to answer it.
    assert "readinessProbe" not in workers["template"]["spec"]["containers"][0]


def test_a_default_pool_on_cpus_is_no_larger_than_is_useful(stagecoach, tmp_path):
    (roomy := tmp_path / "roomy.yaml").write_text("nodes: [{name: a, cores: 2, memory_gb: 500}]")

    def kv_bytes(*flags):
        plan = stagecoach("plan", tiny.SMOLLM2, "--cluster", roomy, "--stages=1", "--json", *flags)
        return json.loads(plan)["stages"][0]["kv_bytes"]

    assert kv_bytes() == kv_bytes("--kv-cache-tokens=65536") < 3.1e9
    assert kv_bytes("--kv-cache-tokens=524288") == 8 * kv_bytes()


def install(folder, what):
    """An environment with our dependencies, but without the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", what], check=True)
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = [folder / "bin/python", "-c", "import serving; print(serving.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(packages))
    return folder / "bin/stagecoach"


@contextlib.contextmanager
def server(program, *arguments):
    """The test must stop it."""
    port, log = free_port(), program.with_name("log")
    with log.open("w") as output:
        process = psutil.Popen(
            [program, "serve", *arguments, f"--port={port}", "--spares=0"],
            stdout=output,
            stderr=output,
            cwd=program.parent,
            start_new_session=True,
        )
    try:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, 400)
        assert f"at http://127.0.0.1:{port}/" in log.read_text(), log.read_text()
        family = process.children(recursive=True)
        yield f"http://127.0.0.1:{port}", process, family, log
        assert process.wait(60) == 0
        assert not list(filter(is_running, family))
        assert "Traceback" not in log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    copy = tmp_path_factory.mktemp("sources")
    for name in ("cluster", "configs", "serving"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def program(sources, tmp_path_factory):
    """From a wheel, which is built from the sdist."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--outdir", folder, sources]
    subprocess.run(build, check=True, capture_output=True)
    return install(folder / "env", next(folder.glob("*.whl")))


def test_from_a_wheel_it_serves_smollm2_to_the_openai_client(program):
    config = "configs/smollm2-135m.yaml"  # The package's own, since this is not the checkout.
    with server(program, config, "--shutdown-wait=200") as (url, process, _, log):
        wait_until(lambda: f"{url}/dashboard" in log.read_text())
        assert all(s in log.read_text() for s in ("loading the stages", "embed+0-", "-29+head"))
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        asked = {"model": tiny.SMOLLM2, "messages": question, "temperature": 0}
        [choice] = client.chat.completions.create(
            **asked, logprobs=True, top_logprobs=20, extra_body={"return_token_ids": True}
        ).choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        tops = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
        assert_like_transformers(tiny.SMOLLM2, choice.prompt_token_ids, choice.token_ids, tops)
        pieces = client.chat.completions.create(**asked, stream=True)
        assert "".join(piece.choices[0].delta.content for piece in pieces) == choice.message.content

        # Here the replica holds the port itself, and must see a client leave.
        for streamed in (True, False):
            body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": streamed}
            request = httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=1)
            with contextlib.suppress(httpx.ReadTimeout), request as reply:
                next(reply.iter_lines())
            wait_until(lambda: httpx.get(f"{url}/v1/pipeline").json()["kv_used_tokens"] == 0, 20)

        moved = [program, "repartition", "--layers=12,18", f"--url={url}"]
        assert "12-29+head" in subprocess.check_output(moved, text=True)

        os.kill(httpx.get(f"{url}/v1/pipeline").json()["stages"][0]["pids"][0], signal.SIGKILL)
        wait_until(lambda: httpx.get(f"{url}/health").status_code == 503, 20)  # With no traffic.
        assert "its process died" in httpx.get(f"{url}/health").json()["detail"]
        wait_until(lambda: "lost: stage 0 (layers 0-11)" in log.read_text())

        body |= {"max_tokens": 100, "stream": True, "return_token_ids": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=200) as reply:
            assert reply.status_code == 200  # It waited for the recovery.
            os.killpg(process.pid, signal.SIGTERM)  # As a service manager does.
            wait_until(lambda: httpx.get(f"{url}/health").json()["state"] == "stopping")
            assert httpx.post(f"{url}/v1/completions", json=body).status_code == 503
            choices = [choice for chunk in events(reply) for choice in chunk["choices"]]
        assert sum(len(choice["token_ids"]) for choice in choices) == 100


@pytest.mark.slow
def test_from_a_git_url_it_serves(sources, tiny_model, tmp_path):
    git = ["git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    program = install(tmp_path / "env", f"git+file://{sources}")
    with server(program, tiny_model, "--route-prefix=/llm") as (url, process, family, _):
        body = {"prompt": [3, 4], "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        [choice] = httpx.post(f"{url}/llm/v1/completions", json=body).json()["choices"]
        assert choice["token_ids"] == tiny.oracle_greedy(tiny_model, [3, 4], 16)

        # With a local folder there is no Hub to talk to, and so nobody at all.
        connections = [c for p in filter(is_running, family) for c in p.net_connections()]
        peers = {c.raddr.ip.removeprefix("::ffff:") for c in connections if c.raddr}
        assert peers and peers <= {"127.0.0.1", "::1"}
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.


def run_in(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def test_outside_the_checkout_the_readmes_first_command_prints_its_plan(program, tmp_path):
    command, *shown = (ROOT / "README.md").read_text().split("```")[1].splitlines()[1:]
    printed = run_in(tmp_path, program, *command.split()[2:]).splitlines()
    assert len(shown) > 4 and set(shown) <= set(printed)


def test_every_example_that_the_manual_names_is_in_the_wheel(program):
    [package] = program.parents[1].glob("lib/*/site-packages/serving")
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    named = {name for page in pages for name in re.findall(r"configs/[\w/.-]*\w", page.read_text())}
    assert len(named) > 5 and [name for name in named if not (package / name).exists()] == []


def test_an_example_never_stands_in_for_a_file_of_the_users_own(stagecoach, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = "plan", ROOT / "configs/70b", "--cluster=configs/clusters/home.yaml"
    assert "example configs/clusters/home.yaml" in stagecoach(*plan, code=1)
    (tmp_path / "configs").mkdir()
    assert "cannot read configs/clusters/home.yaml" in stagecoach(*plan, code=1)


def test_the_version_is_the_wheels_and_needs_no_installation(program, sources, tmp_path):
    [installed] = program.parents[1].glob("lib/*/site-packages/stagecoach_serve-*.dist-info")
    right = f"stagecoach {installed.stem.partition('-')[2]}\n"
    assert run_in(tmp_path, program, "--version") == right
    # As in a Ray job: the source alone, and no metadata of any package.
    job = (
        "import importlib.metadata as m, runpy, sys; m.Distribution.discover = lambda **_: iter(())"
        "\ntry: runpy.run_module('serving', run_name='__main__')"
        "\nfinally: print(*{'torch', 'ray', 'transformers'} & sys.modules.keys(), end='')"
    )
    assert run_in(sources, sys.executable, "-c", job, "--version") == right

"""Two hosts that have different models at one path."""

import contextlib
import json
import shutil

import pytest
import torch

from tests.cluster.jobs import ask, assert_serves, homes, log_with, stop_job, submit
from tests.parity.gguf.test_mmproj import PARTS, QWEN
from tests.parity.test_images import GREEDY, assert_as_transformers
from tests.support import tiny
from tests.support.damage import flip_a_bit
from tests.support.hosts import DISK, HEAD, WORKER
from tests.support.live import wait_until
from tests.support.multimodal import asking

pytestmark = pytest.mark.usefixtures("idle")

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def no_copies(machines):
    for host in machines:
        shutil.rmtree(host.disk / "cache/stagecoach/copies", ignore_errors=True)


@contextlib.contextmanager
def serving(head, name):
    flags = "--stages=2", f"--nodes={HEAD},{WORKER}", "--spares=0", "--kv-mirror=off"
    submit(head, name, "serve", f"{DISK}/{name}", *flags, "--rebalance=never")
    try:
        log_with(head, name, "Serving")
        yield
    finally:
        stop_job(head, name)


def recovers_from_killing(head, host):
    before = ask(head, "/v1/pipeline").json()["recoveries"]
    for process in host.processes("StageWorker"):
        process.kill()
    wait_until(lambda: ask(head, "/v1/pipeline").json()["recoveries"] > before, every_s=0.5)
    return homes(head) == [HEAD, WORKER]


@pytest.mark.slow
def test_only_the_commands_model_is_ever_served(head, worker, tiny_model):
    ours, theirs = (shutil.copytree(tiny_model, host.disk / "twins") for host in (head, worker))
    tiny.save_model(theirs, dtype=torch.bfloat16, tie_word_embeddings=True, rms_norm_eps=1.0)
    flip_a_bit(theirs / WEIGHTS, -1, 6)  # In the last stage's norm.
    with serving(head, "twins"):
        assert_serves(head, "", tiny_model)

        # The worker has copies of its tensors, and the head's stage has its own in memory.
        shutil.copytree(theirs, ours, dirs_exist_ok=True)
        assert recovers_from_killing(head, worker)
        assert_serves(head, "", tiny_model)

        for process in head.processes("StageWorker"):
            process.kill()
        wait_until(lambda: "was altered" in ask(head, "/health").text, every_s=0.5)
        health = ask(head, "/health")
        assert health.status_code == 503 and "no other could give it" in health.text

        shutil.copy(f"{tiny_model}/{WEIGHTS}", theirs)
        wait_until(lambda: homes(head), every_s=0.5)
        assert_serves(head, "", tiny_model)


@pytest.mark.slow
def test_a_worker_with_another_mmproj_file_of_that_name_copies_the_commands(head, worker):
    _, theirs = (shutil.copytree(QWEN, host.disk / "eyes") for host in (head, worker))
    shutil.copy(QWEN.with_name("gemma3") / "mmproj.gguf", theirs)
    flags = "--stages=1", f"--nodes={WORKER}", "--spares=0", "--activations=exact"
    submit(head, "eyes", "serve", f"{DISK}/eyes/model.gguf", *flags, "--kv-mirror=off")
    try:
        log_with(head, "eyes", "Serving")
        assert homes(head) == [WORKER]
        body = GREEDY | {"messages": asking(*PARTS), "max_tokens": 4}
        reply = ask(head, "/v1/chat/completions", body).json()
    finally:
        stop_job(head, "eyes")
    assert_as_transformers(reply, tuple(json.loads((QWEN / "answer.json").read_text())))


@pytest.mark.slow
def test_weights_that_only_a_worker_has_are_pinned_too(head, worker, tiny_model):
    shutil.copytree(tiny_model, head.disk / "far", ignore=shutil.ignore_patterns(WEIGHTS))
    theirs = shutil.copytree(tiny_model, worker.disk / "far")
    with serving(head, "far"):
        assert_serves(head, "", tiny_model)
        flip_a_bit(theirs / WEIGHTS, -1, 6)
        for process in worker.processes("StageWorker"):
            process.kill()
        wait_until(lambda: "was altered" in ask(head, "/health").text, every_s=0.5)

"""The only machine that has the model loses its disk, and the other has covered it."""

import shutil

import pytest

from tests.cluster.jobs import PROJECT, PROMPT, ask, log_with, stagecoach, stop_job, submit
from tests.parity.gguf.samples import sample
from tests.support.damage import flip_a_bit
from tests.support.hosts import DISK, HEAD, RAY_ADDRESS
from tests.support.live import wait_until

pytestmark = pytest.mark.usefixtures("idle")

_LISTING = """
import sys
from pathlib import Path
from cluster.config import load_settings
from cluster.runtime import pinned_model
from cluster.runtime.model_info import inspect_model
from serving.local import LocalPipeline

settings, path = load_settings(**{given}), Path("/mnt/listing")
if sys.argv[1] == "pack":
    path.write_bytes(pinned_model.pack(inspect_model(settings)))
else:
    local = LocalPipeline(pinned_model.unpack(path.read_bytes(), settings), settings, bool)
    print("state:", local.pipeline.state)
    local.close()
"""


def only_on_the_head(head, kind, tiny_model):
    """Returns the settings that name it."""
    (folder := head.disk / "only").mkdir()
    if kind == "gguf":
        shutil.copy(sample("qwen3"), folder)
        return {"model": f"{DISK}/only/qwen3.gguf"}
    if kind == "hub":
        shutil.copytree(tiny_model, folder / "snapshots" / ("b" * 40))
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("b" * 40)
        (head.disk / "hub").mkdir(exist_ok=True)
        (head.disk / "hub" / "models--someone--only").symlink_to(f"{DISK}/only")
        return {"model": "someone/only"}
    if kind == "shards":
        stagecoach(head, "shard", "model", f"{DISK}/only/shards", "--layers=3,1")
        return {"model": f"{DISK}/only/shards"}
    shutil.copytree(tiny_model, folder / "model")
    flip_a_bit(shutil.copytree(tiny_model, folder / "draft") / "model.safetensors", -1)
    return {"model": f"{DISK}/only/model", "draft": f"{DISK}/only/draft"}


def is_covered(head):
    losses = ask(head, "/v1/pipeline").json()["cover"]["losses"]
    return losses and not any(loss["missing_bytes"] for loss in losses) and losses


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "draft", "shards", "hub"])
def test_a_recovery_and_a_start_need_only_another_nodes_copies(head, worker, tiny_model, kind):
    def tokens():
        body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return ask(head, "/v1/completions", body).json()["choices"][0]["token_ids"]

    def listing(action):
        job = "ray", "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir=.", "--"
        return head.run(*job, "python", f"{DISK}/listing.py", action, cwd=PROJECT).stdout

    def lose_the_heads_disk():
        for name in (
            "only",
            *(f"cache/stagecoach/{k}" for k in ("copies", "headers", "configs", "weights")),
        ):
            shutil.rmtree(head.disk / name, ignore_errors=True)

    lose_the_heads_disk()
    shutil.rmtree(copies := worker.disk / "cache/stagecoach/copies", ignore_errors=True)
    given = only_on_the_head(head, kind, tiny_model)
    given |= {"stages": 1, "nodes": HEAD, "spares": 0, "kv_mirror": "off"}
    (head.disk / "listing.py").write_text(_LISTING.format(given=given | {"address": RAY_ADDRESS}))
    listing("pack")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items() if key != "model"]
    submit(head, f"cover-{kind}", "serve", given["model"], *flags, "--cover=on")
    try:
        log_with(head, f"cover-{kind}", "Serving")
        expected = tokens()
        of_head, of_worker = wait_until(lambda: is_covered(head), every_s=0.5)
        assert "it is the head" in of_head["detail"] and of_worker["served"] == "fully"

        if kind == "gguf":
            copy = max(copies.glob("*/*"), key=lambda path: path.stat().st_size)
            sound = copy.read_bytes()
            flip_a_bit(copy, 0)
            wait_until(lambda: copy.exists() and copy.read_bytes() == sound, every_s=0.5)

        lose_the_heads_disk()
        for process in head.processes("StageWorker"):
            process.kill()
        assert tokens() == expected and ask(head, "/v1/pipeline").json()["recoveries"]
    finally:
        stop_job(head, f"cover-{kind}")
    lose_the_heads_disk()
    assert "state: ready" in listing("start")

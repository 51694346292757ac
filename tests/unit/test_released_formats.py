"""What the release wrote, and what users wrote for it, still opens whole."""

import asyncio
import json
import shutil
import signal
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from cluster import consolidate_checkpoint, load_distributed_checkpoint, save_distributed_checkpoint
from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from serving.batch.fingerprint import AS_STORED, model_prefix
from serving.batch.job import resumed
from serving.cli import main
from tests.support.in_process import Chain

SAMPLES = Path(__file__).parents[1] / "support" / "released"
SHARDS, BATCH = SAMPLES / "shards-v3", SAMPLES / "batch"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())

WHOLE = torch.arange(24.0).reshape(4, 6)
TENSORS = {"column": WHOLE, "row": -WHOLE.bfloat16(), "norm": torch.arange(3)}
MOMENTS = {"column.exp_avg": WHOLE / 8}
SPLIT_DIMS = {"column": 0, "row": 1}
STATE = {"version": 2, "step": 300, "epoch": 2, "learning_rate": 0.001, "metadata": {"run": "a"}}


def share_of(tensors, rank):
    axes = SPLIT_DIMS | {"column.exp_avg": 0}
    return {
        name: t.chunk(2, axes[name])[rank] if name in axes else t for name, t in tensors.items()
    }


def assert_same(tensors, expected):
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def assert_shaped_as(today, released, where="plan"):
    """The same types throughout, and at least the same keys."""
    assert type(today) is type(released), where
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in today, f"{where} lost {key}"
            assert_shaped_as(today[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        for index, (new, old) in enumerate(zip(today, released, strict=False)):
            assert_shaped_as(new, old, f"{where}[{index}]")


def cuts_of(plan):
    stages = [(s["stage"], s["start_layer"], s["end_layer"], s["tp"]) for s in plan["stages"]]
    keys = "module", "kind", "number", "recompute"
    entries = [
        [[[entry[key] for key in keys] for entry in chunk] for chunk in stage]
        for stage in plan["partition"]
    ]
    return stages, entries, plan["backward_activation_bytes"]


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def prefix_of(folder=None, commit=None):
    return model_prefix(ModelSource(str(folder), commit))


@pytest.fixture
def stagecoach(monkeypatch, capsys):
    """Runs a command among the samples, and leaves this process as it was."""
    monkeypatch.chdir(SAMPLES)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        monkeypatch.setenv(name, "error")

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert ended.value.code == 0, printed.err
        return printed

    return run


@pytest.mark.parametrize("rank", [0, 1])
def test_a_version_2_checkpoint_loads_by_rank(rank):
    saved = load_distributed_checkpoint(SAMPLES / "checkpoint-v2", rank)
    assert_same(saved.model, share_of(TENSORS, rank))
    assert_same(saved.optimizer, share_of(MOMENTS, rank))
    named = saved.training_state, saved.world_size, saved.strategy, saved.split_dims
    assert named == saved[2:] == (STATE, 2, "TensorParallel", SPLIT_DIMS)


def test_a_version_2_checkpoint_consolidates(tmp_path):
    consolidate_checkpoint(SAMPLES / "checkpoint-v2", tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), TENSORS)
    assert_same(load_file(tmp_path / "optimizer.safetensors"), MOMENTS)
    assert json.loads((tmp_path / "training_state.json").read_text()) == STATE


def test_a_rank_saved_today_joins_one_that_the_release_saved(tmp_path):
    folder = shutil.copytree(SAMPLES / "checkpoint-v2", tmp_path / "mixed")
    options = {"training_state": STATE, "strategy": "TensorParallel", "split_dims": SPLIT_DIMS}
    model, optimizer = share_of(TENSORS, 0), share_of(MOMENTS, 0)
    save_distributed_checkpoint(folder, 0, 2, model, optimizer=optimizer, **options)
    consolidate_checkpoint(folder, tmp_path / "out")
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), TENSORS)


def test_version_3_shards_consolidate_to_their_model(stagecoach, tmp_path):
    stagecoach("consolidate", SHARDS, tmp_path)
    original = load_file(SAMPLES / "model" / "model.safetensors")
    assert_same(load_file(tmp_path / "model.safetensors"), original)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / name).read_bytes() == (SHARDS / name).read_bytes()


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_version_3_shards_load_by_rank(rank):
    saved = load_distributed_checkpoint(SHARDS, rank)
    assert_same(saved.model, load_file(SHARDS / f"rank_{rank}" / "model.safetensors"))
    assert (saved.world_size, saved.strategy) == (3, "PipelineTensorParallel")


def test_stages_run_version_3_shards_to_the_same_tokens():
    prompts, tokens = EXPECTED["greedy"]["prompts"], EXPECTED["greedy"]["tokens"]
    results = Chain(str(SHARDS), (0, 3, 4)).greedy(prompts, len(tokens[0]))
    assert [answer for answer, _ in results] == tokens


def test_the_settings_files_load_and_use_every_key():
    files = []
    for path in SAMPLES.glob("settings/*.yaml"):
        load_settings(path)
        files.append(yaml.safe_load(path.read_bytes()))
    released = json.loads((SAMPLES / "surface.json").read_text())["settings"]
    assert set().union(*files) >= {"model", *released}


@pytest.mark.parametrize("name", EXPECTED["plans"])
def test_settings_and_a_cluster_file_give_the_same_plan(stagecoach, name):
    case = EXPECTED["plans"][name]
    released = json.loads((SAMPLES / "plans" / f"{name}.json").read_text())
    today = json.loads(stagecoach(*case["command"].split()).out)
    assert_shaped_as(today, released)
    assert len(today["other_replicas"]) == len(released["other_replicas"])
    for key in case["fixes"]:
        if key == "cuts":
            assert cuts_of(today) == cuts_of(released)
        elif key in released:
            assert today[key] == released[key], key
        else:
            assert [s[key] for s in today["stages"]] == [s[key] for s in released["stages"]], key


def test_a_model_gives_its_rows_the_same_ids(tmp_path):
    # Large enough that only parts of it are read.
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 4000)
    assert EXPECTED["row_prefixes"] == {
        "model": prefix_of(SAMPLES / "model"),
        "shards-v3": prefix_of(SHARDS),
        "large file": prefix_of(tmp_path),
        "hub commit": prefix_of(commit="0123456789abcdef" * 2 + "01234567"),
    }


def test_a_finished_batch_is_left_as_it_is(stagecoach, tmp_path):
    target = shutil.copy(BATCH / "output.jsonl", tmp_path / "output.jsonl")
    with resumed(BATCH / "input.jsonl", target, prefix_of(SHARDS), [AS_STORED], {}) as job:
        assert job.done == job.total == len(rows_of(target))  # Or the command would start Ray.
    stagecoach("batch", SHARDS, "-i", BATCH / "input.jsonl", "-o", target)
    assert target.read_bytes() == (BATCH / "output.jsonl").read_bytes()


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut short", "from nothing"])
def test_a_batch_gets_the_same_rows_and_none_twice(tmp_path, is_cut):
    target, released = tmp_path / "output.jsonl", rows_of(BATCH / "output.jsonl")
    target.write_bytes(start := (BATCH / "output-cut.jsonl").read_bytes() if is_cut else b"")
    left = [row["response"] for row in released[start.count(b"\n") :] if row["response"]]

    async def reply(url, body):
        response = left.pop(0)
        return response["status_code"], response["body"]

    with resumed(BATCH / "input.jsonl", target, prefix_of(SHARDS), [AS_STORED], {}) as job:
        asyncio.run(job.run(reply, 1, lambda _: None))
    assert not left
    assert target.read_bytes().startswith(start[: start.rfind(b"\n") + 1])
    for new, old in zip(rows_of(target), released, strict=True):
        assert_shaped_as(new, old, "row")
        assert all(new[key] == old[key] for key in ("id", "custom_id", "response"))
        assert not old["error"] or new["error"]["code"] == old["error"]["code"]

"""`stagecoach batch` resumes only with the model and the settings that wrote its output."""

import asyncio
import json
import shutil

import pytest

from cluster.errors import BatchError
from serving.batch.job import resumed
from serving.cli.arguments import parse
from serving.cli.commands import batch
from tests.support.damage import flip_a_bit
from tests.unit.test_released_formats import BATCH, SHARDS


async def echo(url, body):
    return 200, body


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The whole command, but for its pipeline, with one line left to answer."""

    def run(model, *flags):
        batch.run(parse(["batch", str(model), f"-i{BATCH / 'input.jsonl'}", "-oout.jsonl", *flags]))
        rows = (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / "out.jsonl").write_text("".join(rows[:-1]))
        return list(map(json.loads, rows))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch, "_answer", lambda job, _: asyncio.run(job.run(echo, 1, print)))
    for name in "ab":
        (tmp_path / f"{name}.jinja").write_text(f"{{{{ messages }}}}\n{name}")
    return run


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def refusal(run, model, *flags):
    before = (model.parent / "out.jsonl").read_bytes()
    with pytest.raises(BatchError) as raised:
        run(model, *flags)
    assert (model.parent / "out.jsonl").read_bytes() == before
    return str(raised.value)


@pytest.mark.parametrize(
    ("then", "now", "words"),
    [
        ([], ["--chat-template=a.jinja"], "no --chat-template (this run has one)"),
        (["--chat-template=a.jinja"], [], "a --chat-template (this run has none)"),
        (["--chat-template=a.jinja"], ["--chat-template=b.jinja"], "another --chat-template"),
        ([], ["--kv-dtype=int8"], "--kv-dtype at its default (this run: int8)"),
        (["--max-model-len=64"], [], "--max-model-len 64 (this run: its default)"),
        ([], ["--tool-call-parser=hermes"], "--tool-call-parser"),
        ([], ["--max-images=0"], "--max-images"),
        (["--device=cuda"], ["--device=cpu"], "--device cuda (this run: cpu)"),
    ],
)
def test_another_setting_is_refused_by_name(run, model, then, now, words):
    run(model, *then)
    assert words in refusal(run, model, *now)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "config.json"]
)
def test_a_changed_file_is_refused_by_name(run, model, name):
    run(model)
    (model / name).write_text((model / name).read_text() + " ")
    assert f"made with another {name}. " in refusal(run, model)


def test_one_byte_of_weights_that_no_id_samples_is_refused(run, model):
    with (model / "model.safetensors").open("ab") as file:
        file.truncate(1 << 20)
    run(model)
    flip_a_bit(model / "model.safetensors", 5000)
    assert "made with other weights. " in refusal(run, model)


def test_weights_that_only_other_nodes_have_are_compared_once_the_pipeline_runs(tmp_path):
    def run(known_at_first, running):
        with resumed(
            BATCH / "input.jsonl", tmp_path / "out", "batch_req_", [""], known_at_first
        ) as job:
            job.output.confirm(running)
            asyncio.run(job.run(echo, 1, print))

    with pytest.raises(BatchError, match="the pipeline started with other weights"):
        run({"weights": "a"}, {"weights": "b"})
    run({}, {"weights": "a"})
    run({}, {"weights": "a"})
    with pytest.raises(BatchError, match="holds answers made with other weights"):
        run({}, {"weights": "b"})


def test_what_changes_no_answer_may_change(run, model, tmp_path):
    rows = run(model, "--chat-template=a.jinja")
    saved = "\ufeff" + (tmp_path / "a.jinja").read_text().replace("\n", "\r\n")
    (tmp_path / "b.jinja").write_bytes(saved.encode())
    flags = "--stages=2", "--draft=ngram", "--max-num-seqs=2", "--kv-dtype=auto"
    assert run(model.rename(tmp_path / "moved"), "--chat-template=b.jinja", *flags) == rows


@pytest.mark.parametrize("sample", ["output-cut.jsonl", "output-with-precision-cut.jsonl"])
def test_older_output_resumes_and_is_then_held_to_that_run(run, tmp_path, sample):
    shards = shutil.copytree(SHARDS, tmp_path / "shards")
    shutil.copy(BATCH / sample, tmp_path / "out.jsonl")
    old = list(map(json.loads, (BATCH / sample).read_text().splitlines()[:-1]))
    rows = run(shards, "--kv-dtype=bfloat16")
    whole = map(json.loads, (BATCH / "output.jsonl").read_text().splitlines())
    assert rows[: len(old)] == old and {r["id"] for r in rows} == {r["id"] for r in whole}
    assert "--kv-dtype bfloat16" in refusal(run, shards)

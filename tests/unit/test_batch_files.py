"""Batch files in and out, with replies that only echo their request."""

import asyncio
import json
import os
import random
import resource
import signal

import pytest

from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.errors import BatchError, PipelineError
from serving.batch.fingerprint import AS_STORED, model_prefix, precisions_of
from serving.batch.job import resumed
from serving.cli.arguments import parse
from serving.cli.commands import batch
from tests.parity.gguf.samples import sample

PREFIX = "batch_req_0123abcd"


def line(name, prompt="Ünï\u2028😀", **changes):
    fields = {"custom_id": name, "method": "POST", "url": "/v1/completions"}
    return json.dumps(fields | {"body": {"prompt": prompt}} | changes, ensure_ascii=False)


TEXT = "\n".join([line("a"), line("b"), "null", "null", line("a"), line("c")]) + "\n"


class Files:
    def __init__(self, folder):
        self.source, self.target, self.asked = folder / "in.jsonl", folder / "out.jsonl", []
        self.source.write_text(TEXT)
        self.model = ModelSource("m", None)

    async def echo(self, url, body):
        self.asked.append(body)
        return 200, body

    def run(self, reply=None, prefix=PREFIX, window=1, **settings):
        self.asked.clear()
        precision = precisions_of(load_settings("m", **settings).model, self.model)
        with resumed(self.source, self.target, prefix, precision, {}) as job:
            asyncio.run(job.run(reply or self.echo, window, lambda _: None))
        assert job.done == job.total
        return self.rows()

    def rows(self):
        return [json.loads(row) for row in self.target.read_bytes().splitlines()]

    def assert_refused(self, words, **options):
        before = self.target.read_bytes()
        with pytest.raises(BatchError, match=words):
            self.run(**options)
        assert self.target.read_bytes() == before


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", " \r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\n\ufeff").encode(),
        TEXT.rstrip().encode(),
        (TEXT + "\n \n").encode(),
    ],
)
def test_files_as_people_save_them(files, saved):
    clean = files.run()
    files.source.write_bytes(saved)
    assert files.run() == clean and not files.asked
    files.target.unlink()
    assert files.run() == clean


def test_blank_lines_get_no_row_but_are_counted_in_messages(files):
    clean = files.run()
    files.target.unlink()
    files.source.write_text("\n" + TEXT.replace("\n", "\n\n"))
    rows = files.run()
    assert [(r["id"], r["response"]) for r in rows] == [(r["id"], r["response"]) for r in clean]
    assert rows[2]["error"]["message"].startswith("line 6:")


@pytest.mark.parametrize(
    ("bad", "custom_id", "code"),
    [
        ("null", None, "invalid_request"),
        ("[1]", None, "invalid_request"),
        (line(7), None, "invalid_request"),
        (line("x", method="GET"), "x", "invalid_request"),
        (line("x", url=["/v1/completions"]), "x", "invalid_request"),
        (line("x", body="hello"), "x", "invalid_request"),
        (line("a", "again"), None, "duplicate_custom_id"),
        (line("x")[:-1], None, "invalid_json"),
        (line("x", "caf\udce9"), None, "invalid_json"),
        pytest.param("[" * 100_000, None, "invalid_json", id="deep"),
        pytest.param("9" * 5000, None, "invalid_json", id="digits"),
    ],
)
def test_a_bad_line_gets_an_error_row_and_the_rest_run(files, bad, custom_id, code):
    files.source.write_text("\n".join([line("a"), bad, line("b")]), errors="surrogateescape")
    first, row, last = files.run()
    assert (row["custom_id"], row["response"], row["error"]["code"]) == (custom_id, None, code)
    assert row["error"]["message"].startswith("line 2: ")
    assert first["response"]["status_code"] == last["response"]["status_code"] == 200


def test_an_answer_that_is_not_strict_json_fails_alone(files):
    files.source.write_text(line("a", float("nan")) + "\n" + line("b"))
    failed, answered = files.run()
    assert (failed["custom_id"], failed["error"]["code"]) == ("a", "server_error")
    assert answered["response"]["status_code"] == 200


def test_a_run_cut_at_any_byte_resumes_to_the_same_file(files, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rows, whole = files.run(), files.target.read_bytes()
    assert len({row["id"] for row in rows}) == 6
    for cut in range(len(whole) + 1):
        files.target.write_bytes(whole[:cut])
        files.run()
        assert files.target.read_bytes() == whole
        assert len(files.asked) == sum(
            bool(row["response"]) for row in rows[whole[: cut + 1].count(b"\n") :]
        )
    files.target.write_bytes(whole[: whole.index(b"\n") + 5] + b"\0" * 99)
    assert files.run() == rows


def test_ids_stay_as_stored_outputs_have_them(files):
    files.source.write_text(line("a", "hi") + "\nnull")
    assert [row["id"].removeprefix(PREFIX) for row in files.run()] == [
        "c6cc6d40b7f94ef997c7fa35",
        "4c2714c8262b5db3702bdb69",
    ]


def test_new_lines_and_deleted_rows_are_all_that_a_later_run_answers(files):
    kept = [row for row in files.run() if row["custom_id"] != "b"]
    files.target.write_text("\r\n".join(map(json.dumps, kept)))
    files.source.write_text(line("new", "first") + "\n" + TEXT)
    rows = files.run()
    assert rows[:5] == kept and [row["custom_id"] for row in rows[5:]] == ["new", "b"]


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b'{"id":1}', b"\0" * 9, TEXT.encode()])
def test_an_unrelated_file_is_left_alone(files, content):
    files.target.write_bytes(content)
    files.assert_refused(r"line 1 of .* is not a batch row")


def test_the_output_of_another_input_or_model_is_left_alone(files):
    files.run()
    files.target.write_bytes(files.target.read_bytes()[:-9])
    files.assert_refused("another model", prefix="batch_req_ffffffff")
    files.source.write_text(TEXT.replace(line("b"), line("b", "changed")))
    files.assert_refused(r"line 2 of .* does not ask")


def test_the_input_is_never_the_output(files):
    files.target.hardlink_to(files.source)
    files.assert_refused("is the input")


def test_two_runs_cannot_share_an_output(files):
    with resumed(files.source, files.target, PREFIX, [AS_STORED], {}):
        files.assert_refused("another run is writing")
    assert len(files.run()) == 6


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("missing", "out", "cannot read"),
        (".", "out", "plain file"),
        ("in.jsonl", ".", "plain file"),
        ("in.jsonl", "missing/out", "cannot write"),
    ],
)
def test_a_wrong_path_is_explained_and_leaves_nothing(files, tmp_path, source, target, words):
    files.source, files.target = tmp_path / source, tmp_path / target
    with pytest.raises(BatchError, match=words):
        files.run()
    assert os.listdir(tmp_path) == ["in.jsonl"]


def test_a_full_disk_stops_the_run_and_it_resumes(files):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        with pytest.raises(BatchError, match="cannot write"):
            files.run(window=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len({row["id"] for row in files.run()}) == len(files.rows()) == 6


def test_a_lost_pipeline_stops_the_run_and_no_more_than_the_window_is_held(files):
    rng, held, sizes = random.Random(0), set(), []
    files.source.write_text("\n".join(line(str(index), index) for index in range(300)))

    async def flaky(url, body):
        held.add(body["prompt"])
        sizes.append(len(held))
        try:
            for _ in range(rng.randrange(20)):
                await asyncio.sleep(0)
        finally:
            held.remove(body["prompt"])
        return (503, {"error": {"message": "lost"}}) if body["prompt"] == 150 else (200, body)

    with pytest.raises(PipelineError, match="lost"):
        files.run(flaky, window=8)
    written = len(files.rows())
    assert max(sizes) == 8 and not held and 140 < written < 300
    rows = files.run()
    assert len(files.asked) == 300 - written
    assert sorted(int(row["custom_id"]) for row in rows) == list(range(300))
    assert all(row["response"]["body"] == {"prompt": int(row["custom_id"])} for row in rows)


def model_folder(folder, weights=b"1"):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(b"0" * 900_000 + weights * 100_000)
    return str(folder)


def test_a_model_is_known_by_its_content_and_not_its_path(tmp_path):
    first, moved, tuned = (
        model_prefix(ModelSource.find(model_folder(tmp_path / name, weights)))
        for name, weights in (("a", b"1"), ("b", b"1"), ("c", b"2"))
    )
    assert first == moved == "batch_req_de9bcec3" != tuned
    assert model_prefix(ModelSource("a/b", "1" * 40)) != model_prefix(ModelSource("a/b", "2" * 40))


def test_a_finished_job_starts_no_pipeline_and_says_where_its_output_is(
    tmp_path, monkeypatch, capsys
):
    copy = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    model = model_folder(copy / "model")  # No pipeline could start from it.
    Files(copy).run(prefix=model_prefix(ModelSource.find(model)))
    monkeypatch.chdir(copy)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    rows, kept = (copy / "out.jsonl").read_text(), tmp_path / "data/stagecoach/batch/_ray_pkg_1"
    for _ in range(2):
        batch.run(parse(["batch", "model", "-i", "in.jsonl", "-o", "out.jsonl"]))
        said = capsys.readouterr().err
        assert (
            f"6 of 6 lines have a row in {kept}/out.jsonl\n3 with an error, first: line 3" in said
        )
        assert (copy / "out.jsonl").read_text() == rows
        (copy / "out.jsonl").unlink()  # As Ray does, when it deletes its copy.
    assert (kept / "out.jsonl").read_text() == rows


def test_a_run_is_not_resumed_with_weights_that_are_rounded_differently(files):
    rows = files.run(quantize="int8")
    files.assert_refused(
        "made with --quantize int8, but this run has --quantize int4", quantize="int4"
    )
    files.assert_refused("this run has the stored weights")
    files.assert_refused(
        "this run has --dtype float16 --quantize int8", quantize="int8", dtype="float16"
    )
    assert files.run(quantize="int8", stages=3) == rows


def test_rows_that_do_not_say_their_precision_resume_with_any(files):
    rows = [{k: v for k, v in row.items() if k != "precision"} for row in files.run()]
    files.target.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert files.run(quantize="int4") == rows


@pytest.mark.parametrize(
    ("earlier", "asked", "later"),
    [
        ("--activations int8", "auto", "--activations int8"),
        (AS_STORED, "auto", AS_STORED),
        (AS_STORED, "exact", AS_STORED),
        (None, "auto", AS_STORED),
    ],
)
def test_rows_of_a_quantized_gguf_file_keep_their_arithmetic(files, earlier, asked, later):
    files.model = ModelSource.find(str(sample("dense")))
    first, *rest = files.run()
    assert {row["precision"] for row in (first, *rest)} == {"--activations int8"}
    files.assert_refused("made with --activations int8, but this run has the", activations="exact")
    del first["precision"]
    files.target.write_text(json.dumps(first | ({"precision": earlier} if earlier else {})) + "\n")
    assert [row["precision"] for row in files.run(activations=asked)[1:]] == [later] * len(rest)
    if later == AS_STORED:
        files.assert_refused("this run has --activations int8", activations="int8")

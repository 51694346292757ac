"""`stagecoach batch` on a real pipeline: killed, and then resumed."""

import contextlib
import json
import sys

import psutil

from serving.cli.arguments import parse
from serving.cli.commands import batch
from tests.support import tiny
from tests.support.live import wait_until

COUNT = 60


def request(name, url="/v1/completions", **body):
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | body
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def test_a_killed_run_resumes_and_answers_each_line_once(tiny_model, tmp_path, monkeypatch):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    messages = [{"role": "user", "content": "Hi"}]
    lines = [
        request("chat", "/v1/chat/completions", messages=messages, max_tokens=4),
        request("wrong url", "/v1/embeddings", input="a"),
        request("streamed", prompt="a", stream=True),
        None,
        [1],
        request("chat", prompt="again"),
        *(request(str(index), prompt=[index], max_tokens=40) for index in range(COUNT)),
    ]
    source.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    arguments = ["batch", tiny_model, f"-i{source}", f"-o{target}", "--stages=1", "--spares=0"]

    # One request at a time, so that plenty is left when the kill comes.
    run = psutil.Popen([sys.executable, "-m", "serving", *arguments, "--max-num-seqs=1"])
    try:
        wait_until(lambda: run.poll() is not None or _rows(target) >= 9, seconds=300)
    finally:
        for process in [run, *run.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        run.wait()
    kept = target.read_bytes().splitlines(keepends=True)
    assert 9 <= len(kept) < len(lines)
    target.write_bytes(b"".join(kept[:-1]) + kept[-1][:50])

    monkeypatch.setattr("serving.cli.starting.stop_on_signals", lambda: None)
    batch.run(parse(arguments))
    written = target.read_bytes().splitlines(keepends=True)
    assert written[: len(kept) - 1] == kept[:-1] and len(written) == len(lines)
    rows = [json.loads(row) for row in written]
    errors = sorted(row["error"]["message"][:6] for row in rows if row["error"])
    assert errors == ["line 4", "line 5", "line 6"]
    answers = {row["custom_id"]: row["response"] for row in rows if not row["error"]}
    statuses = {name: answer["status_code"] for name, answer in answers.items()}
    good = dict.fromkeys(["chat", *map(str, range(COUNT))], 200)
    assert statuses == good | {"wrong url": 404, "streamed": 400}
    [chat] = answers["chat"]["body"]["choices"]
    assert chat["prompt_token_ids"].count(tiny.BOS) == 1
    for name in ("chat", "0", str(COUNT - 1)):
        [choice] = answers[name]["body"]["choices"]
        prompt, tokens = choice["prompt_token_ids"], choice["token_ids"]
        assert name == "chat" or prompt == [int(name)]
        assert tokens == tiny.oracle_greedy(tiny_model, prompt, len(tokens))


def _rows(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0

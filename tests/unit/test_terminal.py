"""At any width, and in a pipe, what a reader would copy is on one line and whole."""

import io
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from serving.cli import main, remote
from serving.cli.commands import doctor
from serving.cli.display.progress import Progress
from serving.cli.display.tables import laid_out
from serving.cli.display.terminal import note, wrapped
from tests.unit.test_released_surface import command_parsers

CONFIGS = Path(__file__).parents[2] / "configs"
WIDTHS = [80, 60, 44, None]  # None is a pipe.
IPV4, IPV6 = "192.168.100.200", "fd00:1234:5678:9abc:def0:1234:5678:9abc"


class Screen(io.StringIO):
    encoding = "utf-8"

    def __init__(self, width):
        super().__init__()
        self.width = width

    def isatty(self):
        return self.width is not None

    def assert_shows(self, *whole):
        text = re.sub(r"\x1b\[[\d;?]*\w", "", self.getvalue())
        assert [part for part in whole if part not in text] == []
        assert "…" not in text
        for line in text.splitlines():
            assert not self.width or cell_len(line) <= self.width or " " not in line.strip(), line


@pytest.fixture(params=WIDTHS)
def run(request, monkeypatch):
    """Calls a function, and returns the screen that it wrote to."""
    monkeypatch.setenv("COLUMNS", str(request.param or 80))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("serving.cli.stop_on_signals", lambda: None)

    def run(function, *arguments):
        screen = Screen(request.param)
        with monkeypatch.context() as patched:
            patched.setattr(sys, "stdout", screen)
            patched.setattr(sys, "stderr", screen)
            function(*arguments)
        return screen

    return run


def command(*arguments):
    with pytest.raises(SystemExit):
        main(list(map(str, arguments)))


def test_a_plan_and_a_refusal(run):
    plan = command, "plan", CONFIGS / "70b", "--cluster"
    figures = "embed+0-34", "67-79+head", "80 GB GPU", "62.0 GB", "218,491", "16.7 ms", "predicted"
    run(*plan, CONFIGS / "clusters/lab.yaml").assert_shows(*figures)
    refusal = run(*plan, CONFIGS / "clusters/home.yaml")
    refusal.assert_shows("141.1 GB", "1024 tokens", "--quantize int4")
    assert refusal.width or refusal.getvalue().count("\n") == 1


def test_status(run):
    stage = {
        "device": "cuda", "device_name": "NVIDIA GeForce RTX 4090", "weight_bytes": 23.4e9,
        "kv_bytes": 512e6, "kv_capacity_tokens": 1_234_567, "predicted_step_ms": 1234.5,
        "start_layer": 0, "end_layer": 61, "has_embedding": True, "has_lm_head": True,
    }  # fmt: skip
    lost = f"stage 1 (layers 30-60) on node {IPV6} is lost: run `stagecoach join {IPV4}:6379`"
    state = {
        "model": "unsloth/Qwen3-235B-A22B-GGUF:Q2_K", "state": "ready", "detail": "", "replicas": 1,
        "replica": 0, "requests_running": 1, "requests_waiting": 0, "kv_used_tokens": 100_000,
        "kv_cache_tokens": 1_234_560, "drained": [IPV4, IPV6],
        "stages": [stage | {"stage": n, "address": a} for n, a in enumerate([IPV4, IPV6])],
        "events": [{"time": 0, "kind": "lost", "detail": lost}],
    }  # fmt: skip
    screen = run(remote.show, [state], False)
    screen.assert_shows(state["model"], "embed+0-60+head", "23.4 GB", "512 MB", "1,234,567")
    screen.assert_shows("1234.5 ms", "1,234,560 KV", f"`stagecoach join {IPV4}:6379`")
    assert screen.getvalue().count(IPV6) == 3


def test_doctor(run):
    node = {
        "cpus": 128, "gpus": 8, "gpu_name": "NVIDIA H100 80GB HBM3", "interface": "enp129s0f0np0",
        "instructions": "AVX-512 VNNI", "free_memory_bytes": 1012.3e9, "model": "ok",
        "versions": {"python": "3.11.7", "stagecoach-serve": "0.1.0", "transformers": "5.27.0"},
    }  # fmt: skip
    report = {
        "nodes": [node | {"address": address} for address in (IPV4, IPV6)],
        "links": [{"from": IPV4, "to": IPV6, "latency_s": 0.01234, "bytes_per_s": 117e6}],
        "warnings": [],
        "problems": [f"{IPV4} cannot reach port 10002 of {IPV6}: no answer in 20 s"],
    }
    screen = run(doctor._draw, report)
    screen.assert_shows("1012.3 GB", "enp129s0f0np0", "5.27.0", "12.34 ms", "117 MB/s")
    screen.assert_shows("port 10002", f"{IPV6}:")


def test_progress(run):
    def wait():
        with Progress() as progress:
            progress.step(f"copying the weights of layers 30-60 from {IPV6} to {IPV4}", 37, 100)

    run(wait).assert_shows(IPV4, IPV6, "30-60", "37%")


@pytest.mark.parametrize("width", range(56, 90, 3))
def test_help_breaks_no_flag_or_address(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    for parser in command_parsers().values():
        shown = parser.format_help()
        words = {word for action in parser._actions for word in (action.help or "").split()}
        assert [word for word in words - {"==SUPPRESS=="} if word not in shown] == []
        assert max(map(len, shown.splitlines())) <= max(width, 80)


def test_a_name_cannot_steer_the_terminal(run):
    assert run(note, "a\x1b[2J\rb").getvalue() == "a\\x1b[2J\\x0db\n"


WORDS = st.text("a9-.:/模", min_size=1, max_size=30)
CELLS = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, min_size=1, max_size=20), st.integers(1, 100))
def test_wrapping_keeps_every_word_in_order(words, width):
    lines = wrapped(" ".join(words), width)
    assert " ".join(lines).split(" ") == words
    assert all(cell_len(line) <= width or " " not in line for line in lines)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(*[CELLS] * 4), min_size=2, max_size=3), st.integers(10, 160))
def test_a_table_keeps_every_word_within_the_width(rows, width):
    lines = laid_out(rows, width)
    assert {word for row in rows for cell in row for word in cell.split()} <= set(
        " ".join(lines).split()
    )
    assert all(cell_len(line) <= width or " " not in line for line in lines)

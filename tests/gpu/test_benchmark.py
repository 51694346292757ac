"""`python -m benchmarks.gpu`, rehearsed at tiny sizes, and its audit."""

import os
import re
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import audit, speed
from benchmarks.gpu.models import config_of
from tests.gpu import ON_GPU

without_gpu = pytest.mark.skipif(ON_GPU, reason="it is for a machine with no GPU")


def documented_packages():
    """For the other parts, and then for the pipeline."""
    doc = (command.ROOT / "docs/gpu.md").read_text()
    return [re.findall(r"`([\w-]+)`", row) for row in re.findall(r"(?m)^\|.*\| needs (.*)", doc)]


def python_with_only(packages, folder):
    """An environment of links to these packages and what they require."""
    venv.create(folder, symlinks=True)
    site, seen = Path(sysconfig.get_path("purelib", "venv", {"base": folder})), set()
    wanted = [Requirement(name) for name in packages]
    while wanted:
        if (requirement := wanted.pop()).name in seen:
            continue
        seen.add(requirement.name)
        package, extras = metadata.distribution(requirement.name), requirement.extras or {""}
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        wanted += (
            needed
            for needed in map(Requirement, package.requires or ())
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in extras)
        )
    return folder / "bin/python"


@without_gpu
@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize("has_ray", [False, True])
def test_the_whole_command_with_only_the_packages_that_its_doc_names(tmp_path, has_ray):
    basic, for_ray = documented_packages()
    python = python_with_only(basic + for_ray * has_ray, tmp_path / "venv")
    arguments = ["--rehearse", "--output", tmp_path / "log", *["pipeline"] * has_ray]
    run = subprocess.run(
        [python, "-m", "benchmarks.gpu", *arguments],
        cwd=command.ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    log = (tmp_path / "log").read_text()
    assert sorted(log.splitlines()) == sorted(run.stdout.splitlines())
    passed = re.findall(r"(?m)^([a-z, ]+): passed$", log)
    if has_ray:
        assert passed == ["pipeline, socket", "pipeline, nccl"]
        assert len(re.findall(r"(kill|move): \d+ tokens as Transformers'", log)) == 4
    else:
        assert passed == ["kernels", "graphs", "parity", "speed, dense", "speed, experts"]
        assert log.count("of the limit") == 12 and log.count("1 of 1 layers fused, with") == 4
        assert "[pipeline] left out, since it needs ray" in log


def test_a_part_that_fails_or_hangs_does_not_stop_the_rest():
    def job(name, code):
        return command.Job(name, name, ["-c", code])

    planned = [
        (3, [job("hangs", "import time; print('so far'); time.sleep(999)")]),
        (60, [job("crashes", "import os; os.abort()"), job("works", "print(42)")]),
    ]
    verdicts = command.run_waves(planned, dict(os.environ), (lines := []).append)
    assert [verdict[:15] for verdict in verdicts.values()] == [
        "FAILED: stopped", "FAILED with sta", "passed",
    ]  # fmt: skip
    assert {"[hangs] so far", "[works] 42"} <= set(lines)


def test_it_ends_within_9_minutes_though_every_part_hangs(tmp_path, monkeypatch):
    planned, starts, ends, given = command.waves(False, "bfloat16"), {}, [0.0], {}
    wave_of = {job.name: at for at, (_, jobs) in enumerate(planned) for job in jobs}

    def hang(job, seconds, *_):
        """It ignores the interrupt too, and a child holds its output open."""
        given[job.name] = job.part, seconds
        ends.append(
            starts.setdefault(wave_of[job.name], max(ends)) + seconds + command._GRACE_S + 1
        )
        return "FAILED"

    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=lambda: max(ends)))
    monkeypatch.setattr(command, "run_job", hang)
    monkeypatch.setattr(command, "describe_gpu", lambda: "a GPU")
    assert command.main([*command.PARTS, "--output", str(tmp_path / "log")]) == 1
    parts, seconds = zip(*given.values(), strict=True)
    assert set(parts) == set(command.PARTS) and min(seconds) > 60 and max(ends) < 9 * 60


@without_gpu
def test_without_a_gpu_it_says_so(capsys):
    assert command.main([]) == 1
    assert "There is no GPU" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "gigabytes"), [("dense", 15.01), ("experts", 6.08)])
def test_at_the_limit_one_stream_reads_the_active_weights_once(kind, gigabytes):
    config = config_of(kind, tiny=False)
    weight_bytes = 2 * sum(shape.numel() for shape in speed.shapes_of(config).values())
    one_token, rates = speed.Workload("", 1, 0, 1), speed.Rates(1e9, 1e18)
    assert speed.least_seconds(config, weight_bytes, one_token, rates) == pytest.approx(
        gigabytes, 0.01
    )


@without_gpu
def test_a_decode_step_has_few_launches_and_one_wait():
    """Exactly as many as the manual says, so that a count that misses some fails too."""
    report, doc = audit.count_launches(), (command.ROOT / "docs/gpu.md").read_text()
    for kind, row in ("dense", "a dense layer"), ("experts", "a layer of experts"):
        stated = re.search(rf"\| Launches in {row} \| (\d+) \| (\d+) \|", doc).groups()
        counted = [report["launches"][f"{kind}, {form}"].total() for form in ("bfloat16", "int4")]
        assert counted == list(map(int, stated))
        assert report["launches_per_layer"][kind] == max(counted)
    assert report["host_waits_per_step"] == 1


@without_gpu
def test_the_audit_sees_hidden_launches_and_waits():
    x = torch.ones(2, 3)
    with torch.inference_mode(), audit.counted() as counts:
        x.reshape(6), x.T.reshape(6), x.cpu().tolist(), x.tolist(), x[0, 0].item(), x[x > 0]
    assert counts.waits == 4 and counts.launches["clone"] == 1

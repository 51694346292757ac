"""Packed weights that come from the cache on disk, read in or paged."""

import os
from pathlib import Path

import numpy as np
import pytest

from cluster import ModelError
from cluster.checkpoint.source import ModelSource
from cluster.messages import Chunk, Sampling
from cluster.model.fusion import trial
from cluster.model.loading import cpu_packer, weight_cache
from cluster.model.loading.verdicts import Verdicts
from cluster.model.loading.weight_cache import WeightCache
from cluster.model.steps import cpu
from tests.parity.gguf.samples import sample
from tests.support import tiny
from tests.support.damage import damage, overwrite
from tests.support.in_process import stage_of, steps_of

PLENTY = 10**9


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    monkeypatch.setattr(weight_cache, "_FREE_SHARE", 0)
    monkeypatch.setattr(weight_cache, "folder", lambda: tmp_path / "weights")
    return tmp_path / "weights"


def load(model, most_bytes=PLENTY, resident_bytes=None, layers=4, **options):
    cache = WeightCache(source := ModelSource.find(model), "auto", most_bytes, resident_bytes)
    stage = stage_of(source, [(0, layers)], weight_cache=cache, **options)
    cache.save(lambda: True)
    return stage


def logits(stage, layers=4):
    stage.allocate(1)
    return stage.forward((0, layers), [Chunk([5, 6, 7], 0, [0], Sampling(), 0)], {}).logits


def mapped_bytes(folder):
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    return sum(os.path.getsize(line.split()[-1]) for line in lines)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_second_load_packs_nothing_and_is_the_same_to_the_bit(
    tmp_path, monkeypatch, family, quantize
):
    model = tiny.save_model(tmp_path / "model", family)
    load(model, quantize="int8")  # Its files must not be taken for these.
    expected = logits(load(model, 0, quantize=quantize))
    load(model, quantize=quantize)
    monkeypatch.setattr(cpu_packer, "write", None)
    for resident_bytes in None, 0:
        assert np.array_equal(
            logits(load(model, PLENTY, resident_bytes, quantize=quantize)), expected
        )


def test_what_exceeds_the_memory_is_paged_though_the_cache_is_off(tiny_model, folder):
    whole = load(tiny_model, 0)
    assert not folder.exists()
    paged = load(tiny_model, 0, whole.weight_bytes // 2)
    assert 0.3 < mapped_bytes(folder) / whole.weight_bytes <= 0.55
    assert np.array_equal(logits(paged), logits(whole))
    passed_on = sum(weight.nbytes for weight in paged.loaded_weights([(0, 4)]).values())
    assert passed_on < 0.7 * whole.weight_bytes


def test_a_file_that_is_cut_short_or_of_other_weights_is_not_used(tmp_path, folder):
    model = tiny.save_model(tmp_path / "model")
    expected = logits(load(model))
    for index, path in enumerate(sorted(folder.iterdir())):
        os.truncate(path, path.stat().st_size + (64 if index % 2 else -64))
    assert np.array_equal(logits(load(model)), expected)
    weights = Path(model, "model.safetensors")
    data = weights.read_bytes()
    weights.write_bytes(data[:-9999] + bytes(9999))
    assert np.array_equal(logits(load(model)), changed := logits(load(model, 0)))
    assert not np.array_equal(changed, expected)


@pytest.mark.parametrize("resident_bytes", [None, 0], ids=["read", "paged"])
def test_any_damaged_file_is_found_bad_and_made_again(tiny_model, folder, resident_bytes):
    expected = logits(load(tiny_model))
    written = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    *others, first, second = written
    for seed, path in enumerate(others):
        damage(path, seed)
    first.write_bytes(written[second])
    assert np.array_equal(logits(load(tiny_model, PLENTY, resident_bytes)), expected)
    assert {path: path.read_bytes() for path in folder.iterdir()} == written


def test_only_the_damaged_sections_of_a_stack_are_packed_again(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(cpu_packer, "_SECTION_BYTES", 1)
    model = tiny.save_model(tmp_path / "model", "qwen3_moe")
    expected, packed, write = logits(load(model)), [], cpu_packer.write
    written = {path: path.read_bytes() for path in folder.iterdir()}
    for path, data in written.items():
        path.write_bytes(b"\x7f" * 64 + data[64:])
    monkeypatch.setattr(cpu_packer, "write", lambda *a: packed.append(write(*a)))
    assert np.array_equal(logits(load(model, threads=2)), expected)
    assert len(packed) == len(written)
    assert {path: path.read_bytes() for path in folder.iterdir()} == written


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_later_start_runs_no_trial_and_chooses_the_same_kernels(
    tmp_path, folder, monkeypatch, family
):
    def choices(**options):
        compared.clear()
        stage = load(model, 1, **options)  # No weights fit in the cache.
        return bool(compared), stage.compiler.fused, steps_of(stage), logits(stage).tolist()

    model, compared, agree = tiny.save_model(tmp_path / "model", family), [], trial.agree
    for module in trial, cpu:
        monkeypatch.setattr(module, "agree", lambda *pair: compared.append(1) or agree(*pair))
    was_tried, *expected = choices()
    assert was_tried and expected[:2] == [{0, 1, 2, 3}, {"FusedStep"}]
    assert choices() == (False, *expected)
    damage(*folder.with_name("trials").iterdir(), 0)
    assert choices() == (True, *expected)
    assert choices(kv_dtype="bfloat16")[0]


def test_verdicts_are_not_trusted_once_the_trials_differ(tmp_path):
    def start(*trials):
        verdicts = Verdicts(tmp_path / "verdicts")
        found = [verdicts.decide(what, lambda now=now: now) for what, now in trials]
        verdicts.save()
        return found

    assert start(("a", 0), ("b", None), ("c", 2)) == [0, None, 2]
    assert start(("a", 9), ("b", None), ("c", 9)) == [0, None, 2]
    assert start(("a", 9), ("b", 1), ("c", 3)) == [0, 1, 3]
    assert start(("x", 4), ("b", 5), ("c", 6)) == [4, 5, 6]


def test_stages_that_start_together_do_not_evict_each_other(tiny_model, folder):
    load(tiny_model, layers=2)
    written = set(folder.iterdir())
    most = sum(path.stat().st_size for path in written)
    cache = WeightCache(source := ModelSource.find(tiny_model), "auto", most)
    stage_of(source, [(2, 3)], warm=False, weight_cache=cache)
    load(tiny_model, most, layers=2)
    cache.save(lambda: True)
    assert set(folder.iterdir()) == written


def test_a_gguf_file_that_is_replaced_at_the_same_size_and_time_gives_its_own_weights(tmp_path):
    path, data = tmp_path / "model.gguf", sample("qwen3").read_bytes()
    path.write_bytes(data)
    old = logits(load(str(path), layers=2), 2)
    middle = len(data) * 3 // 4
    overwrite(path, data[:middle] + bytes(3000) + data[middle + 3000 :])
    new = logits(load(str(path), layers=2), 2)
    assert np.array_equal(new, logits(load(str(path), 0, layers=2), 2))
    assert not np.array_equal(new, old)


def test_a_model_that_was_moved_or_given_another_template_keeps_its_files(tmp_path, folder):
    load(tiny.save_model(tmp_path / "model"))
    before, moved = set(folder.iterdir()), (tmp_path / "model").rename(tmp_path / "moved")
    (moved / "chat_template.jinja").write_text("{{ messages }}")
    load(str(moved))
    assert set(folder.iterdir()) == before


def test_the_cache_keeps_to_its_size(tiny_model, folder):
    def used():
        return sum(path.stat().st_size for path in folder.iterdir())

    load(tiny_model)
    before = {path.name for path in folder.iterdir()}
    load(tiny_model, most := used(), quantize="int8")
    assert used() <= most and {path.name for path in folder.iterdir()} - before


def test_a_disk_that_cannot_be_written_stops_only_paging(tiny_model, folder):
    folder.write_text("a file is in the way")
    load(tiny_model)
    with pytest.raises(ModelError, match=f"cannot page weights from {folder}"):
        load(tiny_model, PLENTY, 0)

"""Pipeline and tensor shards: written, read on any topology, and merged back."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from cluster.checkpoint.meta import present_ranks, read_topology
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Slice, Weights
from cluster.errors import ConfigError, ModelError
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.sharding import write_shards
from cluster.model.loading.tensor_plan import tensor_plan
from cluster.model.loading.weight_map import WeightMap
from cluster.plan.splits.split import LayerRange
from cluster.training.checkpoints import load_distributed_checkpoint, save_distributed_checkpoint
from cluster.training.consolidate import consolidate_checkpoint
from tests.support import tiny

ONE = [LayerRange(0, 0, 4)]
TWO = [LayerRange(0, 0, 2), LayerRange(1, 2, 4)]
V = [LayerRange(0, 0, 1), LayerRange(1, 1, 2), LayerRange(1, 2, 3), LayerRange(0, 3, 4)]
TOPOLOGIES = [(TWO, [2, 2]), (V, [4, 1]), (ONE, [1]), (TWO, [1, 4])]
UP, DOWN = "model.layers.3.mlp.up_proj.weight", "model.layers.3.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tied, biased, in several files, and with tensors that neither stages nor the index know."""
    folder = tmp_path_factory.mktemp("model")
    options = {"tie_word_embeddings": True, "attention_bias": True}
    tiny.save_model(folder, dtype=torch.bfloat16, shard_size="60KB", **options)
    path = next(folder.glob("*.safetensors"))
    unused = {"steps": torch.tensor(7), "mask": torch.ones(3).bool(), "nothing": torch.ones(0, 2)}
    save_file(load_file(path) | unused, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def pristine(model, tmp_path_factory):
    return shard(model, tmp_path_factory.mktemp("shards"), TWO, [2, 2])


@pytest.fixture
def shards(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "shards")


def shard(source, out, *split):
    write_shards(ModelSource.find(str(source)), out, *split)
    return out


def weights_of(folder, on_verify=lambda *_: None):
    return Weights(ModelSource(str(folder), None), on_verify)


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def bits_in(folder):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors_in(folder).items()
    }


def keep_only(folder, ranks):
    for rank in set(present_ranks(folder)) - set(ranks):
        shutil.rmtree(folder / f"rank_{rank}")


def test_sharding_shards_again_and_again_changes_no_bit(model, tmp_path):
    source = model
    for index, (ranges, degrees) in enumerate(TOPOLOGIES):
        source = shard(source, tmp_path / f"shards{index}", ranges, degrees)
        assert read_topology(source) == (tuple(ranges), tuple(degrees))
        assert present_ranks(source) == list(range(sum(degrees)))
        consolidate_checkpoint(source, tmp_path / f"whole{index}")
        assert bits_in(tmp_path / f"whole{index}") == bits_in(model)
    assert read_topology(model) is read_topology(tmp_path / "whole0") is None


@pytest.mark.parametrize(("family", "degree"), [("gpt2", 1), ("gpt_neox", 2), ("phi3", 2)])
def test_transformers_loads_the_consolidated_folder(tmp_path, family, degree):
    model, out = Path(tiny.save_model(tmp_path / "model", family)), tmp_path / "out"
    consolidate_checkpoint(shard(model, tmp_path / "shards", TWO, [degree] * 2), out)
    assert {p.name: p.read_bytes() for p in out.iterdir()} == {
        p.name: p.read_bytes() for p in model.iterdir()
    }
    tokens = AutoTokenizer.from_pretrained(out)("Hello")["input_ids"]
    assert torch.equal(tiny.oracle_logits(out, tokens), tiny.oracle_logits(model, tokens))


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_needs_only_its_own_folder(model, shards, rank):
    keep_only(shards, [rank])
    assert present_ranks(shards) == [rank]
    traced_model, weights, whole = TracedModel(shards), weights_of(shards), weights_of(model)
    plan, weight_map, needed = (
        tensor_plan(traced_model, 2, rank % 2),
        WeightMap(traced_model, weights),
        {},
    )
    for prefix, module in traced_model.modules_of(*TWO[rank // 2][1:]).items():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            needed |= weight_map.find(name, parameter.shape).stored(plan.slices.get(name))
    loaded = load_distributed_checkpoint(shards, rank).model
    assert loaded.keys() - needed.keys() == ({"steps", "mask", "nothing"} if rank == 0 else set())
    for name, part in needed.items():
        assert torch.equal(weights.read(name, part), whole.read(name, part))
        assert torch.equal(loaded[name], whole.read(name, part))


@pytest.mark.parametrize("part", [None, Slice(0, 5, 47), Slice(1, 30, 41), Slice(1, 0, 1)])
@pytest.mark.parametrize("name", [UP, DOWN, "model.embed_tokens.weight"])
def test_any_slice_is_assembled(model, pristine, monkeypatch, name, part):
    monkeypatch.setattr("cluster.checkpoint.weights._PIECE_VALUES", 1)
    right = tensors_in(model)[name]
    right = right.narrow(part.axis, part.start, part.end - part.start) if part else right
    for weights in (weights_of(model), weights_of(pristine)):
        assert torch.equal(weights.read(name, part), right)
        firsts, pieces = zip(*weights.pieces(name, part), strict=True)
        assert list(firsts) == list(range(0, len(right), 32))
        assert torch.equal(torch.cat(pieces), right)


def test_a_slice_outside_the_tensor_is_refused(model):
    with pytest.raises(ModelError, match=r"shape \[72, 48\] has no Slice"):
        weights_of(model).read(UP, Slice(1, 40, 49))


def test_only_the_files_that_are_needed_are_checked(pristine):
    checked = set()
    weights = weights_of(pristine, lambda name, *_: checked.add(name))
    weights.read(UP, Slice(0, 36, 72))
    weights.read("model.embed_tokens.weight")
    assert checked == {"checking rank_3/model.safetensors"}


def test_missing_folders_are_named(shards, tmp_path):
    keep_only(shards, [0])
    weights = weights_of(shards)
    with pytest.raises(ModelError, match=r"missing rank_1, rank_2, rank_3; .* rank_2 and rank_3$"):
        weights.read(UP)
    with pytest.raises(ModelError, match=r"needs rank_3$"):
        weights.read(UP, Slice(0, 54, 72))
    with pytest.raises(ModelError, match=r"needs rank_2 or rank_3$"):
        weights.read("model.norm.weight")
    with pytest.raises(ModelError, match="missing rank_1, rank_2, rank_3"):
        consolidate_checkpoint(shards, tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "was altered"),
        (lambda data: data.replace(b'"BF16"', b'"F16" '), "was altered"),
    ],
)
def test_a_damaged_shard_is_refused_by_name(shards, tmp_path, damage, message):
    path = shards / "rank_3/model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    for use in (
        lambda: weights_of(shards).read(UP),
        lambda: load_distributed_checkpoint(shards, 3),
        lambda: consolidate_checkpoint(shards, tmp_path / "out"),
        lambda: shard(shards, tmp_path / "out", ONE, [1]),
    ):
        with pytest.raises(ModelError, match=f"rank_3/model.safetensors {message}"):
            use()
        assert list(tmp_path.iterdir()) == [shards]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda meta: meta.update(version=4), "is version 4, .* upgrade Stagecoach"),
        (lambda meta: meta.update(degrees=[2, 1]), "malformed: .* number of ranks"),
        (lambda meta: meta["ranges"].reverse(), "malformed: .* should begin with layer 0"),
        (lambda meta: meta["tensors"][UP]["spans"].reverse(), "malformed: .* cover the axis"),
        (lambda meta: meta["tensors"][UP].update(ranks=[2, 4]), "malformed: .* rank 4"),
        (lambda meta: meta["tensors"].pop("mask"), "disagree about tensor mask"),
    ],
)
def test_an_edited_meta_file_is_refused(shards, tmp_path, edit, message):
    meta = json.loads((shards / "sharding_meta.json").read_text())
    edit(meta)
    (shards / "sharding_meta.json").write_text(json.dumps(meta))
    with pytest.raises(ModelError, match=message):
        consolidate_checkpoint(shards, tmp_path / "out")


@pytest.mark.parametrize(
    ("ranges", "degrees", "message"),
    [
        (TWO, [3, 1], "tp 3 does not divide .*: 1, 2, 4"),
        (TWO, [2], "stages .0, 1., but there are 1 degrees"),
        (TWO, [1, 0], "a degree of 1 or more"),
        (TWO[:1], [1], "hold 2 layers, but the model has 4"),
        (V[::3], [1], "should begin with layer 1"),
    ],
)
def test_an_impossible_split_writes_nothing(model, tmp_path, ranges, degrees, message):
    with pytest.raises(ConfigError, match=message):
        shard(model, tmp_path / "out", ranges, degrees)
    assert not list(tmp_path.iterdir())


@pytest.fixture(params=["shard", "consolidate"])
def write(request, model, pristine):
    if request.param == "shard":
        return lambda out, report: shard(model, out, TWO, [1, 2], report)
    return lambda out, report: consolidate_checkpoint(pristine, out, on_progress=report)


def test_progress_rises_to_its_total(write, tmp_path):
    reports = []
    write(tmp_path / "new/out", lambda *report: reports.append(report))
    done = [done for what, done, _ in reports if what.startswith("writing")]
    assert len(done) > 10 and done == sorted(done) and done[-1] == reports[-1][2]


def test_nothing_is_overwritten(write, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="is not empty"):
        write(tmp_path, print)
    with pytest.raises(ConfigError, match="is a file"):
        write(tmp_path / "notes.txt", print)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_training_save_does_not_overwrite_shards(shards):
    with pytest.raises(ConfigError, match="pipeline shards"):
        save_distributed_checkpoint(shards, 0, 1, {}, training_state={"step": 1})


def test_a_second_writer_is_refused(write, tmp_path):
    refusals = []

    def intrude(*_):
        if not refusals:
            with pytest.raises(ConfigError) as caught:
                write(tmp_path / "out", print)
            refusals.append(caught)

    write(tmp_path / "out", intrude)
    assert refusals[0].match("another process is writing")
    assert UP in weights_of(tmp_path / "out")


def test_a_full_disk_leaves_nothing(write, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match=r"cannot write .*out: No space left"):
        write(tmp_path / "out", lambda *_: None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_run_leaves_nothing_that_loads_and_the_next_clears_it(write, tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()

    def die(what, done, total):
        if what.startswith("writing") and done > 0.9 * total:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):  # A new process would spend seconds on its imports.
        try:
            torch.set_num_threads(1)  # The parent's pool of threads is not here.
            write(out, die)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert out.exists() == exists
    (left,) = tmp_path.rglob("*.unfinished")
    for folder in (out, left):
        with pytest.raises(ModelError):
            weights_of(folder)
    write(out, lambda *_: None)
    assert weights_of(out).read(UP).shape == (72, 48)
    assert not list(tmp_path.rglob("*.unfinished"))


# Folders like this are on users' disks. Every later release must read it as it stands.
VERSION_3 = """{"version": 3, "world_size": 2, "strategy": "PipelineTensorParallel",
 "ranges": [[0, 0, 1]], "degrees": [2],
 "files": [
  {"bytes": 118, "crc32": 2912042210},
  {"bytes": 118, "crc32": 417069698}],
 "tensors": {
  "n": {"dtype": "U8", "shape": [1], "ranks": [0, 1], "axis": 0, "spans": []},
  "w": {"dtype": "U8", "shape": [2, 2], "ranks": [0, 1], "axis": 1, "spans": [[0, 1], [1, 2]]}}}"""
HEADER = (
    b'{"n":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
    b'"w":{"dtype":"U8","shape":[2,1],"data_offsets":[1,3]}}'
)


def test_version_3_stays_readable_and_without_torch(tmp_path):
    (tmp_path / "sharding_meta.json").write_text(VERSION_3)
    for rank, values in enumerate([[9, 1, 3], [9, 2, 4]]):
        (tmp_path / f"rank_{rank}").mkdir()
        content = len(HEADER).to_bytes(8, "little") + HEADER + bytes(values)
        (tmp_path / f"rank_{rank}/model.safetensors").write_bytes(content)
    script = f"""if True:
        import sys
        from cluster.training.consolidate import consolidate_checkpoint
        from cluster.checkpoint.meta import read_topology
        consolidate_checkpoint({str(tmp_path)!r}, {str(tmp_path / "out")!r})
        print(read_topology({str(tmp_path)!r}) == (((0, 0, 1),), (2,)), "torch" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert printed.split() == [b"True", b"False"]
    merged = {name: tensor.tolist() for name, tensor in tensors_in(tmp_path / "out").items()}
    assert merged == {"n": [9], "w": [[1, 2], [3, 4]]}

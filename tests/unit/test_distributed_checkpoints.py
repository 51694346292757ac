"""Training checkpoints: save, load by rank and consolidate, for each strategy and layout."""

import json
import shutil
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.checkpoint import joined
from cluster.checkpoint.meta import read_topology
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.errors import ConfigError, ModelError
from cluster.training.checkpoints import load_distributed_checkpoint, save_distributed_checkpoint
from cluster.training.consolidate import consolidate_checkpoint

ZERO = {"ZeroPartitioned": {"stage": 3}}
TENSOR = "TensorParallel"
STATE = {"version": 2, "step": 300, "epoch": 1, "learning_rate": 0.5, "metadata": {"run": "a"}}
WHOLE = torch.arange(16.0).view(4, 4)
TOP, BOTTOM = WHOLE.chunk(2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def save(folder, models, optimizers=(None, None), **options):
    for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
        save_distributed_checkpoint(
            folder, rank, 2, model, optimizer=optimizer, training_state=STATE, **options
        )


def write_by_hand(folder, meta, models):
    """As another library would, with no code of ours."""
    for rank, model in enumerate(models):
        (folder / f"rank_{rank}").mkdir(parents=True)
        copies = {name: tensor.clone() for name, tensor in model.items()}
        save_file(copies, folder / f"rank_{rank}/model.safetensors")
        (folder / f"rank_{rank}/training_state.json").write_text('{"step": 300}')
    (folder / "sharding_meta.json").write_text(json.dumps({"version": 2, "world_size": 2} | meta))


def merged(folder, kind="model"):
    if not (out := folder.with_name("out")).exists():
        consolidate_checkpoint(folder, out)
    return load_file(out / f"{kind}.safetensors")


def assert_equal(got, right):
    torch.testing.assert_close(got, right, rtol=0, atol=0, equal_nan=True)


def assert_refused(folder, message):
    with pytest.raises(ModelError, match=message) as caught:
        merged(folder)
    assert "\n" not in str(caught.value)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_rank_loads_what_it_saved(folder):
    options = {"strategy": TENSOR, "split_dims": {"wq": 0}}
    save(folder, [{"wq": TOP}, {"wq": BOTTOM}], [{"wq": -TOP}, {"wq": -BOTTOM}], **options)
    meta = json.loads((folder / "sharding_meta.json").read_text())
    assert meta == {"version": 2, "world_size": 2} | options
    assert sorted(path.name for path in folder.iterdir())[:2] == ["rank_0", "rank_1"]
    shutil.rmtree(folder / "rank_0")
    model, optimizer, *rest = load_distributed_checkpoint(str(folder), 1)
    assert_equal((model, optimizer), ({"wq": BOTTOM}, {"wq": -BOTTOM}))
    assert rest == [STATE, 2, TENSOR, {"wq": 0}]


def test_any_tensor_survives(folder):
    model = {
        "tied": WHOLE, "twin": WHOLE, "turned": WHOLE.T, "lone": WHOLE[:1, 1],
        "scalar": torch.tensor(7), "empty": torch.zeros(0, 3), "flags": torch.tensor([True] * 3),
        "nan": torch.tensor([torch.nan], dtype=torch.bfloat16),
        "parameter": torch.nn.Parameter(WHOLE.double()),
    }  # fmt: skip
    save(folder, [model, model])
    assert_equal(load_distributed_checkpoint(folder, 1).model, model)
    assert_equal(merged(folder), model)


def test_saving_again_replaces_the_ranks_files_and_no_others(folder):
    save(folder, [{"w": TOP}] * 2, [{"m": TOP}] * 2)
    (folder / "rank_0/random.txt").write_text("7")
    save(folder, [{"w": BOTTOM}] * 2)
    assert_equal(load_distributed_checkpoint(folder, 0)[:2], ({"w": BOTTOM}, None))
    assert (folder / "rank_0/random.txt").read_text() == "7"


def test_replicas_give_rank_0_with_optimizer_and_state(folder):
    save(folder, [{"w": TOP}] * 2, [{"m": BOTTOM}] * 2)
    assert_equal((merged(folder), merged(folder, "optimizer")), ({"w": TOP}, {"m": BOTTOM}))
    assert json.loads((folder.parent / "out/training_state.json").read_text()) == STATE
    assert len(list((folder.parent / "out").iterdir())) == 3


def test_zero_partitions_give_their_union(folder):
    models = [{"embed": TOP, "norm": WHOLE}, {"head": BOTTOM, "norm": WHOLE}]
    save(folder, models, [{"embed.m": -TOP}, {"head.m": -BOTTOM}], strategy=ZERO)
    assert_equal(merged(folder), models[0] | models[1])
    assert_equal(merged(folder, "optimizer"), {"embed.m": -TOP, "head.m": -BOTTOM})


@pytest.mark.parametrize("run_bytes", [4, 24, 100, 1 << 20])
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_uneven_slices_join_on_any_axis_in_runs_of_any_size(folder, monkeypatch, axis, run_bytes):
    monkeypatch.setattr(joined, "RUN_BYTES", run_bytes)
    whole = torch.randn(3, 5, 4)
    ranks = [{"w": part, "norm": TOP} for part in whole.tensor_split([1], axis)]
    save(folder, ranks, ranks, strategy=TENSOR, split_dims={"w": axis})
    assert_equal([merged(folder), merged(folder, "optimizer")], [{"w": whole, "norm": TOP}] * 2)


def test_not_even_one_row_of_a_large_tensor_is_held_whole(folder, monkeypatch):
    monkeypatch.setattr(joined, "RUN_BYTES", 1 << 16)
    row = torch.arange(1 << 20)[None]
    ranks = [{"split": half, "copied": row} for half in row.chunk(2, 1)]
    save(folder, ranks, strategy=TENSOR, split_dims={"split": 1})
    tracemalloc.start()
    try:
        consolidate_checkpoint(folder, folder.with_name("out"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < row.nbytes / 8
    assert_equal(merged(folder), {"split": row, "copied": row})


def test_moments_named_after_a_split_tensor_are_joined_with_it(folder):
    def moments(tensor):
        return {"a.wq.exp_avg": tensor, "v.a.wq": -tensor, "a.wq.step": torch.tensor(3.0)}

    models, optimizers = [{"a.wq": TOP}, {"a.wq": BOTTOM}], [moments(TOP), moments(BOTTOM)]
    save(folder, models, optimizers, strategy=TENSOR, split_dims={"a.wq": 0})
    assert_equal(merged(folder, "optimizer"), moments(WHOLE))


def test_an_unsplit_tensor_comes_from_rank_0_with_a_warning_if_another_differs(folder):
    save(folder, [{"norm": TOP}, {"norm": BOTTOM}], strategy=TENSOR)
    with pytest.warns(UserWarning, match="norm has two different values.*only rank 0's is kept"):
        assert_equal(merged(folder), {"norm": TOP})


def shard_entry(rank, strategy, owned=(), split_dims=()):
    return {
        "world_size": 2, "rank": rank, "owned_params": owned, "strategy": strategy,
        "split_dims": dict(split_dims),
    }  # fmt: skip


@pytest.mark.parametrize(
    "meta",
    [
        {"strategy": TENSOR, "split_dims": {"attn.wq": 0}},
        {"shards": [shard_entry(0, TENSOR, split_dims={"attn.wq": 0}), shard_entry(1, TENSOR)]},
        {"shards": [shard_entry(0, TENSOR, split_dims={"attn.wq": 0}), {}]},
    ],
)
def test_two_halves_give_one_tensor_in_both_layouts(folder, meta):
    write_by_hand(folder, meta, [{"attn.wq": TOP}, {"attn.wq": BOTTOM}])
    assert_equal(merged(folder), {"attn.wq": WHOLE})
    assert json.loads((folder.parent / "out/training_state.json").read_text()) == {"step": 300}
    assert load_distributed_checkpoint(folder, 1).training_state == {
        "version": 2, "step": 300, "epoch": 0, "learning_rate": 0.0, "metadata": {},
    }  # fmt: skip


def test_the_files_are_the_truth_when_a_shard_entry_is_a_placeholder(folder):
    meta = {"shards": [shard_entry(0, ZERO, ["embed.weight"]), shard_entry(1, ZERO)]}
    write_by_hand(folder, meta, [{"embed.weight": TOP}, {"head.weight": BOTTOM}])
    assert_equal(merged(folder), {"embed.weight": TOP, "head.weight": BOTTOM})


@pytest.mark.parametrize("kind", ["model", "optimizer"])
@pytest.mark.parametrize(
    ("strategy", "second", "message"),
    [
        ("Replicated", {"w": BOTTOM}, "replicas differ: tensor w"),
        ("Replicated", {"w": TOP.view(4, 2)}, "replicas differ: tensor w"),
        ("Replicated", {}, "replicas differ: w .* not on rank 1"),
        ("Replicated", {"w": TOP, "x": -TOP}, "replicas differ: x .* not on rank 0"),
        (ZERO, {"w": BOTTOM}, "tensor w has two different values"),
        (TENSOR, {}, "split tensor w .* missing on rank 1"),
        (TENSOR, {"w": torch.ones(2, 3)}, r"w do not join along axis 0: F32 \[2, 4\].*\[2, 3\]"),
        (TENSOR, {"w": torch.ones(8)}, "w do not join"),
        (TENSOR, {"w": TOP.half()}, "w do not join.*F16"),
        (TENSOR, {"w": TOP, "x": -TOP}, "x .* neither in split_dims nor on rank 0"),
    ],
)
def test_ranks_that_do_not_add_up_are_refused(folder, kind, strategy, second, message):
    ranks, split_dims = [{"w": TOP}] * 2, {"w": 0} if strategy == TENSOR else None
    save(folder, ranks, ranks, strategy=strategy, split_dims=split_dims)
    save_file(second, folder / f"rank_1/{kind}.safetensors")
    assert_refused(folder, f"(?=.*{kind}.safetensors).*{message}")


@pytest.mark.parametrize(
    ("split_dims", "message"),
    [({"w": 2}, "w is split on axis 2"), ({"gone": 0}, "gone .* missing on every rank")],
)
def test_split_dims_that_do_not_fit_the_files_are_refused(folder, split_dims, message):
    write_by_hand(folder, {"strategy": TENSOR, "split_dims": split_dims}, [{"w": TOP}] * 2)
    assert_refused(folder, message)


def test_ranks_at_different_steps_are_refused(folder):
    save(folder, [{"w": TOP}] * 2)
    save_distributed_checkpoint(folder, 1, 2, {"w": TOP}, training_state={"step": 400})
    assert_refused(folder, "different steps: rank_0 at 300 and rank_1 at 400")
    with pytest.raises(ModelError, match="different steps"):
        load_distributed_checkpoint(folder, 0)


def test_a_rank_beyond_the_world_size_is_not_dropped(folder):
    write_by_hand(folder, {"strategy": ZERO}, [{"a": TOP}, {"b": TOP}, {"c": TOP}])
    assert_refused(folder, "holds rank_2, but .* world size of 2")


def rewrite(text):
    return lambda path: path.write_text(text)


def meta_with(**fields):
    return rewrite(json.dumps({"version": 2, "world_size": 2} | fields))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("sharding_meta.json", lambda path: path.unlink(), "not a distributed checkpoint"),
        ("sharding_meta.json", lambda path: (path.unlink(), path.mkdir()), "json is unreadable"),
        ("sharding_meta.json", rewrite('{"version": 2,'), "json is malformed"),
        ("sharding_meta.json", rewrite("[]"), "malformed: it should hold a JSON object"),
        ("sharding_meta.json", rewrite("{}"), "malformed: .* version"),
        ("sharding_meta.json", meta_with(), "malformed: 'strategy' is missing"),
        ("sharding_meta.json", meta_with(strategy="Ring"), "malformed: strategy 'Ring' is not"),
        ("sharding_meta.json", meta_with(strategy=ZERO, world_size=0), "malformed: world_size"),
        ("sharding_meta.json", meta_with(shards=[]), "malformed: 'shards' should list"),
        ("sharding_meta.json", meta_with(version=4), "is version 4, .* upgrade Stagecoach"),
        ("rank_1", shutil.rmtree, "rank_1 is missing|is missing rank_1"),
        ("rank_1/training_state.json", lambda path: path.unlink(), "rank_1/.* is unreadable"),
        ("rank_1/training_state.json", rewrite("{}"), "rank_1/.* 'step' is missing"),
        (
            "rank_1/model.safetensors",
            lambda path: path.write_bytes(path.read_bytes()[:-1]),
            "rank_1/model.safetensors: it is truncated",
        ),
    ],
)
def test_each_kind_of_damage_is_told_apart(folder, name, damage, message):
    save(folder, [{"w": TOP}] * 2)
    damage(folder / name)
    with pytest.raises(ModelError, match=message):
        load_distributed_checkpoint(folder, 1)
    assert_refused(folder, message)


@pytest.mark.parametrize("rank", [2, -1])
def test_a_rank_out_of_range_is_pointed_to_consolidation(folder, rank):
    save(folder, [{"w": TOP}] * 2)
    with pytest.raises(ConfigError, match=r"out of range.*world size of 2.*consolidate_checkpoint"):
        load_distributed_checkpoint(folder, rank)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2}, "rank 2 is out of range"),
        ({"world_size": 0}, "world_size should be greater"),
        ({"strategy": "Ring"}, "strategy 'Ring' is not"),
        ({"split_dims": {"w": 0}}, "needs the strategy 'TensorParallel'"),
        ({"strategy": TENSOR, "split_dims": {"x": 0}}, "names x, which is missing on rank 0"),
        ({"training_state": {}}, "'step' is missing"),
        ({"training_state": {"step": 1, "loss": TOP}}, "cannot be written as JSON"),
        ({"optimizer": {"state": {}}}, "state is a dict, not a tensor"),
        ({"model": {"w": TOP.to_sparse()}}, "tensor w .* cannot be stored"),
    ],
)
def test_a_bad_save_writes_nothing(folder, options, message):
    good = {"rank": 0, "world_size": 2, "model": {"w": TOP}, "training_state": STATE}
    with pytest.raises(ConfigError, match=message):
        save_distributed_checkpoint(folder, **good | options)
    assert not folder.exists()


def test_serving_a_training_checkpoint_is_pointed_to_consolidation(folder):
    save(folder, [{"w": TOP}] * 2)
    assert read_topology(folder) is None
    with pytest.raises(ModelError, match="stagecoach consolidate"):
        Weights(ModelSource(str(folder), None), print)

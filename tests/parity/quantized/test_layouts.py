"""Published 4-bit and 8-bit layouts, against their makers' libraries and then Transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.errors import ConfigError, ModelError
from cluster.model.loading.sharding import write_shards
from cluster.plan.splits.split import LayerRange
from cluster.runtime.model_info import inspect_model
from tests.parity.quantized.make_samples import MAKERS, digest
from tests.parity.quantized.models import from_sample, notes_of, open_sample
from tests.parity.quantized.sizes import assert_planned_bytes
from tests.support.checkpoints import FILE
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers

DOWN = "model.layers.1.mlp.down_proj"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_serves_as(folder, twin, cuts=(0, 1, 2)):
    chain = Chain(folder, cuts)
    assert_as_transformers(twin, PROMPTS[1:2], chain.greedy(PROMPTS[1:2], 2))
    assert_planned_bytes(folder, chain)
    return chain


@pytest.mark.parametrize("sample", MAKERS)
def test_every_bit_is_as_the_makers_library_unpacks_it(sample, tmp_path):
    weights, notes = open_sample(sample, tmp_path), notes_of(sample)
    assert sorted(weights.names()) == sorted(notes["digests"])
    for name, right in notes["digests"].items():
        assert digest(weights.read(name).to(getattr(torch, notes["dtype"]))) == right


@pytest.mark.parametrize("sample", MAKERS)
def test_a_ranks_part_is_that_part_of_the_whole(sample, tmp_path, monkeypatch):
    """Parts begin on a group, inside a group, and inside a word."""
    matrix = open_sample(sample, tmp_path).matrix("64x96.weight")
    whole = matrix.widened()
    monkeypatch.setattr("cluster.checkpoint.weights._PIECE_VALUES", 1)
    rows = [Slice(1, 32, 64), Slice(1, 48, 96), Slice(1, 36, 48)]
    for part in [Slice(0, 16, 64), Slice(0, 20, 60), *rows]:
        packed, right = matrix.packed(part), whole.narrow(part.axis, part.start, part[2] - part[1])
        if packed.inputs is not None:
            inputs = torch.nn.functional.pad(torch.eye(right.shape[1]), (0, 1))[:, packed.inputs]
        else:
            inputs = torch.eye(right.shape[1])
        pieces, columns, _ = zip(*packed.pieces, strict=True)
        wide = torch.cat([piece.widened(packed.scheme) for piece in pieces])
        assert wide.shape == packed.shape and list(columns) == list(range(0, len(right), 32))
        assert torch.equal(wide @ inputs.T, right)


@pytest.mark.parametrize("sample", MAKERS)
def test_a_matrix_is_allocated_without_reading_its_scales(sample, tmp_path, monkeypatch):
    matrix, names = open_sample(sample, tmp_path).matrix("64x96.weight"), []
    read = matrix.weights.read
    monkeypatch.setattr(matrix.weights, "read", lambda *a: names.append(a[0]) or read(*a))
    packed = matrix.packed()
    assert all(name.endswith("g_idx") for name in names)
    assert list(packed.pieces) and any("scale" in name for name in names)


_QUICK = {"awq": "llama", "gptq-reordered": "mixtral", "gptq-sym": "gpt2"}
_MODELS = [(sample, "llama") for sample in MAKERS] + [
    *list(_QUICK.items())[1:],
    ("awq", "mixtral"),
    ("compressed-asym", "mixtral"),
    ("compressed-fp8", "mixtral"),
]


@pytest.mark.parametrize(
    ("sample", "family"), [pair if pair in _QUICK.items() else slow(*pair) for pair in _MODELS]
)
def test_a_model_gives_what_transformers_does_with_its_weights(sample, family, tmp_path):
    chain = assert_serves_as(*from_sample(sample, tmp_path, family))
    is_common = "reordered" not in sample
    assert all(bool(stage.compiler.fused) == is_common for stage in chain.stages)


@pytest.mark.parametrize(
    ("sample", "settings"),
    [
        ("compressed-asym", {"ignore": ["lm_head", "re:.*down_proj"]}),
        slow("awq", {"modules_to_not_convert": ["down_proj"]}),
        slow("gptq-v2", {"dynamic": {r"-:.*\.down_proj": {}}}),
    ],
)
def test_modules_that_were_left_as_floats(sample, settings, tmp_path):
    assert_serves_as(*from_sample(sample, tmp_path, skipped=["down_proj"], **settings), (0, 2))


@pytest.mark.parametrize("sample", ["gptq-reordered", slow("awq"), slow("compressed-asym")])
def test_a_shard_folder_is_served_on_another_split(sample, tmp_path):
    folder, twin = from_sample(sample, tmp_path)
    ranges = [LayerRange(0, 0, 1), LayerRange(1, 1, 2)]
    write_shards(ModelSource.find(folder), tmp_path / "shards", ranges, [1, 2])
    assert_serves_as(str(tmp_path / "shards"), twin, (0, 2))


def _group(**weights):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("sample", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, r"\(bitsandbytes\) are not supported"),
        ("awq", {"version": "GEMV"}, r"\(awq\) with version 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point False"),
        ("awq", {"group_size": "128"}, "group_size '128'"),
        ("awq", {"model_type": "gpt_neox"}, "scaled activations"),
        ("gptq-sym", {"bits": 3}, r"\(gptq\) with bits 3"),
        ("gptq-sym", {"bits": 8, "sym": False}, "8 bits that are not symmetric"),
        ("gptq-sym", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-sym", {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "bits 2"),
        ("gptq-sym", {"dynamic": {"+:(": {}}}, "malformed"),
        ("compressed-sym", {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("compressed-sym", _group(num_bits=3), "3-bit int weights"),
        ("compressed-sym", _group(num_bits=4, strategy="tensor_group"), "'tensor_group'"),
        ("compressed-sym", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed-sym", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("compressed-sym", {"config_groups": {"all": 1}}, "malformed"),
    ],
)
def test_anything_else_is_refused_from_the_config_alone(sample, changes, message, tmp_path):
    settings = notes_of(sample)["config"] | changes
    config = {"model_type": settings.pop("model_type", "llama"), "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        inspect_model(load_settings(tmp_path))


def test_tensors_that_disagree_with_the_config_stop_the_load(tmp_path):
    folder, _ = from_sample("gptq-reordered", tmp_path)
    with pytest.raises(ConfigError, match=r"quantized already \(gptq\)"):
        inspect_model(load_settings(folder, quantize="int4"))
    right = load_file(Path(folder, FILE))
    for ending, tensor, message in [
        ("qzeros", None, f"has no {DOWN}.qzeros beside it"),
        ("g_idx", None, "desc_act, but .* has no g_idx"),
        ("g_idx", right[f"{DOWN}.g_idx"] + 1, "g_idx names a group that has no scale"),
        ("scales", right[f"{DOWN}.scales"][:1], r"F16 \[1, 64\], but .* calls for F16 \[2, 64\]"),
    ]:
        tensors = right | {f"{DOWN}.{ending}": tensor}
        save_file({k: v for k, v in tensors.items() if v is not None}, Path(folder, FILE))
        with pytest.raises(ModelError, match=message):
            Chain(folder, (1, 2))

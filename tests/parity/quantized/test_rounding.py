"""`--quantize`: the rounding itself, then whole models against Transformers on rounded weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.checkpoint.rounding import SCHEMES, rounded
from cluster.checkpoint.weights import Weights
from cluster.config import load_settings
from cluster.errors import ConfigError, ModelError
from cluster.model.hf.traced_model import TracedModel
from tests.parity.quantized.models import SIZES, rounded_twin
from tests.parity.quantized.sizes import assert_planned_bytes
from tests.support import tiny
from tests.support.checkpoints import FILE, UP
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, stage_of


def restored(weights, kind):
    return rounded(weights, SCHEMES[kind]).widened(SCHEMES[kind])


@pytest.fixture
def weights():
    return torch.randn(70, 200, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e30])
@pytest.mark.parametrize(
    ("kind", "group", "most"), [("int8", 64, 0.0062), ("int4", 32, 0.074), ("int4", 64, 0.085)]
)
def test_the_error_is_small_at_any_magnitude(weights, kind, group, most, size):
    """Steps from a group's least weight to its greatest would leave int4 with 0.078 and 0.089."""
    scheme = SCHEMES[kind]._replace(group=group)
    error = rounded(weights * size, scheme).widened(scheme) / size - weights
    assert error.norm() / weights.norm() < most


@pytest.mark.parametrize("kind", SCHEMES)
def test_groups_of_zeros_of_one_value_and_with_one_outlier(kind):
    weights = torch.zeros(4, 64)
    weights[1], weights[2], weights[3, 5] = 3.0, -1e-3, 100.0
    error = (restored(weights, kind) - weights).abs().amax(1)
    assert (error <= 0.005 * weights.abs().amax(1)).all()


def test_no_int8_code_wraps_around():
    weights = torch.linspace(1, 2, 4096)[:, None] * torch.tensor([1.0, -1.0])
    assert torch.allclose(restored(weights, "int8"), weights, rtol=0.004)


@pytest.mark.parametrize("kind", SCHEMES)
def test_a_group_is_rounded_alike_in_any_piece(weights, kind):
    assert torch.equal(restored(weights[33:34, 64:], kind), restored(weights, kind)[33:34, 64:])


@pytest.mark.parametrize(
    ("family", "quantize", "options"),
    [
        ("llama", "int4", {"tie_word_embeddings": True}),
        ("gpt2", "int8", {"n_inner": 96}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", "int8", {}),
                ("gpt2", "int4", {"n_inner": 96}),
                ("gpt_oss", "int8", {"head_dim": 16, "layer_types": None}),
            ]
        ),
        ("mixtral", "int4", {"head_dim": 16, "num_local_experts": 3}),
    ],
)
def test_a_model_on_any_split(tmp_path, monkeypatch, family, quantize, options):
    monkeypatch.setattr("cluster.checkpoint.weights._PIECE_VALUES", 1)
    model, prompts = tiny.save_model(tmp_path / "model", family, **SIZES | options), PROMPTS[1:2]
    chains = [Chain(model, cuts, quantize=quantize) for cuts in [(0, 2), (0, 1, 2)]]
    whole, split = (chain.greedy(prompts, 2) for chain in chains)
    assert_as_transformers(rounded_twin(model, quantize), prompts, whole)
    assert np.array_equal(whole[0][1], split[0][1])
    for chain in chains:
        assert_planned_bytes(model, chain, quantize=quantize)
        assert all(stage.compiler.fused for stage in chain.stages)

    [stage] = chains[0].stages
    monkeypatch.setattr(Weights, "pieces", None)  # A move may read and round nothing again.
    monkeypatch.setattr(Weights, "read", None)
    moved = Chain(model, (0, 1, 2), quantize=quantize, kept=stage.loaded_weights([(0, 2)]))
    assert np.array_equal(whole[0][1], moved.greedy(prompts, 2)[0][1])


def test_what_is_rounded_to_what(tmp_path):
    tiny.tiny_config("qwen2_moe", num_hidden_layers=1, layer_types=None).save_pretrained(tmp_path)
    traced_model = TracedModel(tmp_path, "int4")
    kinds = {
        name.removeprefix("model.layers.0."): type(scheme.codec).__name__.lower()
        for path, module in traced_model.model.named_modules()
        for name, _ in module.named_parameters(path, recurse=False)
        if (scheme := traced_model.schemes.rounding(module, name.rpartition(".")[2]))
    }
    eight = ["model.embed_tokens.weight", "lm_head.weight", "self_attn.v_proj.weight"]
    four = [f"self_attn.{x}_proj.weight" for x in "qko"]
    four += [f"mlp.shared_expert.{x}_proj.weight" for x in ("gate", "up", "down")]
    four += ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    assert kinds == dict.fromkeys(eight, "int8") | dict.fromkeys(four, "int4")


@pytest.mark.parametrize(("quantize", "value"), [("int8", torch.nan), ("int4", -torch.inf)])
def test_a_weight_that_is_not_finite_is_refused_by_name(tmp_path, quantize, value):
    model = tiny.save_model(tmp_path, num_hidden_layers=2)
    tensors = load_file(Path(model, FILE))
    tensors[UP][3, 40] = value
    save_file(tensors, Path(model, FILE))
    with pytest.raises(ModelError, match=f"{UP} cannot be quantized"):
        stage_of(model, [(1, 2)], quantize=quantize)


def test_only_int8_and_int4_are_settings():
    with pytest.raises(ConfigError, match=r"quantize.*'int8' or 'int4'"):
        load_settings("m", quantize="int3")

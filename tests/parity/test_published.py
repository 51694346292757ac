"""Checkpoints in the forms in which they are published."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cluster.checkpoint.source import ModelSource
from cluster.errors import ModelError
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.sharding import write_shards
from cluster.plan.splits.split import LayerRange
from tests.support import tiny
from tests.support.checkpoints import FILE, UP, edit_config, variant
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers
from tests.support.inline import InlinePipeline, post
from tests.support.tiny_configs import settings_for


def assert_serves_as(folder, model, **options):
    prompts = PROMPTS[1:2]
    assert_as_transformers(model, prompts, Chain(folder, (0, 2, 4), **options).greedy(prompts, 2))


def assert_stays_packed(folder, model):
    """In under half the bytes of float32, with the scales and whatever is not quantized."""
    packed, wide = (Chain(path, (2, 3)).stages[0].weight_bytes for path in (folder, model))
    assert packed < wide / 2


@pytest.fixture
def save(tmp_path):
    def save(family="llama", **options):
        model = tiny.save_model(tmp_path / "model", family, **options)
        return model, load_file(Path(model, FILE))

    return save


def test_the_index_decides_over_a_stray_file_and_a_stale_duplicate(tmp_path):
    model = tiny.save_model(tmp_path / "model", shard_size="100KB")
    folder = variant(model)
    files = json.loads(Path(folder, f"{FILE}.index.json").read_text())["weight_map"]
    stale = {UP: torch.ones(72, 48)}
    save_file(stale, Path(folder, FILE))
    for name in set(files.values()) - {files[UP]}:
        save_file(load_file(Path(model, name)) | stale, Path(folder, name))
    assert_serves_as(folder, model)


def test_rope_theta_at_the_top_or_inside_rope_parameters(save):
    model, _ = save(rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    assert_serves_as(variant(model, rope_parameters=None, rope_theta=50.0), model)


def test_names_without_the_prefix(save):
    model, tensors = save(tie_word_embeddings=True)
    assert_serves_as(
        variant(model, {k.removeprefix("model."): v for k, v in tensors.items()}), model
    )


def test_an_mtp_layer_is_left_unread(save):
    model, tensors = save("deepseek_v3")
    assert "model.layers.3.mlp.experts.7.gate_proj.weight" in tensors  # One for each expert.
    extra = {
        k.replace(".3.", ".4.", 1): v * torch.nan for k, v in tensors.items() if "layers.3." in k
    }
    assert_serves_as(variant(model, tensors | extra, num_nextn_predict_layers=1), model)


def test_a_type_that_transformers_serves_under_another_name(save):
    model, _ = save("deepseek_v3")
    folder = variant(model, model_type="kimi_k2", auto_map={"AutoConfig": "x.Y"})
    assert_serves_as(folder, model)
    assert post(InlinePipeline(folder).generator(), prompt="a", max_tokens=1)[0] == 200


def test_kimis_own_names(save):
    model, tensors = save("kimi_k25")
    published = {name.replace(".blocks.", ".layers."): value for name, value in tensors.items()}
    assert "language_model.model.layers.3.mlp.experts.7.up_proj.weight" in published
    assert_serves_as(variant(model, published), model)


def test_qwen3_vls_transposed_experts(save):
    model, tensors = save("qwen3_vl_moe")
    stacks = {k: v.mT for k, v in tiny.oracle(model).state_dict().items() if ".experts." in k}
    assert_serves_as(variant(model, tensors | stacks), model)


def test_mistral_4_inside_its_multimodal_checkpoint(save):
    model, _ = save("mistral3", text_config=settings_for("mistral4") | {"model_type": "mistral4"})
    assert_serves_as(model, model)


def test_a_multimodal_config_with_its_text_settings_at_the_top(tmp_path):
    sizes = settings_for("step3p5") | {"model_type": "step3p7"}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    assert len(TracedModel(tmp_path).layers) == 4


def test_experts_that_are_stored_stacked(save):
    model, _ = save("qwen3_moe")
    assert_serves_as(variant(model, tiny.oracle(model).state_dict()), model)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("experts.5.up_proj.weight", "7 of the 8 tensors"),
        ("gate.e_score_correction_bias", "no tensor for .*e_score_correction_bias"),
    ],
)
def test_a_missing_expert_or_learned_buffer_stops_the_load(save, lost, message):
    model, tensors = save("deepseek_v3")
    del tensors[f"model.layers.2.mlp.{lost}"]
    with pytest.raises(ModelError, match=message):
        Chain(variant(model, tensors), (0, 4))


def to_fp8(weight, block):
    """Scales as DeepSeek publishes them, and what Transformers makes of the two."""
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0])
    )
    tiles = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = tiles.abs().amax((1, 3)) / 448
    packed = (tiles / scales[:, None, :, None]).reshape(padded.shape).to(torch.float8_e4m3fn)
    widened = Fp8Dequantize(None)._dequantize_one(packed, scales, torch.float32)
    whole = slice(len(weight)), slice(weight.shape[1])
    return packed[whole], scales, widened[whole].contiguous()


@pytest.mark.parametrize(("family", "block"), [("deepseek_v3", [16, 32]), ("llama", None)])
def test_fp8_by_block_or_by_tensor(save, tmp_path, family, block):
    model, tensors = save(family)
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored[name], scales, tensors[name] = to_fp8(tensors[name], block or tensors[name].shape)
        stored[f"{name}_scale_inv"] = scales if block else scales.reshape(())
    save_file(tensors, Path(model, FILE))
    settings = {"quant_method": "fp8", "weight_block_size": block}
    folder = variant(model, stored, quantization_config=settings)
    assert_serves_as(folder, model)
    assert_stays_packed(folder, model)

    ranges = [LayerRange(0, 0, 2), LayerRange(1, 2, 4)]
    write_shards(ModelSource.find(folder), tmp_path / "shards", ranges, [1, 1 if block else 2])
    assert_serves_as(str(tmp_path / "shards"), model)
    edit_config(folder, quantization_config=None)
    with pytest.raises(ModelError, match="is stored as F8_E4M3"):
        Chain(folder, (0, 4))


def test_mxfp4(save):
    model, tensors = save("gpt_oss", hidden_size=64, intermediate_size=32)
    stored, random = dict(tensors), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, depth, rows = stored.pop(name).shape
        shape = experts, rows, depth // 32
        blocks = torch.from_numpy(random.integers(256, size=(*shape, 16), dtype=np.uint8))
        scales = torch.from_numpy(random.integers(121, 125, size=shape, dtype=np.uint8))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, Path(model, FILE))
    folder = variant(model, stored, quantization_config={"quant_method": "mxfp4"})
    assert_serves_as(folder, model)
    assert_stays_packed(folder, model)
    [(_, exact)], [(_, rounded)] = (
        Chain(folder, (0, 4), activations=kind).greedy([[1, 2, 3]], 1) for kind in ("exact", "int8")
    )
    assert 1e-5 < np.abs(rounded - exact).max() / np.ptp(exact) < 0.03


def test_pickled_weights_are_refused_by_name(save):
    model, _ = save()
    Path(model, FILE).rename(Path(model, "pytorch_model.bin"))
    with pytest.raises(ModelError, match=r"only pickle files.*pytorch_model\.bin"):
        Chain(model, (0, 4))

"""ModelOpt's checkpoints, NVFP4, and quantized experts in each layout that is published."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.errors import ModelError
from cluster.model.hf.traced_model import TracedModel
from tests.parity.quantized.test_layouts import assert_serves_as
from tests.support import tiny
from tests.support.checkpoints import FILE, variant
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers

SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
FP8 = torch.float8_e4m3fn
_GROUP = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _GROUP}},
    "ignore": ["lm_head", "re:.*router.*"],
}
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def random_fp4(shape, group):
    """The bytes, and the values that they stand for."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, torch.tensor(E2M1)[codes.int()].unflatten(
        -1, (-1, group)
    )


def nvfp4(weight):
    pairs, values = random_fp4(weight.shape, 16)
    scales, gain = (448 * torch.rand(values.shape[:-1])).to(FP8), (1 + torch.rand(())) / 6000
    wide = (values * scales.float()[..., None] * gain).flatten(-2)
    return {
        "weight": pairs,
        "weight_scale": scales,
        "weight_scale_2": gain,
        "input_scale": gain + 1,
    }, wide


def compressed_nvfp4(weight):
    stored, wide = nvfp4(weight)
    gain = 1 / stored["weight_scale_2"].reshape(1)
    return {
        "weight_packed": stored["weight"],
        "weight_scale": stored["weight_scale"],
        "weight_global_scale": gain,
    }, wide


def fp8(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": scale + 1}, codes.float() * scale


def modelopt(algorithm, **settings):
    return {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "ignore": ["lm_head", "*router*"],
        **settings,
    }


def quantize_linears(tensors, chosen):
    """Returns what is stored. `tensors` become the same weights as floats."""
    stored = dict(tensors)
    for name in [n for n in tensors if n.endswith("_proj.weight")]:
        own, tensors[name] = chosen(name)(stored.pop(name))
        stored |= {name.removesuffix("weight") + ending: tensor for ending, tensor in own.items()}
    return stored


def saved(tmp_path, family, **options):
    model = tiny.save_model(tmp_path / "model", family, **SIZES | {"head_dim": 16} | options)
    return model, load_file(Path(model, FILE))


@pytest.mark.parametrize(
    ("family", "quantize", "settings"),
    [
        ("llama", fp8, modelopt("FP8")),
        ("llama", nvfp4, modelopt("NVFP4")),
        ("qwen3_moe", nvfp4, modelopt("NVFP4")),
        ("qwen3_moe", compressed_nvfp4, COMPRESSED),
    ],
)
def test_each_form_stays_packed(tmp_path, family, quantize, settings):
    model, tensors = saved(tmp_path, family)
    stored = quantize_linears(tensors, lambda _: quantize)
    save_file(tensors, Path(model, FILE))
    assert_serves_as(variant(model, stored, quantization_config=settings), model, (0, 2, 4))


def test_mixed_precision_that_only_modelopts_own_file_states(tmp_path):
    model, tensors = saved(tmp_path, "qwen3_moe")
    folder = variant(model, quantize_linears(tensors, lambda n: nvfp4 if "experts" in n else fp8))
    save_file(tensors, Path(model, FILE))
    kinds = {f"self_attn.{x}_proj": "FP8" for x in "qkvo"} | {"mlp.experts": "W4A16_NVFP4"}
    layers = {
        f"model.layers.{i}.{name}": {"quant_algo": kind}
        for i in range(4)
        for name, kind in kinds.items()
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_serves_as(folder, model, (0, 2, 4))


@pytest.mark.parametrize(
    ("family", "options", "is_unfused"),
    [
        (
            "gemma4_text",
            {
                "enable_moe_block": True,
                "top_k_experts": 2,
                "num_experts": 32,
                "num_kv_shared_layers": 0,
                "hidden_size_per_layer_input": 0,
                "global_head_dim": 32,
            },
            True,
        ),
        ("llama4_text", {"intermediate_size": 32}, True),
        ("llama4_text", {"intermediate_size": 32}, False),
    ],
)
@pytest.mark.parametrize("quantize", [nvfp4, fp8])
def test_experts_that_the_model_has_stacked(tmp_path, family, options, is_unfused, quantize):
    model, tensors = saved(tmp_path, family, **options)
    stored, is_transposed = quantize_linears(tensors, lambda _: quantize), family == "llama4_text"
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = stored.pop(name).mT if is_transposed else stored.pop(name)
        if is_unfused:
            path, _, kind = name.rpartition(".")
            kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            parts = zip(kinds, stack.chunk(len(kinds), 1), strict=True)
            each = {
                f"{path}.{i}.{k}.weight": m.contiguous()
                for k, part in parts
                for i, m in enumerate(part)
            }
            stored |= quantize_linears(each, lambda _: quantize)
            wide = torch.cat(torch.stack(list(each.values())).chunk(len(kinds)), 1)
        else:
            own, wide = quantize(stack)
            stored[name] = own.pop("weight").mT.contiguous()
            stored |= {f"{name}_{k}": v.mT.contiguous() if v.dim() else v for k, v in own.items()}
        tensors[name] = (wide.mT if is_transposed else wide).contiguous()
    save_file(tensors, Path(model, FILE))
    settings = modelopt(quantize.__name__.upper())
    assert_serves_as(
        variant(model, stored, quantization_config=settings), model, (0, 2, 4 + ("gemma" in family))
    )


def test_deepseek_v4s_fp4_experts_and_power_of_two_scales(tmp_path):
    model, tensors = saved(tmp_path, "deepseek_v4", head_dim=24, intermediate_size=32)
    stored = dict(tensors)
    for name in [
        n for n in tensors if ".experts." in n or n.endswith(("wo_a.weight", "wq_a.weight"))
    ]:
        if ".experts." in name:
            pairs, values = random_fp4(tensors[name].shape, 32)
            scales = 2.0 ** torch.randint(-6, -3, values.shape[:2])
            stored[name], tensors[name] = (
                pairs.view(torch.int8),
                (values * scales[..., None]).flatten(1),
            )
        else:
            stored[name], scales = (tensors[name] * 64).to(FP8), torch.full((1, 1), 1 / 64)
            tensors[name] = stored[name].float() / 64
        stored[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    save_file(tensors, Path(model, FILE))
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    folder = variant(model, stored, quantization_config=settings, expert_dtype="fp4")
    assert_as_transformers(model, PROMPTS[1:2], Chain(folder, (0, 2, 4)).greedy(PROMPTS[1:2], 2))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo 'w4a8_awq'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        ({"kv_cache_quant_algo": "FP8"}, "no quant_algo"),
    ],
)
def test_other_forms_are_refused_from_the_config(tmp_path, settings, reason):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(ModelError, match=rf"\(modelopt\) with .*{reason}"):
        TracedModel(tmp_path)

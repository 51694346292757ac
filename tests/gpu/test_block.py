"""The fused block's kernels against torch, and the trial that decides where they may run."""

import pytest
import torch
from torch.nn import functional

from cluster.kernels.gpu import block
from cluster.kernels.gpu.attention import DeviceCache
from cluster.messages import AttentionShape
from cluster.model.fusion.gpu import gate_halves
from tests.gpu import DEVICE, TORCH_DEVICE
from tests.gpu.models import WHOLE, open_stage, save_two_layers
from tests.support.fusion import NORMS, fused_parts
from tests.support.in_process import stage_of

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.smoke)
DTYPES = [torch.float32, torch.float16, BF16]


def randn(*shape, dtype):
    return torch.randn(shape).to(TORCH_DEVICE, dtype)


def assert_close(out, right):
    tolerance = max(1e-5, 2 * torch.finfo(out.dtype).eps)
    torch.testing.assert_close(out.float(), right, rtol=tolerance, atol=tolerance)


def normalised(x, norm):
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.epsilon)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "size"), [(37, 50), (2, 4100)])
def test_a_norm_with_and_without_its_residual(dtype, rows, size):
    x, residual = randn(2, rows, size, dtype=dtype)
    norm = block.RmsNorm(randn(size, dtype=dtype), 0.1)
    for added, right in (None, x.float()), (residual, x.float() + residual):
        total, out = block.add_and_normalise(x, added, norm)
        assert_close(total, right)
        assert_close(out, normalised(right, norm))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("columns", "has_norms"), [(20, True), (8, False), (0, True)])
def test_heads_are_normalised_rotated_and_stored(dtype, columns, has_norms):
    tokens, size, slots = 21, 20, torch.randperm(64)[:21].to(TORCH_DEVICE)
    cache = DeviceCache(AttentionShape(6, 2, size, 1.0), 2, dtype, TORCH_DEVICE)
    cache.keys.zero_()
    parts = randn(tokens, 10 * size, dtype=dtype).split([6 * size, 2 * size, 2 * size], 1)
    norms = [block.RmsNorm(randn(size, dtype=dtype), 0.1) for _ in range(2)] if has_norms else None
    cos, sin = randn(2, tokens, 10, dtype=dtype)
    out = block.rotate_and_store(parts, norms, block.Rotation(cos, sin, columns), cache, slots)

    half = columns // 2
    cos, sin = cos[:, None, :half].float(), sin[:, None, :half].float()
    for index, ours in enumerate([out, cache.keys[slots]]):
        heads = parts[index].unflatten(1, (-1, size)).float()
        heads = normalised(heads, norms[index]) if norms else heads
        low, high, rest = heads.split([half, half, size - columns], 2)
        assert_close(ours, torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2))
    assert cache.values[slots].flatten(1).equal(parts[2])
    assert cache.keys.flatten(1).any(1).sum() == tokens


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gate(dtype):
    gate, up = (8 * randn(33, 2 * 45, dtype=dtype)).chunk(2, 1)
    assert_close(block.silu_and_multiply(gate, up), functional.silu(gate.float()) * up)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "changes", "parts"),
    [
        ("qwen3", {}, {"layer", "self_attn", "mlp"}),
        ("smollm3", {}, {"layer", "self_attn", "mlp"}),  # Its second layer has no RoPE.
        ("llama", {"hidden_act": "gelu", "attention_bias": True}, {"layer", "self_attn"}),
        # These have Llama's modules, and other arithmetic in one part.
        ("granite", {"residual_multiplier": 0.9}, {"self_attn", "mlp", *NORMS}),
        ("helium", {}, {"mlp", *NORMS}),  # RoPE pairs neighbouring columns.
        ("ministral3", {}, {"mlp", *NORMS}),  # Queries are scaled at far positions.
        ("olmo", {"clip_qkv": 1e3}, {"mlp"}),  # No trial reaches that clamp.
    ],
)
def test_the_trial_accepts_only_the_same_arithmetic(tmp_path, family, changes, parts, dtype):
    stage = open_stage(save_two_layers(tmp_path, family, **changes), dtype=dtype, max_graph_seqs=0)
    assert [fused_parts(stage, index) for index in range(*WHOLE)] == [parts] * 2


def test_a_norm_with_a_bias_too_small_for_the_trial_is_not_fused(tmp_path):
    stage = stage_of(save_two_layers(tmp_path), [(0, 1)], warm=False, device=DEVICE)
    norm = stage._traced_model.layers[0].input_layernorm
    norm.bias = torch.nn.Parameter(torch.full_like(norm.weight, 1e-7), requires_grad=False)
    norm.register_forward_hook(lambda module, args, output: output + module.bias)
    stage.warm_up()
    assert fused_parts(stage, 0) == {"self_attn", "mlp", NORMS[1]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_finds_a_scaled_residual_that_no_setting_shows(tmp_path, dtype):
    stage = stage_of(save_two_layers(tmp_path), [(0, 1)], warm=False, device=DEVICE, dtype=dtype)
    layer = stage._traced_model.layers[0]
    layer.mlp.register_forward_hook(lambda module, args, output: 0.9 * output)
    layer.mlp.act_fn = torch.nn.Tanhshrink()  # So that only the layer's own trial could see it.
    stage.warm_up()
    assert fused_parts(stage, 0) == {"self_attn", *NORMS}


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_joined_weights_are_held_once_and_stay_put_for_the_next_stage(tmp_path, quantize):
    """In a move, the old stage's graphs go on reading the weights that the new one shares."""
    model, options = save_two_layers(tmp_path), {"quantize": quantize, "max_graph_seqs": 0}

    def storages(stage):
        assert 0 in stage.compiler.fused
        attention = stage._traced_model.layers[0].self_attn
        matrices = [getattr(attention, f"{name}_proj").product.matrix for name in "qk"]
        return {(m.codes if quantize else m.weight).untyped_storage().data_ptr() for m in matrices}

    old = open_stage(model, [(0, 1)], **options)
    [address] = storages(old)
    new = open_stage(model, [(0, 1)], kept=old.loaded_weights([(0, 1)]), **options)
    assert storages(old) == storages(new) == {address}


@pytest.mark.parametrize(
    ("family", "changes", "is_fused"),
    [("mixtral", {}, True), ("mixtral", {"hidden_act": "gelu"}, False), ("gpt_oss", {}, False)],
)
def test_only_a_plain_silu_gate_of_experts_is_fused(tmp_path, family, changes, is_fused):
    stage = open_stage(save_two_layers(tmp_path, family, **changes), [(0, 1)], max_graph_seqs=0)
    [experts] = stage._traced_model.experts(0)
    assert (experts.activation is gate_halves) == is_fused

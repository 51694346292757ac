"""Files whose matrices are of any types. `sweep.py --mixed` tries every type, on wider models."""

import gguf
import numpy as np
import pytest

from cluster.errors import ModelError
from tests.parity.gguf import mixes
from tests.parity.gguf.cases import latent
from tests.parity.gguf.edited import folder_of, keys_of, read, rewritten, write
from tests.parity.gguf.samples import sample, two_stages
from tests.parity.gguf.test_architectures import weights_of
from tests.support.in_process import PROMPTS

# Each has a kernel to compile.
_TYPES = "Q8_0", "Q4_0", "NVFP4", "F16", "BF16", "F32"
_MOST = 1.25  # These matrices have so few rows that their padding counts.


def by_name(**types):
    return lambda name, _: types.get(name.split(".")[-2], "Q8_0")


@pytest.mark.parametrize("name", ["deepseek2-glm", "qwen35moe-fused", "gemma4-experts"])
def test_random_types_give_what_their_weights_give_as_floats(tmp_path, name):
    mixes.check(*mixes.mixed(sample(name), tmp_path, mixes.at_random(name, _TYPES)), _MOST)


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("gpt-oss", {"ffn_gate_exps": "Q4_0"}),  # Its model has a gate and an up in turn.
        ("granitehybrid", {"ffn_gate_shexp": "Q4_0", "ffn_up_exps": "F16", "token_embd": "F32"}),
        ("mixtral", dict.fromkeys(["attn_q", "ffn_gate_exps", "ffn_up_exps"], "NVFP4")),
    ],
)
def test_joined_and_scaled_matrices_stay_packed(tmp_path, name, types):
    mixes.check(*mixes.mixed(sample(name), tmp_path, by_name(**types)), _MOST)


@pytest.mark.parametrize("read_bytes", [1, 3000, 8000])
def test_a_matrix_is_the_same_however_it_is_read_and_cut(tmp_path, monkeypatch, read_bytes):
    types = dict.fromkeys(["attn_q", "ffn_gate_exps", "ffn_up_exps"], "NVFP4")
    path, _ = mixes.mixed(sample("mixtral"), tmp_path, by_name(**types))

    def logits():
        return [row for _, rows in two_stages(path).greedy(PROMPTS, 1) for row in rows]

    right = logits()
    monkeypatch.setattr("cluster.checkpoint.weights._PIECE_VALUES", 1)
    monkeypatch.setattr("cluster.checkpoint.layouts.gguf._LONGER_PIECES", 1)
    monkeypatch.setattr("cluster.checkpoint.layouts.gguf._READ_BYTES", read_bytes)
    assert np.array_equal(logits(), right)


def test_an_older_files_values_stay_packed(tmp_path):
    case = latent.CASES["deepseek2-v3-unsplit"]
    older = rewritten(sample("deepseek2-v3"), tmp_path / "older.gguf", case.keys, case.older)
    path, plain = mixes.mixed(older, tmp_path, by_name(attn_kv_b="Q4_0"))
    mixes.check(path, plain, _MOST)
    projection = two_stages(path).stages[0]._traced_model.layers[0].self_attn.kv_b_proj
    assert projection.grouped.products[1].nbytes == 4 * 32 * 18  # Heads, a panel, and a block.


def test_a_scale_of_the_wrong_shape_is_refused(tmp_path):
    path, _ = mixes.mixed(sample("mixtral"), tmp_path, by_name(ffn_up_exps="NVFP4"))
    tensors = [one for part in tmp_path.glob("mixed-*") for one in read(part)[1]]
    short = (t._replace(data=t.data[:1]) if t.name.endswith(".scale") else t for t in tensors)
    with pytest.raises(ModelError, match=r"ffn_up_exps\.scale is not F32 \[\d\]"):
        folder_of(write(path.with_name("short.gguf"), keys_of("mixtral"), short))


@pytest.mark.parametrize("codes", [0x00, 0x80, 0x01])
def test_mxfp4s_largest_exponent_is_read_where_a_float_holds_the_weights(tmp_path, codes):
    """`gguf` itself writes it, for a block of tiny weights."""
    kind, tensors = mixes.Type.MXFP4, list(read(sample("mixtral"))[1])
    at = [tensor.name for tensor in tensors].index("blk.0.attn_v.weight")
    data = gguf.quantize(gguf.dequantize(tensors[at].data, tensors[at].tensor_type), kind)
    data[1, :17] = 255, *[codes] * 16
    tensors[at] = tensors[at]._replace(data=data, tensor_type=kind)
    weights = weights_of(write(tmp_path / "a.gguf", keys_of("mixtral"), tensors))
    name = "model.layers.0.self_attn.v_proj.weight"
    if codes & 0x77:
        with pytest.raises(ModelError, match=r"v_proj\.weight is damaged"):
            weights.read(name)
    else:
        assert np.array_equal(weights.read(name), gguf.dequantize(data, kind))

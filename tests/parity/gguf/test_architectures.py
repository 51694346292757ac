"""An architecture is one record, which has passed the sweep."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cluster.checkpoint.gguf.architectures import ARCHITECTURES
from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.architectures.rules import LLAMA
from cluster.checkpoint.gguf.settings import amount
from cluster.checkpoint.quantized import ModelWeights
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.config import load_settings
from cluster.errors import ModelError
from cluster.model.hf.families import read_family
from cluster.model.hf.traced_model import TracedModel
from cluster.runtime.model_info import inspect_model
from tests.parity.gguf import cases
from tests.parity.gguf.edited import folder_of, keys_of, rewritten, write
from tests.parity.gguf.samples import sample
from tests.support.in_process import PROMPTS, Chain
from tests.support.tiny_configs import tiny_config

_KEYS = "blk.1.attn_k_b.weight"
SCALES = {
    "embedding_multiplier": ("embedding_scale", 3.0),
    "residual_multiplier": ("residual_scale", 0.5),
    "attention_multiplier": ("attention.scale", 2.0),
    "logits_scaling": ("logit_scale", 0.25),
}
# A Granite whose converter flips the rows of one matrix and doubles the norms.
TOY = Architecture(
    "toy",
    "granite",
    LLAMA | {name: amount(key) for name, (key, _) in SCALES.items()},
    defaults={"logit_scale": 0.25},
    undo={"ffn_up.": lambda rows, _: rows.flip(0), "norm.": lambda weight, _: weight / 2},
)


def converted(path, **changes):
    keys = {key: value for key, value in keys_of("qwen3").items() if key.startswith("tokenizer.")}
    config = AutoConfig.for_model(
        "granite", num_hidden_layers=2, hidden_size=32, intermediate_size=48,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2,
        vocab_size=len(keys["tokenizer.ggml.tokens"]),
        **{name: value for name, (_, value) in SCALES.items()},
    )  # fmt: skip
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, 2), []
    for name, weight in model.state_dict().items():
        name = table.get_name(name, [".weight"])
        weight = weight.flip(0) if "ffn_up." in name else weight * (1 + ("norm." in name))
        tensors.append(gguf.ReaderTensor(name, None, None, 0, 0, 0, weight.numpy(), None))
    own = {
        "block_count": 2, "context_length": 512, "embedding_length": 32, "feed_forward_length": 48,
        "attention.head_count": 4, "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        **dict(SCALES.values()), "logit_scale": None, **changes,
    }  # fmt: skip
    keys |= {f"toy.{key}": value for key, value in own.items()}
    return write(path, keys | {"general.architecture": "toy"}, tensors), model


def weights_of(path):
    source = ModelSource.find(str(path))
    return ModelWeights(Weights(source, print), read_family(source.folder()).quantization)


@pytest.fixture
def with_toy():
    ARCHITECTURES.append(TOY)
    yield
    ARCHITECTURES.remove(TOY)


def test_the_records_are_those_that_passed_the_sweep():
    lists = {path: cases.passed(path) for path in cases.kinds()}
    assert all(lists[path].keys() == own.keys() for path, own in cases.kinds().items())
    passed = {record for rows in lists.values() for record in rows.values()}
    assert sorted(passed) == sorted((one.name, one.model_type) for one in ARCHITECTURES)


def test_a_file_with_no_record_is_refused(tmp_path):
    with pytest.raises(ModelError, match="architecture 'toy'"):
        folder_of(converted(tmp_path / "toy.gguf", context_length=256)[0])


def test_two_stages_give_the_logits_of_the_model_that_was_converted(tmp_path, with_toy):
    path, model = converted(tmp_path / "toy.gguf")
    [(tokens, logits)] = Chain(str(path), (0, 1, 2)).greedy(PROMPTS[:1], 3)
    with torch.inference_mode():
        right = model(torch.tensor([PROMPTS[0] + tokens[:-1]])).logits[0, -3:].numpy()
    assert np.abs(logits - right).max() < 1e-3 < np.ptp(right)


def test_a_key_that_the_record_does_not_follow_is_refused(tmp_path, with_toy):
    with pytest.raises(ModelError, match=r"toy\.swin_norm"):
        folder_of(converted(tmp_path / "toy.gguf", swin_norm=True)[0])


def test_the_mtp_block_is_the_layer_after_the_last():
    """The sweep compares its guesses. The sample's is the second layer, upside down."""
    weights = weights_of(sample("deepseek2-glm"))
    for name in "self_attn.q_a_proj", "self_attn.kv_b_proj", "mlp.gate", "input_layernorm":
        last, mtp = (weights.read(f"model.layers.{layer}.{name}.weight") for layer in (1, 2))
        assert torch.equal(mtp, last.flip(0))
    for turns, name in enumerate(["enorm", "hnorm", "shared_head.norm"], 1):
        right = weights.read("model.norm.weight").roll(turns)
        assert torch.equal(weights.read(f"model.layers.2.{name}.weight"), right)
    model = inspect_model(load_settings(str(sample("deepseek2-glm")), draft="mtp")).description
    assert model.mtp.packed_experts == model.layers[1].packed_experts
    assert model.mtp.packed_experts.parameters


def test_a_matrix_made_of_two_types_is_read_as_floats(tmp_path):
    def half_in_floats(tensor):
        if tensor.name != "blk.0.ffn_up_shexp.weight":
            return tensor
        floats = gguf.dequantize(tensor.data, tensor.tensor_type)
        return tensor._replace(data=floats, tensor_type=gguf.GGMLQuantizationType.F32)

    tensors = map(half_in_floats, gguf.GGUFReader(sample("granitehybrid")).tensors)
    mixed = write(tmp_path / "mixed.gguf", keys_of("granitehybrid"), tensors)
    name = "model.layers.0.shared_mlp.input_linear.weight"
    assert torch.equal(weights_of(mixed).read(name), weights_of(sample("granitehybrid")).read(name))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda all: all.pop("blk.1.attn_v_b.weight"), "no tensor for .*kv_b_proj"),
        (
            lambda all: all.update({"blk.1.ffn_up_exps.scale": np.ones((6, 32), "f")}),
            "no place for",
        ),
        (lambda all: all.update({_KEYS: all[_KEYS][1:]}), "attn_k_b.weight has shape"),
    ],
)
def test_tensors_that_do_not_make_the_model_are_refused(tmp_path, change, words):
    with pytest.raises(ModelError, match=words):
        folder_of(rewritten(sample("deepseek2-v3"), tmp_path / "changed.gguf", {}, change))


def test_the_plan_counts_a_table_of_ngrams_at_its_size_in_the_file(tmp_path):
    config = tiny_config("qwen4_exp_text", heads_per_ngram=1, ple_embed_dim=64)
    types = {"model.layers.0.ple.ple_embedding.ngram_embedding.weight": "Q8_0"}
    config.quantization_config = {"quant_method": "gguf", "types": types, "embedding": None}
    config.save_pretrained(tmp_path)
    values, nbytes, _ = TracedModel(tmp_path).describe_layer(0).packed
    assert values > 2000 * 32 and nbytes == values // 32 * 34


def test_the_manual_names_every_architecture():
    page = (Path(__file__).parents[3] / "docs" / "gguf.md").read_text()
    section = page.partition("| Kind | Architectures |")[2].partition("Each has passed")[0]
    assert set(re.findall(r"`([\w.-]+)`", section)) == {one.name for one in ARCHITECTURES}

"""Files and tensors that would change the answers are never passed over in silence."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.config import load_settings
from cluster.errors import ModelError
from cluster.runtime.model_info import inspect_model
from tests.support.in_process import stage_of

ATTENTION = "model.layers.1.self_attn"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def refusal(model):
    with pytest.raises(ModelError) as raised:
        inspect_model(load_settings(str(model)))
    return str(raised.value)


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "adapters.safetensors",
    ],
)
def test_a_model_with_an_adapter_beside_it_is_refused(model, name):
    (model / name).write_text("{}")
    assert f"has an adapter beside its model ({name}). Adapters cannot be" in refusal(model)


@pytest.mark.parametrize("lacks", [["model.safetensors"], ["model.safetensors", "config.json"]])
def test_an_adapter_alone_is_named_as_one(model, lacks):
    for name in lacks:
        (model / name).unlink()
    (model / "adapter_model.safetensors").write_text("never opened")
    (model / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    assert "is an adapter for some/base, not a model" in refusal(model)


def test_a_gguf_adapter_is_named_as_one(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "tuned.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((4, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "adapter" in refusal(path).replace(str(tmp_path), "")


def test_a_config_that_names_other_weights_is_refused(model):
    config = json.loads((model / "config.json").read_text())
    config["transformers_weights"] = "tuned.safetensors"
    (model / "config.json").write_text(json.dumps(config))
    assert "puts its weights in tuned.safetensors" in refusal(model)


def load_with(model, tensors):
    save_file(load_file(model / "model.safetensors") | tensors, model / "model.safetensors")
    return stage_of(model, [(0, 4)], warm=False)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{ATTENTION}.q_proj.lora_A.default.weight", "an adapter's tensor"),
        (f"base_model.model.{ATTENTION}.q_proj.lora_B.weight", "an adapter's tensor"),
        ("model.embed_tokens.lora_embedding_A", "an adapter's tensor"),
        (f"{ATTENTION}.q_norm.weight", "its config leaves no place"),
        (f"{ATTENTION}.q_proj.bias", "its config leaves no place"),
    ],
)
def test_a_tensor_that_would_be_passed_over_is_refused(model, name, words):
    with pytest.raises(ModelError, match=words) as raised:
        load_with(model, {name: torch.ones(64)})
    assert name in str(raised.value)


def test_tensors_that_change_nothing_are_left_unread(model):
    unread = f"{ATTENTION}.rotary_emb.inv_freq", "model.layers.4.eh_proj.weight", "mtp.fc.weight"
    tensors = {name: torch.ones(8) for name in unread}
    assert load_with(model, tensors | {f"{ATTENTION}.q_proj.bias": torch.zeros(64)}).weight_bytes

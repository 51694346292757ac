"""Plans for a 70B model, from its config alone."""

import json

import pytest

from cluster.config import load_settings
from cluster.errors import CapacityError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.nodes import GB, Node
from cluster.runtime.model_info import inspect_model

LLAMA_70B = {
    "model_type": "llama", "dtype": "float16", "vocab_size": 128256, "num_hidden_layers": 80,
    "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64,
    "num_key_value_heads": 8, "max_position_embeddings": 4096,
}  # fmt: skip


def planner(folder, config=(), **given):
    """Plans on three GPUs of so many GB each."""
    (folder / "config.json").write_text(json.dumps(LLAMA_70B | dict(config)))
    model = inspect_model(load_settings(folder, **given)).description

    def plan(gpu_gb, **more):
        gpu = {"gpus": 1, "gpu_memory_bytes": int(gpu_gb * GB)}
        nodes = [Node(f"n{i}", f"10.0.0.{i}", 4, 0, **gpu) for i in range(3)]
        return plan_pipeline(model, nodes, load_settings(folder, **given | more))

    return plan


def weight_gb(plan):
    return sum(stage.load.weight_bytes for stage in plan.stages) / GB


def advice(plan, gpu_gb, **more):
    with pytest.raises(CapacityError) as caught:
        plan(gpu_gb, **more)
    remedies = str(caught.value).partition("What would help: ")[2].split("; or ")
    return [remedy for remedy in remedies if "--quantize" in remedy]


def test_awq_fits_three_16_gib_gpus(tmp_path):
    plan = planner(tmp_path, {"quantization_config": {"quant_method": "awq"}})
    # 68.45 billion weights at 4.25 bits, and the embedding and head at 16.
    assert weight_gb(plan(17.1, max_model_len=2048)) == pytest.approx(40.57, rel=1e-3)
    assert advice(plan, 12) == []


@pytest.mark.slow
def test_a_shortfall_advises_only_rounding_that_would_help(tmp_path):
    plan = planner(tmp_path)
    assert advice(plan, 40) == ["--quantize int8 or int4"]
    assert advice(plan, 24) == ["--quantize int4"]
    assert advice(plan, 8) == []
    assert advice(plan, 80, kv_cache_tokens=1_000_000) == []


@pytest.mark.slow
def test_that_advice_is_right(tmp_path):
    eight, four = (planner(tmp_path, quantize=kind) for kind in ("int8", "int4"))
    assert eight(40).kv_tokens >= 4096 and advice(eight, 24) == ["--quantize int4"]
    assert four(24).kv_tokens >= 4096 and advice(four, 8) == []
    # 67.78 billion weights at 4.5 bits, and 2.77 billion at 8.25.
    assert weight_gb(four(24)) == pytest.approx(40.99, rel=1e-3)

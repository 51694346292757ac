"""Write `files/`: tiny random models, as llama.cpp's converter and `llama-quantize` wrote them.

    python -m tests.parity.gguf.make_samples LLAMA_CPP_SOURCE LLAMA_CPP_BIN [NAME ...]

Before it is quantized, each file must give the logits of the model that it was converted from.
That holds the reader to the model itself, where Transformers' own reader leaves a setting out.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.parity.gguf.converter import converter, tokenizer
from tests.parity.gguf.samples import FOLDER, LOSSLESS
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers
from tests.support.tiny_configs import settings_for

# A row is at least one block: 32 weights, or 256 for a K-quant.
_SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
_SMALL |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
_SMALL |= {"num_experts": 4, "num_local_experts": 4, "num_key_value_heads": 2}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_LINEAR |= {"head_dim": 32, "linear_value_head_dim": 32}
_LINEAR["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN["original_max_position_embeddings"] = 128
_UNCUT_YARN, _NORMED = _YARN | {"truncate": False}, {"norm_topk_prob": True}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}
_CONVOLVED |= {"block_ff_dim": 32, "block_auto_adjust_ff_dim": False}
_ORIGINAL = {"original_max_position_embeddings": 256}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4} | _ORIGINAL
_LONGROPE |= {"long_factor": [2.0 + i for i in range(8)], "short_factor": [1.0] * 4 + [1.5] * 4}

_EVERY_TYPE = {
    "0.attn_q": "q2_k", "0.attn_k": "q3_k", "0.attn_v": "q5_k", "0.attn_output": "q4_0",
    "0.ffn_gate": "q4_1", "0.ffn_up": "q5_0", "0.ffn_down": "q5_1", "1.attn_q": "q8_0",
    "1.attn_k": "bf16", "1.attn_v": "f16", "1.attn_output": "q6_k",
}  # fmt: skip

# A model type, its settings, and the arguments of `llama-quantize`.
SAMPLES = {
    "dense": (
        "llama",
        _WIDE | {"tie_word_embeddings": True},
        [*(f"--tensor-type blk.{name}={kind}" for name, kind in _EVERY_TYPE.items()), "Q4_K_M"],
    ),
    "experts": ("qwen3_moe", _WIDE | {"num_key_value_heads": 1} | _NORMED, ["Q4_K_M"]),
    "gemma2": ("gemma2", _WINDOWS | {"query_pre_attn_scalar": 16}, ["Q4_0"]),
    "gemma3": (
        "gemma3_text",
        {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
        | {"query_pre_attn_scalar": 16, "hidden_size": 32},
        ["Q4_0"],
    ),
    "gpt-oss": ("gpt_oss", _WINDOWS | {"rope_parameters": _UNCUT_YARN}, ["MXFP4_MOE"]),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_positions": 128, "n_ctx": 128}, ["Q4_1"]),
    "lfm2": ("lfm2", _CONVOLVED, ["Q4_0"]),
    "llama3": ("llama", {"rope_parameters": _LLAMA3, "max_position_embeddings": 16384}, ["Q4_0"]),
    "minimax-m2": ("minimax_m2", {"rotary_dim": 8, "scoring_func": "sigmoid"}, ["Q4_0"]),
    "mixtral": ("mixtral", {}, ["MXFP4_MOE"]),
    "phi3": ("phi3", {"rope_parameters": _LONGROPE} | _ORIGINAL, ["Q4_0"]),
    "qwen2": ("qwen2", {"rope_parameters": _YARN, "layer_types": None}, ["Q5_0"]),
    "qwen2moe": ("qwen2_moe", {"layer_types": None, "sliding_window": None}, ["Q4_0"]),
    "qwen3": ("qwen3", {"head_dim": 32, "layer_types": None}, ["Q4_0"]),
    "qwen35": ("qwen3_5_text", _LINEAR, ["Q8_0"]),
    "qwen35moe": ("qwen3_5_moe_text", _LINEAR | {"vocab_size": 320}, ["Q4_0"]),
    "qwen35moe-fused": ("qwen3_5_moe_text", _LINEAR | {"vocab_size": 320}, ["MXFP4_MOE"]),
}  # fmt: skip

_CONVERTER_FLAGS = {
    "qwen35moe-fused": ["--no-mtp", "--fuse-gate-up-exps"],
    "qwen35": ["--no-mtp"],
    "qwen35moe": ["--no-mtp"],
}


def make_lossless(folder):
    """Give the matrices values that MXFP4, for experts, and Q8_0 hold exactly."""
    tensors = load_file(path := Path(folder, "model.safetensors"))
    for name, tensor in tensors.items():
        if tensor.dim() > 1:
            unit = 1 / 8 if ".experts." in name else 127 / 1024
            tensors[name] = (tensor / unit).round().clamp(-1, 1) * unit
    save_file(tensors, path, {"format": "pt"})


def make(name, convert, programs, scratch):
    kind, settings, flags = SAMPLES[name]
    usual = settings_for(kind)
    usual |= {key: value for key, value in _SMALL.items() if key in usual}
    config = AutoConfig.for_model(kind, **usual | settings)
    original, whole = tiny.save_config(scratch / name, config), scratch / f"{name}.gguf"
    if name in LOSSLESS:
        make_lossless(original)
        logits = [tiny.oracle_logits(original, prompt)[-1] for prompt in PROMPTS]
        np.save(FOLDER / name, np.stack(logits))
    tokenizer().save_pretrained(original)
    convert(original, "--outtype=f32", f"--outfile={whole}", *_CONVERTER_FLAGS.get(name, ()))
    results = Chain(str(whole), (0, config.num_hidden_layers)).greedy(PROMPTS, 4)
    assert_as_transformers(original, PROMPTS, results)
    *options, recipe = " ".join(flags).split()
    quantize = Path(programs, "llama-quantize"), *options, whole, FOLDER / whole.name, recipe
    subprocess.run(quantize, check=True)
    if name == "qwen3":
        (FOLDER / "parts").mkdir(exist_ok=True)
        split = Path(programs, "llama-gguf-split"), "--split-max-tensors", "9"
        subprocess.run([*split, FOLDER / whole.name, FOLDER / "parts" / name], check=True)


if __name__ == "__main__":
    with converter(sys.argv[1]) as convert, tempfile.TemporaryDirectory() as folder:
        for sample in sys.argv[3:] or SAMPLES:
            make(sample, convert, sys.argv[2], Path(folder))

"""Mixtures of experts with random weights, written a little at a time, to be loaded."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from cluster.checkpoint.identity import MODEL_FILE
from cluster.checkpoint.tensor_file import Form, write_tensors
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.weightless import own_tensors

_VOCABULARY, _HEAD_SIZE, _FP8_BLOCK = 256, 64, 128


def write_q4_k(folder: Path, layers: int, experts: int, size: int) -> Path:
    """A GGUF file of Qwen3's. As in Qwen3.6, an expert is about a quarter as wide as the model."""
    width, heads = max(256, size // 4), size // _HEAD_SIZE
    writer = gguf.GGUFWriter(path := folder / "model.gguf", "qwen3moe")
    for setter, value in {
        writer.add_block_count: layers, writer.add_embedding_length: size,
        writer.add_feed_forward_length: width, writer.add_expert_feed_forward_length: width,
        writer.add_expert_count: experts, writer.add_expert_used_count: 8,
        writer.add_head_count: heads, writer.add_head_count_kv: heads,
        writer.add_key_length: _HEAD_SIZE, writer.add_value_length: _HEAD_SIZE,
        writer.add_context_length: 4096, writer.add_layer_norm_rms_eps: 1e-6,
        writer.add_rope_freq_base: 1e6, writer.add_tokenizer_model: "llama",
    }.items():  # fmt: skip
        setter(value)
    writer.add_token_list([f"<0x{octet:02X}>" for octet in range(_VOCABULARY)])
    writer.add_token_types([gguf.TokenType.BYTE] * _VOCABULARY)
    layer = {f"attn_{name}": (size, size) for name in ("q", "k", "v", "output")} | {
        "attn_norm": (size,), "ffn_norm": (size,), "attn_q_norm": (_HEAD_SIZE,),
        "attn_k_norm": (_HEAD_SIZE,), "ffn_gate_inp": (experts, size),
        "ffn_gate_exps": (experts, width, size), "ffn_up_exps": (experts, width, size),
        "ffn_down_exps": (experts, size, width),
    }  # fmt: skip
    shapes = dict.fromkeys(("token_embd", "output"), (_VOCABULARY, size)) | {"output_norm": (size,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    draw, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_K
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = draw.integers(256, size=(max(map(math.prod, shapes.values())) // weights, nbytes))
    blocks = blocks.astype(np.uint8)
    blocks[:, :4] = np.array([2e-4, 15e-4], np.float16).view(np.uint8)  # The mean is then 0.
    for name, shape in shapes.items():
        if len(shape) == 1 or name.endswith("gate_inp"):
            writer.add_tensor(f"{name}.weight", draw.normal(size=shape).astype(np.float32))
        else:
            rows = blocks[: math.prod(shape) // weights].reshape(*shape[:-1], -1)
            writer.add_tensor(f"{name}.weight", rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_fp8(folder: Path, layers: int, experts: int, size: int) -> Path:
    """Under DeepSeek-R1's published names. With a `size` of 7168, its layers are R1's."""
    config = {
        "model_type": "deepseek_v3", "num_hidden_layers": layers, "first_k_dense_replace": 0,
        "n_routed_experts": experts, "dtype": "bfloat16", "vocab_size": _VOCABULARY,
        "hidden_size": size, "moe_intermediate_size": _FP8_BLOCK * max(1, size // 448),
        "num_attention_heads": size // 56, "num_key_value_heads": size // 56,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK] * 2},
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    forms = {}
    for path, module in TracedModel(folder).modules_of(0, layers).items():
        for name, tensor in own_tensors(module).items():
            for stored, shape in _as_published(path, name, tuple(tensor.shape)):
                is_fp8 = "proj" in stored
                forms[stored] = Form("F8_E4M3" if is_fp8 else "F32", shape)
                if is_fp8:
                    scales = tuple(-(-n // _FP8_BLOCK) for n in shape)
                    forms[f"{stored}_scale_inv"] = Form("F32", scales)
    codes = np.random.default_rng(0).integers(0x20, 0x40, 1 << 22, dtype=np.uint8)

    def runs(name: str) -> Iterator[np.ndarray]:
        nbytes, run = forms[name].nbytes, codes
        if forms[name].dtype == "F32":
            run = np.full(len(codes) // 4, 1e-3, np.float32).view(np.uint8)
        return (run[: nbytes - done] for done in range(0, nbytes, len(run)))

    write_tensors(folder / MODEL_FILE, forms, runs)
    return folder


def _as_published(
    path: str, name: str, shape: tuple[int, ...]
) -> list[tuple[str, tuple[int, ...]]]:
    if len(shape) < 3:
        return [(f"{path}.{name}", shape)]
    kinds = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    each = shape[1] // len(kinds), shape[2]
    return [(f"{path}.{index}.{kind}.weight", each) for index in range(shape[0]) for kind in kinds]


WRITERS = {"q4_k": write_q4_k, "fp8": write_fp8}

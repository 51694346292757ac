"""A few layers of today's architectures at their true widths, as GGUF files with random weights.

`python -m benchmarks.slices LLAMA_CPP_SOURCE FOLDER` makes them with that converter and
llama-cpp-python. A slice times what a model's layers cost. Its answers mean nothing.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.workloads import MODEL

_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "beta_fast": 32.0}
SLICES = {
    # Qwen3-4B.
    "dense": ("qwen3", {
        "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 6,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    }),
    # Qwen3.6-35B-A3B, with 64 of its 256 experts.
    "hybrid": ("qwen3_5_moe_text", {
        "hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16, "head_dim": 256,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"], "num_key_value_heads": 2,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "num_experts": 64, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10], "mrope_interleaved": True,
        },
    }),
    # gpt-oss-20b, with 8 of its 32 experts.
    "gpt-oss": ("gpt_oss", {
        "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 4, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "num_local_experts": 8,
        "num_experts_per_tok": 4, "sliding_window": 128,
        "rope_parameters": _YARN | {
            "beta_slow": 1.0, "rope_theta": 150000.0, "factor": 32.0, "truncate": False
        },
    }),
    # DeepSeek-V3's layers at the width of DeepSeek-V2-Lite and GLM-4.7-Flash, with 24 experts.
    "latent": ("deepseek_v3", {
        "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 4, "n_group": 1,
        "first_k_dense_replace": 1, "num_attention_heads": 16, "num_key_value_heads": 16,
        "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "n_routed_experts": 24, "topk_group": 1, "num_experts_per_tok": 4,
        "n_shared_experts": 1, "moe_intermediate_size": 1536, "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
    }),
}  # fmt: skip
IQ = "IQ"
_LOW_BITS = {"gate": Type.IQ2_XXS, "up": Type.IQ2_XXS, "down": Type.IQ3_XXS}
_DEVIATION = 0.02  # That of Transformers' random weights.
# By the model's type, some slices would get a pre-tokenizer that the converter does not know.
_CONVERT = f"""
import runpy, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{MODEL}")
transformers.AutoTokenizer.from_pretrained = lambda *_, **__: tokenizer
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def four_bits(name: str) -> str:
    """The mix in which this architecture is published."""
    return "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M"


def file_of(folder: Path, name: str, kind: str) -> Path:
    return folder / f"{name}-{kind}.gguf"


def make(name: str, folder: Path, source: Path) -> None:
    import torch
    import transformers

    from benchmarks.llama_peer import quantize

    model_type, sizes = SLICES[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 131072}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, bos_token_id=1, eos_token_id=2, pad_token_id=2
    )
    config.tie_word_embeddings = False
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)
    del model

    floats = file_of(folder, name, "F16")
    flags = "--outtype=f16", f"--outfile={floats}", *["--no-mtp"] * (name == "hybrid")
    command = sys.executable, "-c", _CONVERT, folder / name, *flags
    subprocess.run(command, cwd=source, check=True)
    usual = file_of(folder, name, four_bits(name))
    quantize(str(floats), [four_bits(name), str(usual)])
    floats.unlink()
    write_low_bits(usual, file_of(folder, name, IQ))


def write_low_bits(usual: Path, target: Path) -> None:
    """As in the dynamic quantizations, MLPs and experts take IQ types and the rest stays.

    Their blocks are random, since the search for the best would take an hour and time the same.
    """
    reader, random = gguf.GGUFReader(usual), np.random.default_rng(0)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if match := re.search(r"ffn_(gate|up|down)(_exps)?\.weight", tensor.name):
            # llama.cpp falls back to this type for rows that are not whole blocks.
            kind = Type.IQ4_NL if tensor.shape[0] % gguf.QK_K else _LOW_BITS[match[1]]
            data = _random_blocks(tensor.shape[::-1].tolist(), kind, random)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_blocks(shape: list[int], kind: Type, random: np.random.Generator) -> np.ndarray:
    data = random.integers(256, size=gguf.quant_shape_to_byte_shape(shape, kind), dtype=np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scales = blocks[:, :2].view(np.float16)
    scales[:] = 1
    scales[:] = _DEVIATION / gguf.dequantize(blocks[:1000], kind).std()
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's, with its converter")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--names", nargs="+", choices=SLICES, default=list(SLICES))
    given = parser.parse_args()
    for name in given.names:
        make(name, given.folder.absolute(), given.source)


if __name__ == "__main__":
    main()

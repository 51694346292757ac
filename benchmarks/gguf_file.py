"""Write a SmolLM2 checkpoint as F16 GGUF, so that llama.cpp runs the same weights."""

import json
from pathlib import Path

import gguf
from transformers import AutoConfig

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights


def write_gguf(model: str, target: Path) -> None:
    source = ModelSource.find(model)
    config = AutoConfig.from_pretrained(source.folder())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for setter, value in {
        writer.add_block_count: config.num_hidden_layers,
        writer.add_embedding_length: config.hidden_size,
        writer.add_feed_forward_length: config.intermediate_size,
        writer.add_context_length: config.max_position_embeddings,
        writer.add_head_count: config.num_attention_heads,
        writer.add_head_count_kv: config.num_key_value_heads,
        writer.add_layer_norm_rms_eps: config.rms_norm_eps,
        writer.add_rope_freq_base: config.rope_parameters["rope_theta"],
        writer.add_tokenizer_model: "gpt2",
        writer.add_tokenizer_pre: "smollm",
    }.items():
        setter(value)
    vocabulary = json.loads((source.folder() / "tokenizer.json").read_bytes())["model"]["vocab"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.__getitem__))
    gguf.SpecialVocab(source.folder(), load_merges=True).add_to_gguf(writer, quiet=True)

    weights = Weights(source, lambda *_: None)
    renamer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for stem, (_, new_stem) in renamer.mapping.items():
        if f"{stem}.weight" not in weights:
            continue
        tensor = weights.read(f"{stem}.weight").float()
        if stem.endswith(("q_proj", "k_proj")):  # llama.cpp pairs neighbours, not halves, in RoPE.
            halves = tensor.view(-1, 2, config.head_dim // 2, config.hidden_size)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(
            f"{new_stem}.weight", (tensor.half() if tensor.dim() > 1 else tensor).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

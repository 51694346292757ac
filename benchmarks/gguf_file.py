"""Write a SmolLM2 or Granite MoE checkpoint as F16 GGUF, so that peers run the same weights."""

import json
from pathlib import Path

import gguf
from transformers import AutoConfig

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights


def write_gguf(model: str, target: Path) -> None:
    source = ModelSource.find(model)
    config = AutoConfig.from_pretrained(source.folder())
    has_experts = config.model_type == "granitemoe"
    writer = gguf.GGUFWriter(target, "granitemoe" if has_experts else "llama")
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
        writer.add_tokenizer_pre: "refact" if has_experts else "smollm",
    }.items():
        setter(value)
    if has_experts:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    tokenizer = json.loads((source.folder() / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | added
    writer.add_token_list(tokens := sorted(vocabulary, key=vocabulary.__getitem__))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([kinds[token in added] for token in tokens])
    gguf.SpecialVocab(source.folder(), load_merges=True).add_to_gguf(writer, quiet=True)

    weights = Weights(source, lambda *_: None)
    renamer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for stem, (_, new_stem) in renamer.mapping.items():
        if f"{stem}.weight" not in weights:
            continue
        tensor = weights.read(f"{stem}.weight").float()
        if stem.endswith(("q_proj", "k_proj")):  # llama.cpp pairs neighbours, not halves, in RoPE.
            halves = tensor.view(
                -1, 2, config.hidden_size // config.num_attention_heads // 2, config.hidden_size
            )
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        is_exact = tensor.dim() == 1 or new_stem.endswith("ffn_gate_inp")
        writer.add_tensor(f"{new_stem}.weight", (tensor if is_exact else tensor.half()).numpy())
    for layer in range(config.num_hidden_layers * has_experts):
        stacks = weights.read(f"model.layers.{layer}.block_sparse_moe.input_linear.weight")
        for name, stack in zip(("gate", "up"), stacks.half().chunk(2, 1), strict=True):
            writer.add_tensor(f"blk.{layer}.ffn_{name}_exps.weight", stack.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

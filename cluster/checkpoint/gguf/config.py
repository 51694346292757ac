"""A GGUF file's settings as a Transformers config, with llama.cpp's default for each.

Transformers' own mapping skips the keys that it does not know, which gives another model than the
file's. Here every key of the architecture is followed, or has a value that changes nothing, or
the file is refused.
"""

from transformers import AutoConfig, PreTrainedConfig

from cluster.checkpoint.gguf.architectures import ARCHITECTURES
from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.settings import WINDOW, Settings
from cluster.errors import ModelError

# Where an architecture does not read one of these keys, these values of it change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    WINDOW: (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# Where an architecture does not read one of these, no value of it changes a text's logits.
_IDLE = (
    "vocab_size", "vocab_size_unpadded", "pooling_type", "rope.dimension_sections",
    "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",
)  # fmt: skip


def architecture_of(header: Header) -> Architecture:
    for one in ARCHITECTURES:
        if one.name == header.architecture and one.when(header.settings):
            return one
    names = ", ".join(dict.fromkeys(one.name for one in ARCHITECTURES))
    raise ModelError(
        f"{header.name} has the architecture {header.architecture!r:.100}, and GGUF files are "
        f"read only for {names}: use the model's safetensors"
    )


def read_config(header: Header) -> PreTrainedConfig:
    architecture, stated = architecture_of(header), header.settings
    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.name} holds no model: it has no tensor token_embd.weight")
    stated.assume(architecture.defaults)
    file = Settings(header)
    config: dict[str, object] = {
        "num_hidden_layers": file.layers,
        "hidden_size": file.width,
        "num_attention_heads": file.heads,
        "max_position_embeddings": file.number("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if stated.has("feed_forward_length"):  # A model of experts needs none.
        config["intermediate_size"] = file.number("feed_forward_length")
    for name, rule in architecture.config.items():
        config[name] = rule(file) if callable(rule) else rule
    for key, rule in architecture.expects.items():
        stated.expect(key, rule(file) if callable(rule) else rule)
    stated.ignore(*_IDLE)
    implied = dict.fromkeys(("attention.value_length", "rope.dimension_count"), (file.head,))
    stated.check_all_are_read(
        _NEUTRAL | implied | {"rope.freq_base_swa": (file.rope["rope_theta"],)}
    )
    header.under("prism").check_all_are_read()  # Its weights are stored rotated.
    return AutoConfig.for_model(architecture.model_type, **config)

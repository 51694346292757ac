"""A GGUF file's settings as a Transformers config, with llama.cpp's default for each.

Transformers' own mapping skips the keys that it does not know, which gives another model than the
file's. Here every key of the architecture is followed, or has a value that changes nothing, or
the file is refused.
"""

from typing import cast

from transformers import AutoConfig, PreTrainedConfig

from cluster.checkpoint.gguf.architectures import ARCHITECTURES
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import WIDTH
from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.settings import WINDOW, Settings, number
from cluster.errors import ModelError

# Where an architecture does not read one of these keys, these values of it change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.head_count": (0,),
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
    "vocab_size", "vocab_size_unpadded", "pooling_type", "rope.dimension_sections", WIDTH,
    "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",
)  # fmt: skip


def architecture_of(header: Header) -> Architecture:
    for one in ARCHITECTURES:
        is_own = one.name == header.architecture and one.when(header.settings)
        if is_own and (not one.with_tensor or any(one.with_tensor in n for n in header.tensors)):
            return one
    names = sorted({one.name for one in ARCHITECTURES})
    if header.architecture in names:
        raise ModelError(f"{header.name} is a variant of {header.architecture} that is not read")
    raise ModelError(
        f"{header.name} has the architecture {header.architecture!r:.100}, and GGUF files are "
        f"read only for {', '.join(names)}: use the model's safetensors"
    )


def read_config(header: Header) -> PreTrainedConfig:
    architecture, stated = architecture_of(header), header.settings
    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.name} holds no model: it has no tensor token_embd.weight")
    stated.assume(architecture.defaults)
    file = Settings(header)
    rules: Rules = {
        "num_hidden_layers": file.layers,
        "hidden_size": file.width,
        "max_position_embeddings": number("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if file.heads:
        rules["num_attention_heads"] = file.heads
    if stated.has(WIDTH) and file.has(".ffn_"):  # A model of experts needs none.
        rules["intermediate_size"] = number(WIDTH)
    rules |= architecture.config
    config = {name: rule(file) if callable(rule) else rule for name, rule in rules.items()}
    config |= cast(dict[str, object], config.pop("**", {}))
    for key, rule in architecture.expects.items():
        stated.expect(key, rule(file) if callable(rule) else rule)
    stated.ignore(*_IDLE, *architecture.idle)
    implied: dict[str, tuple[object, ...]] = dict.fromkeys(
        ("attention.value_length", "rope.dimension_count"), (file.head,)
    )
    implied["rope.freq_base_swa"] = (file.rope["rope_theta"],)
    stated.check_all_are_read(_NEUTRAL | implied)
    header.under("prism").check_all_are_read()  # Its weights are stored rotated.
    return AutoConfig.for_model(architecture.model_type, **config)

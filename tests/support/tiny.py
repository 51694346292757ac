"""Tiny random models, and Transformers as the oracle."""

import functools
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tests.support.tiny_configs import tiny_config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB = 300  # More than the tokenizer's 258, as in many published models.
BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

# How each family writes a call, and the markers that its tokenizer has: special ones, then plain.
CALLS = {
    "hermes": (
        """<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>""",
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "llama": (
        """<|python_tag|>{"name": "NAME", "parameters": ARGUMENTS}""",
        ["<|python_tag|>"],
        [],
    ),
    "mistral": (
        """[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}]""",
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral, name first": (
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        [],
    ),
}

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "cohere": GROUPED,
    "cohere2": GROUPED | WINDOWS,
    "gemma": GROUPED | {"head_dim": 16},
    "gemma2": GROUPED | WINDOWS | {"head_dim": 16, "attn_logit_softcapping": 1.0},
    "gemma3_text": GROUPED | WINDOWS | {"head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "granite": GROUPED
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 37},
    "olmo": GROUPED | {"clip_qkv": 1.0},
    "olmo2": GROUPED,
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 24},
    "phi": {},
    "phi3": GROUPED,
    "qwen2": GROUPED | WINDOWS | {"use_sliding_window": True},
    "qwen3": GROUPED | {"head_dim": 20},
    "smollm3": GROUPED,
    "stablelm": GROUPED | {"partial_rotary_factor": 0.5},
    "starcoder2": GROUPED | {"sliding_window": 9},
}
# The types that CI runs besides those above. Their configs come from `tiny_configs`.
MECHANISMS = (
    "qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4_moe", "gemma4_text", "qwen3_next",
    "qwen3_5_text", "lfm2", "bamba", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4_moe_text",
    "llama4_text", "jamba", "gemma3n_text",
)  # fmt: skip
MULTIMODAL = ("gemma3", "gemma4", "qwen3_5", "mistral3", "qwen3_vl_moe", "kimi_k25")


def without_timm(function):
    """Gemma 3n's vision tower needs timm, and takes no part in a text's logits."""
    tower = "transformers.models.timm_wrapper.modeling_timm_wrapper.TimmWrapperModel._from_config"
    return mock.patch(tower, lambda *_, **__: torch.nn.Identity())(function)


def byte_tokenizer():
    """One token for each byte, so that any character outside ASCII is split."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def tool_template(family="hermes"):
    """Writes what `CHAT_TEMPLATE` does, but for tools, calls, and a variable `thought`."""
    call = CALLS[family][0].replace("NAME", "{{ c.function.name }}")
    call = call.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    if family == "mistral":  # Its calls share one list.
        call = call.replace("[TOOL_CALLS] [", "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}")
        call = call.removesuffix("]") + "{{ ']' if loop.last }}"
    if "mistral" in family:
        call += "{{ raise_exception('An id has 9 characters') if c.id | length != 9 }}"
    return (
        "{{ bos_token }}{% for t in tools or [] %}[tool]{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.id }}" + call + "{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{{ thought }}{% endif %}"
    )


def save_model(folder, family="llama", dtype=torch.float32, shard_size="1GB", **overrides):
    """`family` is any model type. Those in `FAMILIES` have sizes that tests may rely on."""
    if family in FAMILIES:
        config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | overrides)
    else:
        config = tiny_config(family, **overrides)
    return save_config(folder, config, dtype, shard_size)


@without_timm
def save_config(folder, config, dtype=torch.float32, shard_size="1GB"):
    """Weights lively enough that a wrong position, mask or scale changes the output."""
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.15 if parameter.dim() > 1 else 0.2)
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in saved and buffer.is_floating_point():  # Learned, as a router's bias is.
            buffer += torch.randn_like(buffer) * 0.1
        elif name.endswith("tid2eid"):  # The experts of each token id.
            buffer.copy_(
                torch.rand(len(buffer), config.num_local_experts).topk(buffer.shape[1]).indices
            )
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def _auto_class(config):
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    whole = multimodal and (hasattr(config, "text_config") or config.model_type == "mistral4")
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


@functools.lru_cache(maxsize=2)
@without_timm
def oracle(model):
    auto_class = _auto_class(AutoConfig.from_pretrained(model))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto_class.from_pretrained(model, dtype=torch.float32, **options).eval()


@torch.inference_mode()
def oracle_logits(model, tokens):
    return oracle(model)(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


@torch.inference_mode()
def oracle_greedy(model, prompt, count):
    """`count` greedy tokens, with no stop at EOS."""
    ids = torch.tensor([prompt])
    output = oracle(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    return output[0, len(prompt) :].tolist()

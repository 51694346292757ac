"""A GGUF file's settings as a Transformers config, with llama.cpp's default for each.

Transformers' own mapping skips the keys that it does not know, which gives another model than the
file's. Here every key of the architecture is followed, or has a value that changes nothing, or
the file is refused.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.metadata import Amount, Count, Size
from cluster.checkpoint.gguf.rope import rope_parameters
from cluster.errors import ModelError

_FULL, _SLIDING = "full_attention", "sliding_attention"
_KV_HEADS, _WINDOW = "attention.head_count_kv", "attention.sliding_window"
_EPSILON = "attention.layer_norm_rms_epsilon"
# Where an architecture does not read one of these keys, these values of it change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    _WINDOW: (0,),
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
    "vocab_size", "vocab_size_unpadded", "pooling_type", "rope.dimension_sections", _EPSILON,
    "attention.layer_norm_epsilon",
)  # fmt: skip


class _Model:
    """One file's config, while it is worked out."""

    def __init__(self, header: Header) -> None:
        self.header, self.stated = header, header.settings
        blocks = self.stated.need("block_count", Size)
        self.layers = blocks - self.stated.get("nextn_predict_layers", Count, 0)
        found = {block[1] for name in header.tensors if (block := re.match(r"blk\.(\d+)", name))}
        if not 0 < self.layers <= len(found):
            raise self.stated.refusal("block_count", f"and tensors for {len(found)} blocks")
        shapes = (one.shape for one in header.tensors.values() if one.name.startswith("blk."))
        self._widest = max(map(max, shapes))
        self.width, self.heads = self.size("embedding_length"), self.size("attention.head_count")
        self.head = self.size("attention.key_length", self.width // self.heads)
        self.stated.expect("attention.value_length", self.head)
        self.rope = rope_parameters(header)
        self.config: dict[str, object] = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.number("context_length"),
        }

    def size(self, key: str, default: int | None = None) -> int:
        """One that shapes a layer's tensors. With a damaged one, the model takes gigabytes."""
        if (size := self.number(key, default)) > self._widest:
            raise self.stated.refusal(key, "which is more than any of its layers' tensors has")
        return size

    def number(self, key: str, default: int | None = None) -> int:
        """A file may state it for each layer."""
        if not self.stated.is_list(key):
            return self.stated.get(key, Size, default) if default else self.stated.need(key, Size)
        if len(sizes := set(self.stated.need(key, list[Size]))) != 1:
            raise self.stated.refusal(key)
        return sizes.pop()

    def like_llama(self) -> None:
        self.config |= {
            "head_dim": self.head,
            "num_key_value_heads": self.size(_KV_HEADS, self.heads),
            "rms_norm_eps": self.stated.need(_EPSILON, Amount),
            "rope_parameters": self.rope,
        }

    def partial_rope(self) -> None:
        self.rope["partial_rotary_factor"] = (
            self.size("rope.dimension_count", self.head) / self.head
        )

    def experts(self, count_name: str, gating: int = 1) -> None:
        """A `gating` of 1 is softmax, and 2 is sigmoid."""
        count, used = self.size("expert_count"), self.size("expert_used_count")
        if used > count:
            raise self.stated.refusal("expert_used_count", f"of only {count} experts")
        self.stated.expect("expert_gating_func", gating)
        self.config |= {count_name: count, "num_experts_per_tok": used}

    def windows(self, window: int, period: int) -> None:
        """The last layer of each period sees everything."""
        key = "attention.sliding_window_pattern"
        if self.stated.is_list(key):
            slides = self.stated.need(key, list[bool])
        else:
            period = self.stated.get(key, Count, period)
            slides = [not period or i % period < period - 1 for i in range(self.layers)]
        self.config["layer_types"] = [_SLIDING if window and s else _FULL for s in slides]
        self.config |= {"sliding_window": window} if window else {}

    def soft_cap(self, key: str, default: float) -> None:
        self.config[key] = self.stated.get(key, Amount, default) or None


def _llama(model: _Model) -> None:
    model.like_llama()
    if model.stated.get("expert_count", Count):
        model.config["model_type"] = "mixtral"
        model.experts("num_local_experts")
    elif "blk.0.attn_q.bias" in model.header.tensors:
        model.config["attention_bias"] = True


def _gemma(model: _Model, layers_of_27b: int) -> None:
    """No key says that the largest model scales its queries otherwise."""
    model.like_llama()
    is_27b = model.layers == layers_of_27b
    model.config["query_pre_attn_scalar"] = model.width // model.heads if is_27b else model.head


def _gemma2(model: _Model) -> None:
    _gemma(model, 46)
    model.windows(model.number(_WINDOW, 4096), 2)
    model.soft_cap("attn_logit_softcapping", 50.0)
    model.soft_cap("final_logit_softcapping", 30.0)


def _gemma3(model: _Model) -> None:
    _gemma(model, 62)
    model.windows(model.stated.get(_WINDOW, Count, 0), 6)
    model.soft_cap("final_logit_softcapping", 0.0)
    theta = model.stated.get("rope.freq_base_swa", Amount, 10_000.0)
    theta = model.stated.get("rope.local.freq_base", Amount, theta)  # These two are Ollama's.
    if full := model.stated.get("rope.global.freq_base", Amount):
        model.rope["rope_theta"] = full
    model.stated.expect("rope.scaling.attn_factor", 1.0)  # It would apply to every layer.
    sliding = {"rope_type": "default", "rope_theta": theta}
    model.config["rope_parameters"] = {_FULL: model.rope, _SLIDING: sliding}


def _gpt_oss(model: _Model) -> None:
    model.like_llama()
    model.experts("num_local_experts")
    model.windows(model.number(_WINDOW), 2)
    model.config["intermediate_size"] = model.size("expert_feed_forward_length")


def _gpt2(model: _Model) -> None:
    model.stated.expect(_KV_HEADS, model.heads)
    model.stated.expect("attention.key_length", model.width // model.heads)
    model.config["n_inner"] = model.number("feed_forward_length")
    model.config["layer_norm_epsilon"] = model.stated.need("attention.layer_norm_epsilon", Amount)


def _lfm2(model: _Model) -> None:
    kv_heads = model.stated.need(_KV_HEADS, list[Count])
    model.stated.expect("attention.key_length", model.width // model.heads)
    model.config |= {
        "num_key_value_heads": max(kv_heads),
        "layer_types": [_FULL if heads else "conv" for heads in kv_heads],
        "norm_eps": model.stated.need(_EPSILON, Amount),
        "conv_L_cache": model.size("shortconv.l_cache"),
        "conv_bias": any(n.endswith("shortconv.in_proj.bias") for n in model.header.tensors),
        "block_auto_adjust_ff_dim": False,
        "rope_parameters": model.rope,
    }


def _minimax_m2(model: _Model) -> None:
    model.like_llama()
    model.partial_rope()
    model.experts("num_local_experts", gating=2)
    model.config["intermediate_size"] = model.size("expert_feed_forward_length")


def _phi3(model: _Model) -> None:
    model.like_llama()
    model.partial_rope()
    original = model.number("rope.scaling.original_context_length", model.number("context_length"))
    model.config["original_max_position_embeddings"] = original
    model.config["sliding_window"] = model.stated.get(_WINDOW, Count) or None


def _qwen_experts(model: _Model) -> None:
    model.experts("num_experts")
    width = model.stated.get("expert_feed_forward_length", Size)  # Early files leave it out.
    width = width or model.number("feed_forward_length") // model.size("expert_used_count")
    model.config["moe_intermediate_size"] = width


def _shared_expert(model: _Model) -> None:
    width = model.stated.get("expert_shared_feed_forward_length", Size)
    model.config["shared_expert_intermediate_size"] = width or model.number("feed_forward_length")


def _qwen3_moe(model: _Model) -> None:
    model.like_llama()
    _qwen_experts(model)
    model.stated.expect("expert_weights_norm", True)
    model.config["norm_topk_prob"] = True


def _qwen35(model: _Model) -> None:
    model.like_llama()
    model.partial_rope()
    sections = model.stated.need("rope.dimension_sections", list[Count])
    model.rope |= {"mrope_section": list(filter(None, sections)), "mrope_interleaved": True}
    period, value_heads = (
        model.number("full_attention_interval", 4),
        model.size("ssm.time_step_rank"),
    )
    usual = [(layer + 1) % period > 0 for layer in range(model.layers)]
    recurs = model.stated.get("attention.recurrent_layers", list[bool], usual)[: model.layers]
    model.config |= {
        "layer_types": ["linear_attention" if one else _FULL for one in recurs],
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_num_key_heads": model.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": model.size("ssm.inner_size") // value_heads,
    }


class Architecture(NamedTuple):
    model_type: str
    steps: tuple[Callable[[_Model], None], ...]


# Each is tested against Transformers.
ARCHITECTURES = {
    "gemma2": Architecture("gemma2", (_gemma2,)),
    "gemma3": Architecture("gemma3_text", (_gemma3,)),
    "gpt-oss": Architecture("gpt_oss", (_gpt_oss,)),
    "gpt2": Architecture("gpt2", (_gpt2,)),
    "lfm2": Architecture("lfm2", (_lfm2,)),
    "llama": Architecture("llama", (_llama,)),
    "minimax-m2": Architecture("minimax_m2", (_minimax_m2,)),
    "phi3": Architecture("phi3", (_phi3,)),
    "qwen2": Architecture("qwen2", (_Model.like_llama,)),
    "qwen2moe": Architecture("qwen2_moe", (_Model.like_llama, _qwen_experts, _shared_expert)),
    "qwen3": Architecture("qwen3", (_Model.like_llama,)),
    "qwen35": Architecture("qwen3_5_text", (_qwen35,)),
    "qwen35moe": Architecture("qwen3_5_moe_text", (_qwen35, _qwen_experts, _shared_expert)),
    "qwen3moe": Architecture("qwen3_moe", (_qwen3_moe,)),
}


def read_config(header: Header) -> PreTrainedConfig:
    if not (architecture := ARCHITECTURES.get(header.architecture)):
        raise ModelError(
            f"{header.name} has the architecture {header.architecture!r:.100}, and GGUF files are "
            f"read only for {', '.join(ARCHITECTURES)}: use the model's safetensors"
        )
    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.name} holds no model: it has no tensor token_embd.weight")
    model = _Model(header)
    model.config["model_type"] = architecture.model_type
    if model.stated.has("feed_forward_length"):  # A model of experts needs none.
        model.config["intermediate_size"] = model.number("feed_forward_length")
    for step in architecture.steps:
        step(model)
    model.stated.ignore(*_IDLE)
    implied = {
        "rope.dimension_count": (model.head,),
        "rope.freq_base_swa": (model.rope["rope_theta"],),
    }
    model.stated.check_all_are_read(_NEUTRAL | implied)
    header.under("prism").check_all_are_read()  # Its weights are stored rotated.
    return AutoConfig.for_model(
        **model.config,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        tie_word_embeddings="output.weight" not in header.tensors,
        vocab_size=header.tensors["token_embd.weight"].shape[0],
    )

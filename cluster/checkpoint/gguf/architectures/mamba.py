"""Models with Mamba layers."""

from collections.abc import Callable

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    A_LOG,
    EVEN_HEADS,
    GRANITE_EXPERTS,
    KV_HEADS,
    LLAMA,
    PARTIAL_ROPE,
    PERMUTED,
    QUERY_BIAS,
    RMS_EPSILON,
    SCALED_EXPERTS,
    SHARED_WIDTH,
    SIGMOID,
    SOFTMAX,
    WIDTH,
)
from cluster.checkpoint.gguf.metadata import Amount, Count
from cluster.checkpoint.gguf.settings import (
    FULL,
    LINEAR,
    Settings,
    count,
    has_tensor,
    layers_without_heads,
    size,
)

_INNER, _RANK = "ssm.inner_size", "ssm.time_step_rank"  # To Mamba-2, the rank is its heads.
_ROTATES = "rope.scaling.finetuned"  # To Granite, whether it has RoPE at all.
_UNDO = {**A_LOG, **PERMUTED}


def _inner_per(key: str) -> settings.Rule:
    def ratio(file: Settings) -> int:
        if file.size(_INNER) % file.size(key):
            raise file.stated.refusal(_INNER, f"which {key} does not divide")
        return file.size(_INNER) // file.size(key)

    return ratio


def _attending(file: Settings) -> list[int]:
    return [layer for layer, heads in enumerate(file.each(KV_HEADS, Count)) if heads]


def _routing(file: Settings) -> list[int]:
    return [layer for layer, has in enumerate(file.layers_with("ffn_gate_inp.weight")) if has]


def _periodic(name: str, layers: Callable[[Settings], list[int]]) -> Rules:
    """Layers that break the period are refused later, for their tensors."""

    def period(file: Settings) -> int:
        own = layers(file)
        return own[1] - own[0] if own[1:] else file.layers + 1

    return {
        f"{name}_layer_offset": lambda file: min(layers(file), default=file.layers),
        f"{name}_layer_period": period,
    }


def _nemotron_layers(file: Settings) -> list[str]:
    """Each layer has just one part."""
    mlp = "moe" if file.has("_exps.") else "mlp"
    parts = zip(file.each(KV_HEADS, Count), file.each(WIDTH, Count), strict=True)
    return [mlp if width else FULL if heads else LINEAR for heads, width in parts]


def _nemotron_epsilon(file: Settings) -> float:
    stated = file.stated.get("attention.layer_norm_rms_epsilon", Amount)
    return stated or file.stated.need("attention.layer_norm_epsilon", Amount)


_MAMBA: Rules = {
    "conv_kernel": size("ssm.conv_kernel"),
    "state_size": size("ssm.state_size"),
    "expand": _inner_per("embedding_length"),
    "time_step_rank": size(_RANK),
    "layer_norm_epsilon": RMS_EPSILON,
}
_MAMBA2 = _MAMBA | {
    "num_heads": size(_RANK),
    "head_dim": _inner_per(_RANK),
    "n_groups": size("ssm.group_count"),
}
# The names in models that attend too.
_MIXER: Rules = {
    "mamba_d_conv": size("ssm.conv_kernel"),
    "mamba_d_state": size("ssm.state_size"),
    "mamba_conv_bias": has_tensor("ssm_conv1d.bias"),
}
_HEADS = _MIXER | {
    "mamba_n_heads": size(_RANK),
    "mamba_d_head": _inner_per(_RANK),
    "mamba_n_groups": size("ssm.group_count"),
}
_EXPANDED: Rules = {"mamba_expand": _inner_per("embedding_length")}
_BAMBA = LLAMA | PARTIAL_ROPE | _HEADS | _EXPANDED | {"attn_layer_indices": _attending}
_GRANITE: Rules = {
    **GRANITE_EXPERTS,
    **_HEADS,
    **_EXPANDED,
    "layer_types": layers_without_heads(LINEAR),
    "position_embedding_type": "nope",
    "num_local_experts": count("expert_count"),
    "num_experts_per_tok": lambda file: settings.experts_used(file) if file.has("_exps.") else 0,
}
_FALCON: Rules = {
    **LLAMA,
    **_HEADS,
    **QUERY_BIAS,
    "mamba_d_ssm": size(_INNER),
    "mamba_rms_norm": has_tensor("ssm_norm"),
    "mamba_norm_before_gate": False,
}
_JAMBA: Rules = {
    **_MIXER,
    **_EXPANDED,
    "num_key_value_heads": size(KV_HEADS),
    "rms_norm_eps": RMS_EPSILON,
    "mamba_dt_rank": size(_RANK),
    "num_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
    **_periodic("attn", _attending),
    **_periodic("expert", _routing),
}
_NEMOTRON: Rules = {
    "layers_block_type": _nemotron_layers,
    "num_key_value_heads": size(KV_HEADS),
    "head_dim": lambda file: file.head,
    "layer_norm_epsilon": _nemotron_epsilon,
    "conv_kernel": size("ssm.conv_kernel"),
    "ssm_state_size": size("ssm.state_size"),
    "mamba_num_heads": size(_RANK),
    "mamba_head_dim": _inner_per(_RANK),
    "n_groups": size("ssm.group_count"),
}
_NEMOTRON_EXPERTS: Rules = {
    **_NEMOTRON,
    **SCALED_EXPERTS,
    "moe_shared_expert_intermediate_size": size(SHARED_WIDTH),
    "moe_latent_size": lambda file: file.stated.get("moe_latent_size", Count) or None,
}
_NO_ROPE = ("rope.dimension_count",)

MAMBAS = [
    # Its converter multiplies the matrices by the model's scales.
    Architecture("falcon-h1", "falcon_h1", _FALCON, undo=A_LOG),
    Architecture(
        "granitehybrid", "bamba", _BAMBA, when=lambda stated: stated.get(_ROTATES, bool, True),
        undo=_UNDO,
    ),
    Architecture(
        "granitehybrid", "granitemoehybrid", _GRANITE, SOFTMAX | EVEN_HEADS,
        undo=_UNDO,
    ),
    Architecture("jamba", "jamba", _JAMBA, SOFTMAX | EVEN_HEADS, undo=A_LOG),
    Architecture(
        "mamba", "falcon_mamba", _MAMBA, when=lambda stated: stated.get("ssm.dt_b_c_rms", bool),
        undo=A_LOG,
    ),
    Architecture("mamba", "mamba", _MAMBA, undo=A_LOG),
    Architecture("mamba2", "mamba2", _MAMBA2, undo=A_LOG),
    Architecture("nemotron_h", "nemotron_h", _NEMOTRON, idle=_NO_ROPE, undo=_UNDO),
    Architecture(
        "nemotron_h_moe", "nemotron_h", _NEMOTRON_EXPERTS, SIGMOID, idle=_NO_ROPE, undo=_UNDO
    ),
]  # fmt: skip

"""Mixtures of experts in which most layers attend to a window."""

from functools import partial

import numpy as np

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    EXPERTS,
    GRANITE,
    GRANITE_EXPERTS,
    KV_HEADS,
    LLAMA,
    NORMED,
    NORMS_PLUS_ONE,
    PERMUTED,
    SCALED_EXPERTS,
    SHARED_EXPERT,
    SHARED_WIDTH,
    SIGMOID,
    SOFTMAX,
    WINDOWS,
    shared_experts,
)
from cluster.checkpoint.gguf.metadata import Amount, Count, Size
from cluster.checkpoint.gguf.settings import (
    FULL,
    PERIOD,
    SLIDING,
    Settings,
    amount,
    amounts,
    count,
    flag,
    heads_in,
    rotated_share,
    scale,
    size,
    soft_cap,
)

_THETA, _ROPE_LAYERS = "rope.freq_base_swa", "attention.rope_pattern"


def _window(file: Settings) -> int:
    """With none stated, no layer slides."""
    return file.stated.get(settings.WINDOW, Count) or file.number("context_length")


def _window_rope(file: Settings) -> dict[str, object]:
    theta = file.stated.get(_THETA, Amount, file.rope["rope_theta"])
    return {"rope_type": "default", "rope_theta": theta}


def _partial_ropes(file: Settings) -> dict[str, object]:
    """Windows are never scaled."""
    usual = file.size("rope.dimension_count", file.head)
    own = rotated_share(file.size("rope.dimension_count_swa", usual), file.head)
    return {FULL: settings.partial_rope(file), SLIDING: _window_rope(file) | own}


def _step_ropes(file: Settings) -> dict[str, object]:
    return {FULL: file.rope | {"partial_rotary_factor": 0.5}, SLIDING: _window_rope(file)}


def _only_windows_rotate(file: Settings) -> dict[str, object]:
    file.stated.expect(_ROPE_LAYERS, [kind == SLIDING for kind in settings.sliding_layers(file)])
    return file.rope


def _thetas(file: Settings) -> list[object]:
    rotates = file.each(_ROPE_LAYERS, bool, [True] * file.layers)
    return [file.rope["rope_theta"] if one else 0 for one in rotates]


_BASE = LLAMA | WINDOWS | EXPERTS
_SPARSE: Rules = {"mlp_layer_types": settings.mlp_layer_types}
_NORMS: Rules = {"norm_topk_prob": flag("expert_weights_norm")}
_SHARES: Rules = {"num_shared_experts": shared_experts}
_GROUPED = _NORMS | {
    name: SCALED_EXPERTS[name] for name in ("routed_scaling_factor", "n_group", "topk_group")
}
_FIRST_IS_FULL: Rules = {"layer_types": partial(settings.sliding_layers, full=0)}
_AFMOE: Rules = {
    **_BASE,
    **_SHARES,
    "num_dense_layers": count("leading_dense_block_count"),
    "route_scale": scale("expert_weights_scale"),
    "mup_enabled": True,
}
_BEAM: Rules = {
    **_BASE,
    **_SPARSE,
    **_GROUPED,
    "rope_parameters": lambda file: {FULL: None, SLIDING: _window_rope(file)},
    "final_logit_softcapping": soft_cap("final_logit_softcapping"),
}
_BEAM_TEMPERATURE = {
    "attention.temperature_scale": float(np.float32(0.1)),
    "attention.temperature_length": 2048,
}
_COHERE: Rules = {
    **_BASE,
    **_SPARSE,
    **_NORMS,
    **_SHARES,
    **_FIRST_IS_FULL,
    "intermediate_size": size("expert_feed_forward_length"),
    "prefix_dense_intermediate_size": lambda file: file.rows("ffn_up.") or None,
    "rms_norm_eps": lambda file: file.stated.get("attention.layer_norm_rms_epsilon", Amount),
    "layer_norm_eps": lambda file: file.stated.get("attention.layer_norm_epsilon", Amount, 1e-5),
    "rope_theta": lambda file: file.rope["rope_theta"],
    "logit_scale": amount("logit_scale"),
    "expert_selection_fn": lambda file: (
        "softmax" if file.stated.get("expert_gating_func", Count) == 1 else "sigmoid"
    ),
}
_FLINT: Rules = {
    **_BASE,
    **SHARED_EXPERT,
    **_NORMS,
    "mlp_only_layers": lambda file: [
        layer for layer, kind in enumerate(settings.mlp_layer_types(file)) if kind == "dense"
    ],
    "rope_parameters": _only_windows_rotate,
}
_LAGUNA: Rules = {
    **_BASE,
    **SHARED_EXPERT,
    **_SPARSE,
    **_FIRST_IS_FULL,
    "num_attention_heads_per_layer": lambda file: file.each("attention.head_count", Size),
    "sliding_window": _window,
    "rope_parameters": _partial_ropes,
    "gating": lambda file: "per-head" if file.rows("attn_gate") <= file.heads else "per-element",
    "moe_routed_scaling_factor": scale("expert_weights_scale"),
}
_MELLUM: Rules = {
    **_BASE,
    **_SPARSE,
    **_NORMS,
    "sliding_window": _window,
    "rope_parameters": lambda file: {FULL: file.rope, SLIDING: _window_rope(file)},
}
_MIMO: Rules = {
    **_BASE,
    **_SPARSE,
    **_GROUPED,
    "n_routed_experts": size("expert_count"),
    "num_key_value_heads": heads_in(FULL, KV_HEADS),
    "v_head_dim": size("attention.value_length"),
    "rope_parameters": _partial_ropes,
    "attention_value_scale": scale("attention.value_scale"),
}
_STEP: Rules = {
    **_BASE,
    **_SPARSE,
    "n_routed_experts": size("expert_count"),
    "num_attention_heads": heads_in(FULL),
    "num_sliding_attention_heads": heads_in(SLIDING),
    "share_expert_dim": size(SHARED_WIDTH),
    "moe_router_scaling_factor": scale("expert_weights_scale"),
    "swiglu_limits": amounts("swiglu_clamp_exp"),
    "swiglu_limits_shared": amounts("swiglu_clamp_shexp"),
    "rope_parameters": _step_ropes,
    "pad_token_id": 0,  # It must have one.
}
_GRANITE = WINDOWS | {"layer_rope_theta": _thetas}
_ONE_SHARED = SIGMOID | {"expert_shared_count": 1}

WINDOWED = [
    Architecture("afmoe", "afmoe", _AFMOE, SIGMOID | NORMED, defaults={PERIOD: 4}),
    Architecture(
        "beam", "beam", _BEAM, SIGMOID | _BEAM_TEMPERATURE, renames={"gate_bias": "gate_proj.bias"}
    ),
    Architecture(
        "cohere2moe", "cohere2_moe", _COHERE, defaults={PERIOD: 4},
        when=lambda stated: stated.get("expert_gating_func", Count, 0) <= 2,
    ),
    Architecture(
        "exaone-moe", "exaone_moe", _BASE | _SPARSE | _GROUPED | _SHARES, SIGMOID,
        defaults={PERIOD: 4},
    ),
    Architecture("flint", "flint", _FLINT, SIGMOID, ["expert_shared_count"]),
    Architecture(
        "granite_swa", "granitemoe_swa", GRANITE_EXPERTS | _GRANITE, SOFTMAX, with_tensor="_exps.",
        renames={"shared_mlp.input_linear": "ffn_up_shexp"}, undo=PERMUTED,
    ),
    Architecture("granite_swa", "granite_swa", GRANITE | _GRANITE, undo=PERMUTED),
    Architecture("kolibri1", "kolibri1", _BASE | SHARED_EXPERT | _NORMS, _ONE_SHARED),
    Architecture("laguna", "laguna", _LAGUNA, _ONE_SHARED | NORMED, defaults={PERIOD: 4}),
    Architecture("mellum", "mellum", _MELLUM, SOFTMAX, defaults={PERIOD: 4, **NORMED}),
    Architecture("mimo2", "mimo_v2_flash", _MIMO, SIGMOID, defaults={_THETA: 1e4, **NORMED}),
    Architecture(
        "step35", "step3p5", _STEP, SIGMOID | NORMED, ["moe_every_n_layers"], {_THETA: 1e4},
        undo=NORMS_PLUS_ONE,
    ),
]  # fmt: skip

"""Mixtures of experts with plain attention."""

from tests.parity.gguf.cases import WINDOWS, YARN, Case

CASES = {
    "gpt-oss": Case("gpt_oss", WINDOWS | {"rope_parameters": YARN | {"truncate": False}}),
    "minimax-m2": Case("minimax_m2", {"rotary_dim": 8, "scoring_func": "sigmoid"}),
    "mixtral": Case("mixtral"),
    "qwen2moe": Case("qwen2_moe", {"layer_types": None, "sliding_window": None}),
    "qwen3moe": Case("qwen3_moe", {"norm_topk_prob": True}),
}

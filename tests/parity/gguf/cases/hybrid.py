"""Models with recurrent layers."""

from tests.parity.gguf.cases import Case

_DELTA = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_DELTA |= {"head_dim": 32, "linear_value_head_dim": 32}
_QWEN35 = _DELTA | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}
_CONVOLVED |= {"block_ff_dim": 96, "block_auto_adjust_ff_dim": False}

CASES = {
    "lfm2": Case("lfm2", _CONVOLVED),
    "qwen35": Case("qwen3_5_text", _QWEN35, ("--no-mtp",)),
    "qwen35moe": Case("qwen3_5_moe_text", _QWEN35, ("--no-mtp",)),
}

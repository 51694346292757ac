"""How a GGUF file scales RoPE, as Transformers' `rope_parameters`."""

import math
from collections.abc import Iterator

import numpy as np

from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.metadata import Amount, Size
from cluster.errors import ModelError

_DIVISORS = "rope_freqs.weight"
_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
ROPE_TENSORS = _DIVISORS, _LONG, _SHORT
_ORIGINAL = "original_max_position_embeddings"
_LLAMA_CONTEXT = 8192
_STILL = 1e20  # A frequency with such a divisor does not turn.


def rope_parameters(header: Header) -> dict[str, object]:
    stated = header.settings
    theta = stated.get("rope.freq_base", Amount, 10_000.0)
    kind = stated.get("rope.scaling.type", str, "linear")
    old_factor = stated.get("rope.scale_linear", Amount, 1.0)
    factor = stated.get("rope.scaling.factor", Amount, old_factor) or 1.0
    gain = stated.get("rope.scaling.attn_factor", Amount, 1.0)
    context = stated.need("context_length", Size)
    original = stated.get("rope.scaling.original_context_length", Size, context)
    yarn = {
        "beta_fast": stated.get("rope.scaling.yarn_beta_fast", Amount, 32.0),
        "beta_slow": stated.get("rope.scaling.yarn_beta_slow", Amount, 1.0),
        "truncate": stated.get("rope.scaling.yarn_truncate", bool, True),
    }
    stated.expect("rope.scaling.yarn_ext_factor", 1.0)
    # llama.cpp computes with neither.
    stated.ignore("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor")
    is_long, is_scaled = _LONG in header.tensors, kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn", *["longrope"] * is_long):
        raise stated.refusal("rope.scaling.type")
    if is_scaled and header.tensors.keys() & ROPE_TENSORS:
        raise ModelError(f"{header.name} scales RoPE both by a tensor and by rope.scaling.factor")
    scaling: dict[str, object]
    if is_long:
        long, short = (header.floats(name).tolist() for name in (_LONG, _SHORT))
        scaling = {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        scaling |= {_ORIGINAL: original, "factor": context / original, "attention_factor": gain}
    elif is_scaled and kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, _ORIGINAL: original, **yarn}
        scaling["attention_factor"] = gain * (1 + 0.1 * math.log(max(factor, 1)))
    elif gain != 1:
        raise stated.refusal("rope.scaling.attn_factor")
    elif _DIVISORS in header.tensors:
        scaling = _divided(header, theta)
    else:
        scaling = {"rope_type": kind, "factor": factor} if is_scaled else {"rope_type": "default"}
    return scaling | {"rope_theta": theta}


def _divided(header: Header, theta: float) -> dict[str, object]:
    """The file has only the divisor of each frequency."""
    divisors = header.floats(_DIVISORS)
    turning = int((divisors == 1).sum())
    if 0 < turning < len(divisors) and (divisors[turning:] > _STILL).all():
        return {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}
    # Ones that follow the scaled frequencies pad a head of which only a part rotates.
    own = np.trim_zeros(divisors - 1, "b") + 1 if divisors.max() > 1 else divisors
    turns, factor = 1 / (2 * math.pi * theta ** (np.arange(len(own)) / len(own))), float(own[-1])
    for context, high in _blends(own, turns):
        kept = np.clip((context * turns - 1) / max(high - 1, 1e-30), 0, 1)
        if np.allclose(own, 1 / (kept + (1 - kept) / factor), rtol=1e-3):
            bounds = {"low_freq_factor": 1.0, "high_freq_factor": high, _ORIGINAL: context}
            share = (
                {"partial_rotary_factor": len(own) / len(divisors)}
                if divisors[len(own) :].any()
                else {}
            )
            return {"rope_type": "llama3", "factor": factor, **bounds, **share}
    raise ModelError(f"{header.name} scales RoPE otherwise than Llama 3, which is not read")


def _blends(divisors: np.ndarray, turns: np.ndarray) -> Iterator[tuple[int, float]]:
    """Guesses at a context, and at the turns in it up to which frequencies are blended."""
    yield from ((_LLAMA_CONTEXT, 4.0), (_LLAMA_CONTEXT, 1.0))  # Llama 3's and Llama 4's.
    factor = float(divisors[-1])
    if (blended := (divisors > 1.0001) & (divisors * 1.0001 < factor)).sum() > 1:
        kept = (factor / divisors[blended].astype(float) - 1) / (factor - 1)
        slope, start = np.polyfit(turns[blended], kept, 1)
        if start < 0 < slope:
            yield round(-slope / start), float(1 - 1 / start)

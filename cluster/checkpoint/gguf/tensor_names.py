"""What a GGUF file may call each of a model's parameters."""

import functools
import re

import gguf

from cluster.checkpoint.gguf.architectures.record import Architecture

_LAYER = re.compile(r"\.(\d+)\.")
# Names within a layer that Transformers has and published checkpoints, so `gguf`'s table, do not.
_IN_TRANSFORMERS = {
    r"\w+\.experts\.(gate_up|up|down)_proj": r"ffn_\1_exps",
    r"\w+\.shared_experts?\.(gate_up|gate|up|down)_proj": r"ffn_\1_shexp",
    r"shared_mlp\.input_linear": "ffn_gate_up_shexp ffn_gate_up",  # With experts, and without.
    r"shared_mlp\.output_linear": "ffn_down_shexp ffn_down",
    r"\w+\.(gate|router)(\.gate)?": "ffn_gate_inp",
    r".*\.(e_score_correction|expert)": "exp_probs_b",
    r".*\.dt": "ssm_dt",
}


def stored_names(architecture: Architecture, name: str) -> list[str]:
    """The likeliest first."""
    for pattern, replacement in architecture.renames.items():
        name = re.sub(pattern, replacement, name)
    stem, suffix = re.sub(r"[._](weight|bias)$", "", name), ".weight"
    if name.endswith("bias"):
        suffix = ".bias"
    within, block = stem.removeprefix("model."), ""
    if layer := _LAYER.search(stem):
        within, block = stem[layer.end() :], layer[1]
    key = _LAYER.sub(".{bid}.", stem, 1)
    own, others = (
        [gguf.TENSOR_NAMES[kind].format(bid=block) for kind in kinds]
        for kinds in _kinds(architecture.name, key)
    )
    patterns = ((re.fullmatch(old, within), new) for old, new in _IN_TRANSFORMERS.items())
    plain = [
        within,
        *(one for match, new in patterns if match for one in match.expand(new).split()),
    ]
    stems = [*own, *(f"blk.{block}.{one}" if layer else one for one in plain), *others]
    return [name, *(one + ending for one in stems for ending in (suffix, ""))]


@functools.cache
def _kinds(architecture: str, key: str) -> tuple[list[gguf.MODEL_TENSOR], ...]:
    """The architecture's own, and then any: the package does not know the newest architectures."""
    table = gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg
    numbers = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    own = {kind for number in numbers for kind in gguf.MODEL_TENSORS.get(number, ())}
    within = key.partition("{bid}")[2]

    def fits(other: str) -> bool:
        return other == key or bool(within and other.endswith("{bid}" + within))

    kinds = [kind for kind in reversed(table) if any(map(fits, table[kind]))]
    return [kind for kind in kinds if kind in own and key in table[kind]], kinds

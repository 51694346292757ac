"""A GGUF file's settings, and the ways in which an entry of a config follows from them."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.metadata import Amount, Count, Size
from cluster.checkpoint.gguf.rope import rope_parameters

T = TypeVar("T")
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW, PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"


class Settings:
    """Those that every architecture has are read at once."""

    def __init__(self, header: Header) -> None:
        self.tensors, self.stated, self.under = header.tensors, header.settings, header.under
        blocks = self.stated.need("block_count", Size)
        self.layers = blocks - self.stated.get("nextn_predict_layers", Count, 0)
        found = {block[1] for name in header.tensors if (block := re.match(r"blk\.(\d+)", name))}
        if not 0 < self.layers <= len(found):
            raise self.stated.refusal("block_count", f"and tensors for {len(found)} blocks")
        shapes = (one.shape for one in header.tensors.values() if one.name.startswith("blk."))
        self._widest = max(map(max, shapes))
        self.width, self.heads, self.head = self.size("embedding_length"), 0, 0
        if self.has(".attn_output"):
            self.heads = self._most("attention.head_count")
            self.head = self.size("attention.key_length", self.width // self.heads)
        self.rope = rope_parameters(header)

    def has(self, *parts: str) -> bool:
        """Whether a tensor has any of these in its name."""
        return any(part in name for part in parts for name in self.tensors)

    def rows(self, part: str) -> int:
        """Of the first tensor with that in its name, if there is one."""
        return next((one.shape[0] for name, one in self.tensors.items() if part in name), 0)

    def layers_with(self, part: str) -> list[bool]:
        return [f"blk.{layer}.{part}" in self.tensors for layer in range(self.layers)]

    def each(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        """For each layer. A file may state one for all."""
        if default and not self.stated.has(key):
            return default
        if not self.stated.is_list(key):
            return [self.stated.need(key, kind)] * self.layers
        if len(values := self.stated.need(key, list[kind])) < self.layers:  # type: ignore[valid-type]
            raise self.stated.refusal(key, f"but {self.layers} layers")
        return values[: self.layers]

    def _most(self, key: str) -> int:
        if not 0 < (most := max(self.each(key, Count))) <= self._widest:
            raise self.stated.refusal(key, "which its tensors do not bear out")
        return most

    def size(self, key: str, default: int | None = None) -> int:
        """One that shapes a layer's tensors. With a damaged one, the model takes gigabytes."""
        if (size := self.number(key, default)) > self._widest:
            raise self.stated.refusal(key, "which is more than any of its layers' tensors has")
        return size

    def number(self, key: str, default: int | None = None) -> int:
        """A file may state it for each layer, with 0 for those that lack the part."""
        if not self.stated.is_list(key):
            return self.stated.get(key, Size, default) if default else self.stated.need(key, Size)
        if len(sizes := set(self.each(key, Count)) - {0}) != 1:
            raise self.stated.refusal(key)
        return sizes.pop()


Rule = Callable[[Settings], object] | float | str | None  # A constant is its own rule.


def size(key: str) -> Rule:
    return lambda file: file.size(key)


def number(key: str) -> Rule:
    return lambda file: file.number(key)


def amount(key: str) -> Rule:
    return lambda file: file.stated.need(key, Amount)


def count(key: str) -> Rule:
    """With a damaged one, the model takes gigabytes."""
    return lambda file: file.stated.get(key, Count, 0) and file.size(key)


def scale(key: str) -> Rule:
    """To llama.cpp, 0 is no scale."""
    return lambda file: file.stated.get(key, Amount) or 1.0


def flag(key: str) -> Rule:
    return lambda file: file.stated.get(key, bool, False)


def has_tensor(*parts: str) -> Rule:
    return lambda file: file.has(*parts)


def amounts(key: str) -> Rule:
    return lambda file: file.each(key, Amount, [0.0] * file.layers)


def soft_cap(key: str) -> Rule:
    return lambda file: file.stated.get(key, Amount) or None


def experts_used(file: Settings) -> int:
    if (used := file.size("expert_used_count")) > (count := file.size("expert_count")):
        raise file.stated.refusal("expert_used_count", f"of only {count} experts")
    return used


def expert_groups(file: Settings) -> int:
    groups, count = file.stated.get("expert_group_count", Count) or 1, file.size("expert_count")
    if groups > 1 and (count % groups or groups == count):
        raise file.stated.refusal("expert_group_count", f"which does not suit {count} experts")
    return groups


def expert_groups_used(file: Settings) -> int:
    used, groups = file.stated.get("expert_group_used_count", Count, 0), expert_groups(file)
    if not (groups > 1) <= used <= groups:
        raise file.stated.refusal("expert_group_used_count", f"of {groups} groups")
    return used or 1


def mlp_layer_types(file: Settings) -> list[str]:
    """The tensors tell, and some files do not."""
    file.stated.ignore("leading_dense_block_count")
    return ["sparse" if one else "dense" for one in file.layers_with("ffn_gate_inp.weight")]


def rotated_share(rotated: int, head: int) -> dict[str, object]:
    """Transformers multiplies again, and rounds down."""
    share = rotated / head
    return {"partial_rotary_factor": share if head * share >= rotated else math.nextafter(share, 1)}


def partial_rope(file: Settings) -> dict[str, object]:
    return file.rope | rotated_share(file.size("rope.dimension_count", file.head), file.head)


def sectioned_rope(file: Settings) -> dict[str, object]:
    sections = list(filter(None, file.stated.need("rope.dimension_sections", list[Count])))
    return partial_rope(file) | {"mrope_section": sections, "mrope_interleaved": True}


def rope_by_layer_type(file: Settings) -> dict[str, dict[str, object]]:
    theta = file.stated.get("rope.freq_base_swa", Amount, 10_000.0)
    theta = file.stated.get("rope.local.freq_base", Amount, theta)  # These two are Ollama's.
    full = file.stated.get("rope.global.freq_base", Amount) or file.rope["rope_theta"]
    sliding = {"rope_type": "default", "rope_theta": theta}
    return {FULL: file.rope | {"rope_theta": full}, SLIDING: sliding}


def sliding_layers(file: Settings, full: int = -1) -> list[str]:
    """One layer of each period sees everything: the one at `full`."""
    if file.stated.is_list(PERIOD):
        slides = file.each(PERIOD, bool | int)  # type: ignore[arg-type]
    else:
        period = file.stated.need(PERIOD, Count)
        slides = [not period or i % period != full % period for i in range(file.layers)]
    has_window = file.stated.is_list(WINDOW) or file.stated.get(WINDOW, Count, 0) > 0
    return [SLIDING if has_window and one else FULL for one in slides]


def heads_in(kind: str, key: str = "attention.head_count") -> Rule:
    """Of the first layer of that kind. Others that differ are refused for their tensors."""

    def heads(file: Settings) -> int:
        kinds, counts = sliding_layers(file), file.each(key, Size)
        return min(counts[kinds.index(kind) if kind in kinds else 0], file.heads)

    return heads


def layers_without_heads(kind: str) -> Rule:
    return lambda file: [FULL if n else kind for n in file.each("attention.head_count_kv", Count)]


def recurrent_layers(file: Settings) -> list[str]:
    period = file.number("full_attention_interval", 4)
    usual = [(layer + 1) % period > 0 for layer in range(file.layers)]
    recurs = file.each("attention.recurrent_layers", bool, usual)
    return [LINEAR if one else FULL for one in recurs]

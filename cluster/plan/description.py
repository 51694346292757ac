"""What planning needs to know of a model. All of it follows from the config."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.cache_spec import CacheSpec
from cluster.errors import ConfigError
from cluster.messages import AttentionShape


class Packing(NamedTuple):
    """How many of a module's parameters are quantized, and their bytes, scales included."""

    parameters: int = 0
    nbytes: int = 0
    # Of all its parameters, on a CPU that holds each as it is stored. 0 if they have one dtype.
    as_stored: int = 0

    def bytes_of(self, parameters: int, size: int, is_as_stored: bool = False) -> int:
        """The bytes of `parameters` in all, of which each unquantized one takes `size`."""
        if is_as_stored and self.as_stored:
            return self.as_stored
        return (parameters - self.parameters) * size + self.nbytes


_UNPACKED = Packing()


@dataclass(frozen=True)
class LayerDescription:
    parameters: int
    attention: AttentionShape | None
    shares_kv: bool = False  # It reads an earlier layer's cache, and has none of its own.
    state_bytes: int = 0  # Recurrent state, for each running request.
    expert_parameters: int = 0  # Counted in `parameters` too.
    chosen_share: float = 1.0  # Of the experts, by one token.
    can_begin_range: bool = True  # False if it needs more of earlier layers than a boundary holds.
    extra_inputs: int = 0  # A token's values on the boundary before it, beyond `hidden_size`.
    packed: Packing = _UNPACKED
    packed_experts: Packing = _UNPACKED  # Counted in `packed` too.
    extra_caches: tuple[CacheSpec, ...] = ()  # Beside its keys and values.

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        own = [CacheSpec.of(self.attention)] if self.attention and not self.shares_kv else []
        return *own, *self.extra_caches


class EncoderDescription(NamedTuple):
    """A vision encoder with its projector. It runs where the embedding does."""

    parameters: int
    layers: int
    whole_tokens: int  # So many tokens of an image must be in one chunk.
    bytes_per_parameter: int  # As it is stored. An mmproj file has a type of its own.


@dataclass(frozen=True)
class ModelDescription:
    layers: tuple[LayerDescription, ...]
    embedding_parameters: int  # Everything that runs before the first layer.
    head_parameters: int  # Everything that runs after the last.
    tied_parameters: int  # Counted in both, and held once by a stage that has both.
    bytes_per_parameter: int
    hidden_size: int
    vocab_size: int
    max_positions: int
    # For each tensor-parallel degree above 1 that divides the model, one rank's part of a layer.
    split_layers: dict[int, tuple[LayerDescription, ...]] = field(default_factory=dict)
    packed_embedding: Packing = _UNPACKED
    packed_head: Packing = _UNPACKED
    packed_tied: Packing = _UNPACKED
    draft_bytes: int = 0  # All that a draft model takes, in the host memory of the first stage.
    mtp: LayerDescription | None = None  # With it, the last stage holds the embedding too.
    kv_dtype: str = "auto"
    activations: str = "exact"
    encoder: EncoderDescription | None = None  # None unless images are served.

    @property
    def encoder_parameters(self) -> int:
        return self.encoder.parameters if self.encoder else 0

    @property
    def cuts(self) -> list[int]:
        """The layers, other than the first, with which a range may begin."""
        return [i for i, layer in enumerate(self.layers) if i and layer.can_begin_range]

    @property
    def has_state(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def is_quantized(self) -> bool:
        return any(layer.packed.parameters for layer in self.layers)

    def layers_of_a_rank(self, degree: int) -> tuple[LayerDescription, ...]:
        return self.layers if degree == 1 else self.split_layers[degree]


def check_cuts(model: ModelDescription, cuts: Iterable[int]) -> None:
    """`cuts` are the layers with which ranges begin or before which they end."""
    if illegal := sorted(set(cuts) - {0, *model.cuts, len(model.layers)}):
        raise ConfigError(
            f"the model cannot be cut before layer {illegal[0]}, since later layers use what "
            f"earlier ones computed, such as shared KV. {listed_cuts(model)}"
        )


def listed_cuts(model: ModelDescription) -> str:
    return f"The legal cuts are before layers: {', '.join(map(str, model.cuts)) or 'none'}"

"""What planning needs to know of a model. All of it follows from the config."""

from dataclasses import dataclass, field

from cluster.messages import AttentionShape


@dataclass(frozen=True)
class LayerDescription:
    parameters: int
    attention: AttentionShape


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

    def layers_of_a_rank(self, degree: int) -> tuple[LayerDescription, ...]:
        return self.layers if degree == 1 else self.split_layers[degree]

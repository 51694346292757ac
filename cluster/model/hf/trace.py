"""What a trace finds out about a model. It is plain data, in which modules go by their names."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cluster.messages import AttentionShape
from cluster.model.layers.linear import LayerOutput, first_of
from cluster.model.layers.recurrent import MixerTrace


class AttentionTrace(NamedTuple):
    module: str
    shape: AttentionShape  # As Transformers attends, with any latent expanded.
    key_size: int
    value_size: int
    kv_owner: int  # The layer whose cache it reads.
    sinks: str | None  # The name of a parameter of the module.
    selector: str | None  # The attention, perhaps an earlier layer's, whose indexer picks its keys.


@dataclass
class LayerTrace:
    attention: AttentionTrace | None = None
    mixers: list[MixerTrace] = field(default_factory=list)
    experts_chosen: list[int] = field(default_factory=list)  # By a token, in each block of them.
    # Arguments computed from weights before the first layer, and their names on a boundary.
    carried: dict[int | str, str] = field(default_factory=dict)
    rest: tuple[None, ...] | None = None  # What follows the hidden state, if the output is a tuple.
    shape: tuple[int, ...] = ()  # The shape of one token's hidden state after the layer.
    streams_first: bool = False  # The hidden state is [streams, 1, tokens, size].

    def rows_of(self, output: LayerOutput) -> torch.Tensor:
        """The layer's hidden state, with a row for each token."""
        return first_of(output)[:, 0].transpose(0, 1) if self.streams_first else first_of(output)[0]

    def hidden_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.transpose(0, 1)[:, None] if self.streams_first else rows[None]

    def as_output(self, hidden: torch.Tensor) -> LayerOutput:
        return hidden if self.rest is None else (hidden, *self.rest)


class Trace(NamedTuple):
    layers: list[LayerTrace]
    before: list[str]  # The modules that run before the layers.
    after: list[str]
    carried_shapes: dict[str, tuple[int, ...]]
    vocab_size: int
    scales_logits: bool
    illegal_cuts: set[int]
    read_directly: set[tuple[str, str]]  # Modules' tensors that the model's own code reads.

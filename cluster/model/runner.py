"""One pass over a range of layers, through the model's own `forward`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from cluster.messages import AttentionShape, blocks_for
from cluster.model.backend import Backend, Inputs
from cluster.model.skeleton import Skeleton

if TYPE_CHECKING:
    from cluster.model.fusion import FusedLayers

Layers = tuple[int, int]


class _Leave(Exception):
    """Carries the hidden state out of the model's `forward` once our layers have run."""


def _skip(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden


def _leave(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    raise _Leave(hidden)


class Runner:
    """Holds the KV pool. Tensors on the backend's device go in and come out."""

    def __init__(
        self,
        skeleton: Skeleton,
        backend: Backend,
        ranges: Sequence[Layers],
        shapes: Sequence[AttentionShape],
    ) -> None:
        self.skeleton, self.backend, self.ranges = skeleton, backend, ranges
        self.shapes = {index: shapes[index] for layers in ranges for index in range(*layers)}
        self.most_blocks = blocks_for(skeleton.max_positions)  # Of one request.
        self.caches: dict[int, Any] = {}
        self.fused: dict[Layers, FusedLayers] = {}
        for index in self.shapes:
            skeleton.attention[index].attend = partial(self._attend, index)

    def is_last(self, layers: Layers) -> bool:
        return layers[1] == len(self.skeleton.layers)

    def allocate(self, blocks: int) -> None:
        self.caches = {i: self.backend.cache(shape, blocks) for i, shape in self.shapes.items()}
        for layers, fused in self.fused.items():
            fused.use([self.caches[index] for index in range(*layers)])

    @torch.inference_mode()
    def run(
        self, layers: Layers, inputs: Inputs, hidden: torch.Tensor | None, head: bool
    ) -> torch.Tensor:
        """The hidden state after `layers` or, with `head`, the logits of the sampled rows."""
        start, end = layers
        self._layout = inputs.layout
        route: list[Any] = [_skip] * len(self.skeleton.layers)
        if hidden is not None:
            # Whatever ran before the layers here ran on zeros, and is dropped.
            route[start - 1] = lambda *_, **__: hidden[None]
        if layers in self.fused:
            route[start] = partial(self.fused[layers].run, inputs.layout)
        else:
            route[start:end] = self.skeleton.layers[start:end]
        if not head:
            last = route[end - 1]
            route[end - 1] = lambda *args, **options: _leave(last(*args, **options))
        try:
            return self.skeleton.run(
                route,
                input_ids=inputs.token_ids[None],
                position_ids=inputs.positions[None],
                logits_to_keep=inputs.sampled_rows,
            ).logits[0]
        except _Leave as leave:
            return leave.args[0][0]

    def try_fusing(self, layers: Layers, inputs: Inputs, hidden: torch.Tensor | None) -> None:
        """Fuse the range if, on this trial, that gives what Transformers' layers give."""
        caches = [self.caches[index] for index in range(*layers)]
        if not (fused := self.backend.fuse(self.skeleton.layers[slice(*layers)], caches)):
            return
        expected = self.run(layers, inputs, hidden, head=False)
        self.fused[layers] = fused
        error = (self.run(layers, inputs, hidden, head=False) - expected).abs().amax(dim=1)
        if not (error <= 1e-4 * expected.abs().amax(dim=1)).all():
            del self.fused[layers]

    def _attend(self, index: int, *query_key_value: torch.Tensor) -> torch.Tensor:
        return self.backend.attend(self.caches[index], self._layout, *query_key_value)

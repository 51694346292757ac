"""A fused range's whole step, without the model's `forward`.

Weights flush the processor's caches at every step, so even that much Python costs milliseconds.
"""

from typing import TYPE_CHECKING, Any

import torch

from cluster.model.backend import Inputs
from cluster.model.skeleton import Skeleton

if TYPE_CHECKING:
    from cluster.model.fusion import FusedLayers


class Shortcut:
    """Calls the model's own modules in the common order. The caller checks that on a trial."""

    def __init__(self, skeleton: Skeleton, fused: "FusedLayers") -> None:
        self._fused, self._after = fused, list(skeleton.after.values())
        self._embed: Any = skeleton.model.get_input_embeddings()
        self._turns: Any = skeleton.rotary

    def run(
        self, inputs: Inputs, boundary: dict[str, torch.Tensor], head: bool
    ) -> dict[str, torch.Tensor]:
        hidden = boundary["hidden"] if boundary else self._embed.forward(inputs.token_ids)
        turns = self._turns.forward(hidden, inputs.positions[None])
        hidden = self._fused.run(inputs.layout, hidden[None], position_embeddings=turns)[0]
        if not head:
            return {"hidden": hidden}
        hidden = hidden[inputs.sampled_rows]
        for module in self._after:
            hidden = module.forward(hidden)
        return {"logits": hidden}

"""A fused range's whole step, with neither the model's `forward` nor torch around it.

Weights flush the processor's caches at every step, so even a few calls of torch cost a millisecond.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cluster.messages import BLOCK_TOKENS, BatchLayout, Chunk
from cluster.model.hf.traced_model import TracedModel

if TYPE_CHECKING:
    from cluster.model.backends.cpu_fusion import FusedHead, FusedLayers

_KEPT_BLOCKS = 512  # Of positions whose turns are known.


class FusedStep:
    """Does what the common models do. The caller checks that on a trial."""

    def __init__(
        self, traced_model: TracedModel, fused: "FusedLayers", head: "FusedHead | None"
    ) -> None:
        self._fused, self.head, self._last_position = fused, head, traced_model.max_positions - 1
        self._embed: Any = traced_model.model.get_input_embeddings()
        self._rotary: Any = traced_model.rotary
        self._turns = lru_cache(_KEPT_BLOCKS)(self._turns_in_block)

    def run(self, chunks: list[Chunk], hidden: np.ndarray | None) -> dict[str, np.ndarray]:
        """`hidden` is overwritten. The first range has none."""
        layout = BatchLayout.of(chunks)
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        hidden = self.layers(tokens, layout.positions, layout, hidden)
        if not self.head:
            return {"hidden": hidden}
        rows = [layout.starts[i + 1] - 1 for i, chunk in enumerate(chunks) if chunk.sampling]
        return {"logits": self.head.run(hidden.take(rows, axis=0))}

    def layers(
        self,
        tokens: list[int],
        positions: np.ndarray,
        layout: BatchLayout,
        hidden: np.ndarray | None,
    ) -> Any:
        if hidden is None:
            hidden = self._embed.forward(torch.from_numpy(np.array(tokens))).numpy()
        places = (divmod(position, BLOCK_TOKENS) for position in positions.tolist())
        turns = [self._turns(block)[slot] for block, slot in places]
        cos, sin = np.array(turns).swapaxes(0, 1).copy()
        self._fused.update(hidden, cos, sin, layout)
        return hidden

    @torch.inference_mode()
    def _turns_in_block(self, block: int) -> np.ndarray:
        """Some kinds of RoPE would change every turn on seeing a position past the last."""
        positions = (block * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).clamp(
            0, self._last_position
        )
        return torch.stack(self._rotary.forward(torch.zeros(1), positions[None]), dim=2)[0].numpy()

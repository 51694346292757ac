"""A whole step of a fused layer range, bypassing the model's `forward` and torch.

Streaming the weights evicts the CPU caches at every step, so even a few torch calls cost a
millisecond.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cluster.messages import BLOCK_TOKENS, BatchLayout, Chunk, in_window_pool, rope_positions
from cluster.model.hf.traced_model import TracedModel

if TYPE_CHECKING:
    from cluster.model.backends.cpu_fusion import FusedHead, FusedLayers, Layouts

_CACHED_BLOCKS = 512  # Blocks of positions whose RoPE cos and sin are cached.


class FusedStep:
    """Assumes a Llama-style model. The caller checks the result on a trial batch."""

    def __init__(
        self, traced_model: TracedModel, fused: "FusedLayers", head: "FusedHead | None"
    ) -> None:
        self._fused, self.head, self._last_position = fused, head, traced_model.max_positions - 1
        self._embed: Any = traced_model.model.get_input_embeddings()
        self._embedding_scale = np.float32(getattr(traced_model.base, "embedding_multiplier", 1))
        self._rotary: Any = traced_model.rotary
        self._cos_sin = lru_cache(_CACHED_BLOCKS)(self._cos_sin_of_block)

    def run(self, chunks: list[Chunk], hidden: np.ndarray | None) -> dict[str, np.ndarray]:
        """`hidden` is overwritten. It is None for the first range."""
        layout, windowed = BatchLayout.of(chunks), in_window_pool(chunks)
        layouts = layout, BatchLayout.of(windowed) if windowed else layout
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        rows = [layout.starts[i + 1] - 1 for i, chunk in enumerate(chunks) if chunk.sampling]
        only_kv = bool(self.head) and not rows
        hidden = self.layers(tokens, rope_positions(chunks, layout), layouts, hidden, only_kv)
        if not self.head:
            return {"hidden": hidden}
        return {"logits": self.head.run(hidden.take(rows, axis=0))}

    def layers(
        self,
        tokens: list[int],
        positions: np.ndarray,
        layouts: "Layouts",
        hidden: np.ndarray | None,
        only_kv: bool = False,
    ) -> Any:
        if hidden is None:
            hidden = self._embed.forward(torch.from_numpy(np.array(tokens))).numpy()
            hidden *= self._embedding_scale
        places = (divmod(position, BLOCK_TOKENS) for position in positions.tolist())
        cos_sin = [self._cos_sin(block)[slot] for block, slot in places]
        self._fused.update(
            hidden, np.array(cos_sin).swapaxes(0, 1).copy(), layouts, only_kv=only_kv
        )
        return hidden

    @torch.inference_mode()
    def _cos_sin_of_block(self, block: int) -> np.ndarray:
        """Positions are clamped, since some RoPE types rescale all on seeing one past the last."""
        positions = (block * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).clamp(
            0, self._last_position
        )
        return torch.stack(self._rotary.forward(torch.zeros(1), positions[None]), dim=2)[0].numpy()

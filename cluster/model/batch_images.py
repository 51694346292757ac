"""What the images in a batch change in a pass over some layers."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch.nn.functional import scaled_dot_product_attention

from cluster.messages import BLOCK_TOKENS, AttentionShape, Chunk, blocks_for, runs_of
from cluster.model.backends.base import KVCache
from cluster.model.hf.trace import LayerTrace
from cluster.model.hf.vision import VisionSpec
from cluster.model.layers.linear import Layer, LayerOutput


class BatchImages:
    """`features` is [image rows, levels, hidden size]. Level 0 replaces the rows' embeddings, and
    level i + 1 is added to the output of layer i. A range that needs no level has None.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        spec: VisionSpec,
        features: torch.Tensor | None,
        device: torch.device,
    ) -> None:
        self.features, self._spec, self._device = features, spec, device
        offsets = accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)
        self._chunks = list(zip(chunks, offsets, strict=False))
        rows = [at + row for c, at in self._chunks for image in c.images for row in image.rows]
        self._rows = torch.tensor(rows, device=device)

    @property
    def is_bidirectional(self) -> bool:
        return self._spec.bidirectional != "none"

    def adds_to(self, layer: int) -> bool:
        return layer < self._spec.deepstack

    def model_inputs(
        self, token_ids: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Token ids and position ids. Gemma 4's layers read an image's ids as padding."""
        padding = getattr(self._spec.config.text_config, "pad_token_id", None) or 0
        is_known = 0 <= padding < self._spec.config.text_config.vocab_size
        token_ids = token_ids.index_fill(0, self._rows, padding * is_known)[None]
        if not any(chunk.rope_axes for chunk, _ in self._chunks):
            return token_ids, positions[None]
        each = [torch.tensor(c.rope_axes or [[*c.rope_positions]] * 3) for c, _ in self._chunks]
        return token_ids, torch.cat(each, 1)[:, None].to(self._device)

    def replace_embeddings(
        self, _module: torch.nn.Module, _args: object, output: torch.Tensor
    ) -> torch.Tensor:
        """A forward hook."""
        assert self.features is not None
        return output.index_copy(1, self._rows, self.features[None, :, 0].to(output.dtype))

    def add_level(
        self, layer: int, trace: LayerTrace, work: Layer, *args: object, **options: object
    ) -> LayerOutput:
        assert self.features is not None
        rows = trace.rows_of(work(*args, **options))
        rows = rows.index_add(0, self._rows, self.features[:, layer + 1].to(rows.dtype))
        return trace.as_output(trace.hidden_of(rows))

    def attend_again(
        self, cache: KVCache, shape: AttentionShape, query: torch.Tensor, out: torch.Tensor
    ) -> None:
        """The kernels are causal, so this overwrites the rows that see all of their image."""
        if not (self._spec.bidirectional == "all" or (self.is_bidirectional and shape.window)):
            return
        for chunk, offset in self._chunks:
            table = (shape.window and chunk.window_blocks) or chunk.blocks
            for run in (run for image in chunk.images for run in runs_of(image.rows)):
                start, end = chunk.start + run.start, chunk.start + run.stop
                first = max(0, start + 1 - (shape.window or end)) // BLOCK_TOKENS
                keys, values = cache.gather(table[first : blocks_for(end)])
                seen = torch.arange(first * BLOCK_TOKENS, end, device=self._device)
                earliest = torch.arange(start, end, device=self._device) - shape.window
                rows = slice(offset + run.start, offset + run.stop)
                heads = [
                    tensor.to(query.dtype).transpose(0, 1)[None]
                    for tensor in (query[rows], keys[: len(seen)], values[: len(seen)])
                ]
                mask = seen > earliest[:, None] if shape.window else None
                out[rows] = scaled_dot_product_attention(
                    heads[0], heads[1], heads[2], mask, scale=shape.scale, enable_gqa=True
                )[0].transpose(0, 1)

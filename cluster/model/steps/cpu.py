"""A whole step of a fused layer range, bypassing the model's `forward` and torch.

Streaming the weights evicts the CPU caches at every step, so even a few torch calls cost a
millisecond.
"""

import contextlib
from functools import lru_cache, partial

import numpy as np
import torch

from cluster.messages import BLOCK_TOKENS, BatchLayout, Chunk, in_window_pool, rope_positions
from cluster.model.backends.base import (
    Array,
    Boundary,
    Inputs,
    Outputs,
    Wanted,
    received,
    sampled_rows,
)
from cluster.model.fusion.cpu import Fused, FusedHead, Layouts, fuse_range
from cluster.model.fusion.trial import NoThresholds, Unfit, agree, at_far_positions
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers
from cluster.model.steps.base import Compiler, Step

_CACHED_BLOCKS = 512  # Blocks of positions whose RoPE cos and sin are cached.


class CpuCompiler(Compiler):
    def fuse(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        if self.group:  # The fused kernel has no all-reduce.
            return
        runner, model = self.runner, self.runner.traced_model
        fused = fuse_range(runner, layers, inputs, boundary)
        self.fused.update(index for run in fused for index in run.layers)
        if not (self.fused.issuperset(range(*layers)) and model.rotary):
            return
        head = FusedHead.of(model) if runner.is_last(layers) else None
        if head or not runner.is_last(layers):
            step = FusedStep(runner, layers, fused, head, self.eager[layers])
            with contextlib.suppress(Unfit, TypeError, RuntimeError, ValueError):  # It is unusual.
                if step.passes_trial(at_far_positions(model, inputs), boundary):
                    self.steps[layers] = step


class FusedStep:
    """Assumes a Llama-style model, so it must pass its trial."""

    def __init__(
        self,
        runner: Runner,
        layers: Layers,
        fused: list[Fused],
        head: FusedHead | None,
        eager: Step,
    ) -> None:
        self._runner, self._layers, self._eager = runner, layers, eager
        self._fused, self._head, model = fused, head, runner.traced_model
        self._embed, self._last_position = (
            model.model.get_input_embeddings(),
            model.max_positions - 1,
        )
        self._embedding_scale = np.float32(getattr(model.base, "embedding_multiplier", 1))
        self._cos_sin = lru_cache(_CACHED_BLOCKS)(self._cos_sin_of_block)

    def run(self, chunks: list[Chunk], boundary: Boundary, wanted: Wanted) -> Outputs[Array]:
        if any(chunk.images for chunk in chunks):
            outputs = self._eager.run(chunks, boundary, wanted)
            if wanted.logits_of:
                return outputs._replace(logits_of=partial(self._logits, np.asarray(outputs.hidden)))
            return outputs
        layout, windowed = BatchLayout.of(chunks), in_window_pool(chunks)
        layouts = layout, BatchLayout.of(windowed) if windowed else layout
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        positions, only_kv = rope_positions(chunks, layout), not any(wanted)
        hidden = self._run_layers(tokens, positions, layouts, boundary, only_kv)
        logits = self._logits(hidden, sampled_rows(chunks)) if wanted.logits else None
        return Outputs({"hidden": hidden}, logits, partial(self._logits, hidden))

    def passes_trial(self, inputs: Inputs, boundary: Tensors) -> bool:
        """Its layers must match bit for bit, since another range may run without a `FusedStep`."""
        wanted = Wanted(hidden=True, logits=bool(self._head))
        with NoThresholds():
            expected = self._runner.run(self._layers, inputs, boundary, wanted)
        layouts = inputs.layout, inputs.window_layout or inputs.layout
        tokens, positions = inputs.token_ids.tolist(), inputs.positions.numpy()
        hidden = self._run_layers(tokens, positions, layouts, boundary)
        if not np.array_equal(hidden, expected.hidden):
            return False
        rows = inputs.sampled_rows.tolist()
        return not self._head or agree(torch.tensor(self._logits(hidden, rows)), expected.sampled)

    def _logits(self, hidden: np.ndarray, rows: list[int]) -> np.ndarray:
        assert self._head
        return self._head.run(hidden.take(rows, axis=0))

    def _run_layers(
        self,
        tokens: list[int],
        positions: np.ndarray,
        layouts: Layouts,
        boundary: Boundary,
        only_kv: bool = False,
    ) -> np.ndarray:
        if not self._layers[0]:
            hidden = self._embed.forward(torch.from_numpy(np.array(tokens))).numpy()
            hidden *= self._embedding_scale
        elif isinstance(given := boundary["hidden"], np.ndarray):
            hidden = np.array(given, np.float32, order="C")
        else:
            hidden = received(self._runner.backend, given).numpy()
        places = (divmod(position, BLOCK_TOKENS) for position in positions.tolist())
        cos_sin = [self._cos_sin(block)[slot] for block, slot in places]
        rope = np.array(cos_sin).swapaxes(0, 1).copy()
        for fused in self._fused:
            fused.run(hidden, rope, layouts, only_kv and fused is self._fused[-1])
        return hidden

    @torch.inference_mode()
    def _cos_sin_of_block(self, block: int) -> np.ndarray:
        """Positions are clamped, since some RoPE types rescale all on seeing one past the last."""
        positions = (block * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).clamp(
            0, self._last_position
        )
        rotary = self._runner.traced_model.rotary
        assert rotary
        return torch.stack(rotary.forward(torch.zeros(1), positions[None]), dim=2)[0].numpy()

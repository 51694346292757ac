"""A whole step of a fused layer range, bypassing the model's `forward` and torch.

Streaming the weights evicts the CPU caches at every step, so even a few torch calls cost a
millisecond.
"""

import contextlib
import inspect
from functools import lru_cache, partial
from itertools import starmap

import numpy as np
import torch

from cluster.kernels.cpu.layers.fused import Batch, Program
from cluster.kernels.cpu.layers.graph import joined
from cluster.kernels.cpu.layers.part import Routine
from cluster.messages import (
    BLOCK_TOKENS,
    BatchLayout,
    Chunk,
    Sampling,
    in_window_pool,
    rope_positions,
)
from cluster.model.backends.base import Array, Boundary, Inputs, Outputs, Wanted, sampled_rows
from cluster.model.fusion.cpu.base import NO_ROPE, table_of
from cluster.model.fusion.cpu.head import FusedHead, fuse_after
from cluster.model.fusion.cpu.layer import FusedLayer, fuse_range
from cluster.model.fusion.trial import NoThresholds, Unfit, agree, at_far_positions
from cluster.model.hf.traced_model import TracedModel
from cluster.model.runner import Tensors
from cluster.model.spec import Layers
from cluster.model.steps.base import Compiler
from cluster.model.steps.eager import EagerStep

_CACHED_BLOCKS = 512  # Blocks of positions whose RoPE cos and sin are cached.
_CACHED_TOKENS = 512  # Tokens whose embeddings are, since a few make up most of any text.
_FEWEST_SKIPPED = 16  # Rows. Fewer cost less than to read the last layer's first weights again.
_OF_UNUSUAL_MODELS = AttributeError, TypeError, RuntimeError, ValueError


class CpuCompiler(Compiler):
    def fuse(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        if self.group:  # The fused kernel has no all-reduce.
            return
        runner, model = self.runner, self.runner.traced_model
        fused = fuse_range(runner, layers, inputs, boundary)
        self.fused.update(fused)
        is_whole, is_last = len(fused) == layers[1] - layers[0], runner.is_last(layers)
        head = FusedHead.of(model) if is_whole and is_last else None
        if is_last:
            fuse_after(runner)  # Only now, since the head probes the norm's own `forward`.
        if is_whole and (head or not is_last):
            with contextlib.suppress(Unfit, *_OF_UNUSUAL_MODELS):
                step = FusedStep(self.eager[layers], fused, head)
                trial = partial(step.passes_trial, inputs, boundary)
                if runner.verdicts.decide(f"step {layers}", lambda: trial() or None):
                    self.steps[layers] = step


class FusedStep:
    """Assumes that the model does the usual around its layers, so it must pass its trial."""

    def __init__(
        self, eager: EagerStep, fused: dict[int, FusedLayer], head: FusedHead | None
    ) -> None:
        self._eager, self._fused, self._head = eager, fused, head
        self._model = model = eager.runner.traced_model
        scale = np.float32(getattr(model.base, "embedding_multiplier", 1))
        self._embed = partial(_embed, model.model.get_input_embeddings(), scale)
        self._embed_one = lru_cache(_CACHED_TOKENS)(self._embed)
        ropes = {i: _rope_arguments(model, i) for i, layer in fused.items() if layer.table}
        kinds = list(dict.fromkeys(ropes.values()))
        self._ropes = [
            lru_cache(_CACHED_BLOCKS)(partial(_table_of_block, model, kind)) for kind in kinds
        ]
        tables = [kinds.index(ropes[i]) if i in ropes else 0 for i in fused]
        graph = joined(graphs := [layer.graph for layer in fused.values()], tables)
        if graph.inputs.keys() - {"hidden", *model.trace.carried_shapes}:
            raise Unfit  # Only the model's `forward` makes its layers' other arguments.
        self._is_fed = len(graph.inputs) > 1
        self._onward = [name for name in model.boundary(eager.layers[1]) if name != "hidden"]
        self._program, self._before_last_and_last = Program(graph), list[Program]()
        parts = (one.work for one in graphs[-1].operations if isinstance(one.work, Routine))
        can_repeat = not self._is_fed and not any(part.has_state or part.before for part in parts)
        if head and can_repeat and len(graphs) > 1:
            cut = slice(-1), slice(-1, None)
            self._before_last_and_last = [Program(joined(graphs[i], tables[i])) for i in cut]

    def run(self, chunks: list[Chunk], boundary: Boundary, wanted: Wanted) -> Outputs[Array]:
        if self._eager.vision and any(chunk.images for chunk in chunks):
            outputs = self._eager.run(chunks, boundary, wanted)
            if not wanted.logits_of:
                return outputs
            hidden, onward = np.asarray(outputs.hidden), {}
        else:
            given = self._inputs(chunks, boundary)
            if self._skips_rows(chunks, wanted, len(given["hidden"])):
                return Outputs({}, self._sampled_logits(chunks, given))
            hidden = self._program.run(given, self._batch(chunks), self._threads, not any(wanted))
            onward = {name: given[name] for name in self._onward}
        logits = self._logits(hidden, sampled_rows(chunks)) if wanted.logits else None
        logits_of = partial(self._logits, hidden) if wanted.logits_of else None
        return Outputs({"hidden": hidden} | onward, logits, logits_of)

    def passes_trial(self, inputs: Inputs, boundary: Tensors) -> bool:
        """Its layers must match bit for bit, since another range may run without a `FusedStep`."""
        far = at_far_positions(self._model, inputs).positions.tolist()
        chunks = [
            Chunk([token], at, [0], Sampling(), 0, rope_shift=far[at] - at)
            for at, token in enumerate(inputs.token_ids.tolist())
        ]
        wanted = Wanted(hidden=True, logits=bool(self._head))
        with NoThresholds(["tanh"] if self._head and self._head.soft_cap else []):
            expected = self._eager.run(chunks, boundary, wanted)
        ours = self.run(chunks, boundary, wanted)
        pairs = ((ours.boundary[name], rows) for name, rows in expected.boundary.items())
        return all(starmap(np.array_equal, pairs)) and (
            not self._head or agree(torch.as_tensor(ours.sampled), expected.sampled)
        )

    @property
    def _threads(self) -> int:
        return self._eager.runner.backend.threads

    def _skips_rows(self, chunks: list[Chunk], wanted: Wanted, rows: int) -> bool:
        is_worth = rows - len(chunks) >= _FEWEST_SKIPPED
        return is_worth and bool(self._before_last_and_last) and wanted == Wanted(logits=True)

    def _sampled_logits(self, chunks: list[Chunk], given: dict[str, np.ndarray]) -> np.ndarray:
        """The last layer stores every row's KV, and then runs again for the sampled rows alone."""
        assert self._head
        (before, last), batch = self._before_last_and_last, self._batch(chunks)
        hidden = before.run(given, batch, self._threads)
        last.run({"hidden": hidden}, batch, self._threads, only_kv=True)
        ends = [
            c._replace(token_ids=c.token_ids[-1:], start=c.end - 1) for c in chunks if c.sampling
        ]
        sampled = {"hidden": hidden.take(sampled_rows(chunks), axis=0)}
        return self._head.run(last.run(sampled, self._batch(ends), self._threads))

    def _logits(self, hidden: np.ndarray, rows: list[int]) -> np.ndarray:
        assert self._head
        return self._head.run(hidden.take(rows, axis=0))

    def _inputs(self, chunks: list[Chunk], boundary: Boundary) -> dict[str, np.ndarray]:
        """Private copies of the hidden state, and of any inputs of these layers and later ones."""
        if self._eager.layers[0]:
            return {name: self._received(boundary[name]) for name in self._eager.incoming}
        tokens = tuple(token for one in chunks for token in one.token_ids)
        hidden = self._embed_one(tokens).copy() if len(tokens) == 1 else self._embed(tokens)
        has_own = self._is_fed or self._onward
        return {"hidden": hidden} | (_layer_inputs(self._model, tokens, hidden) if has_own else {})

    def _received(self, rows: Array) -> np.ndarray:
        if isinstance(rows, np.ndarray):
            return np.array(rows, np.float32, order="C")
        return self._eager.received(rows).numpy()

    def _batch(self, chunks: list[Chunk]) -> Batch:
        layout, windowed = BatchLayout.of(chunks), in_window_pool(chunks)
        positions = rope_positions(chunks, layout)
        places = [divmod(at, BLOCK_TOKENS) for at in positions.tolist()]
        tables = [
            np.array([rope(block)[slot] for block, slot in places]).swapaxes(0, 1).copy()
            for rope in self._ropes
        ]
        window_layout = BatchLayout.of(windowed) if windowed else layout
        return Batch(chunks, layout, window_layout, positions, tables or [NO_ROPE])


def _embed(module: torch.nn.Module, scale: np.float32, tokens: tuple[int, ...]) -> np.ndarray:
    hidden: np.ndarray = module.forward(torch.from_numpy(np.array(tokens))).numpy()
    hidden *= scale
    return hidden


@torch.inference_mode()
def _layer_inputs(
    model: TracedModel, tokens: tuple[int, ...], hidden: np.ndarray
) -> dict[str, np.ndarray]:
    """By their names on a boundary."""
    embedded = torch.from_numpy(hidden)[None]
    own = model.base.get_per_layer_inputs(torch.tensor([tokens]), embedded)
    each = model.base.project_per_layer_inputs(embedded, own)[0].numpy().swapaxes(0, 1).copy()
    pairs = zip(model.trace.layers, each, strict=True)
    return {name: rows for trace, rows in pairs for name in trace.carried.values()}


def _rope_arguments(model: TracedModel, index: int) -> tuple[str, ...]:
    """What the rotary module needs beside the positions: the layer's type, if tables differ."""
    if not model.rotary:
        raise Unfit
    if "layer_type" not in inspect.signature(model.rotary.forward).parameters:
        return ()
    return tuple(getattr(model.config, "layer_types", ())[index : index + 1])


@torch.inference_mode()
def _table_of_block(model: TracedModel, arguments: tuple[str, ...], block: int) -> np.ndarray:
    """Positions are clamped, since some RoPE types rescale all on seeing one past the last."""
    assert model.rotary
    positions = (block * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).clamp(
        0, model.max_positions - 1
    )
    return table_of(model.rotary.forward(torch.zeros(1), positions[None], *arguments)).swapaxes(
        0, 1
    )

"""CUDA graphs for decode batches, whose time would otherwise be spent launching kernels."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from cluster.errors import one_line
from cluster.kernels.gpu import cuda
from cluster.kernels.gpu.layout import PackedLayout
from cluster.messages import BLOCK_TOKENS, Chunk, Sampling, in_window_pool
from cluster.model.backends.base import Inputs
from cluster.model.runner import Layers, Runner, Tensors

_log = logging.getLogger(__name__)


def bucket_sizes(largest: int) -> list[int]:
    """Batch sizes to capture, ascending to `largest`. A batch is padded to the first that fits."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """The graphs hold the addresses of one KV pool, so a new pool needs a new instance.

    The pools have these sizes for requests, and each has one more for padding rows.
    """

    def __init__(
        self, runner: Runner, blocks: int, state_slots: int, window_blocks: int, max_rows: int
    ) -> None:
        self._runner, self._sizes = runner, bucket_sizes(max_rows)
        self._padding = Chunk([0], 0, [blocks], Sampling(), state_slots, None, [window_blocks])
        self._replays: dict[tuple[Layers, int], cuda.Work] = {}
        # A graph reads and writes fixed addresses, so every graph uses a prefix of these buffers.
        device, model = runner.backend.device, runner.traced_model
        longest = self._padding._replace(blocks=[0] * min(blocks, runner.max_blocks_per_seq))
        self._longest, values = (
            BLOCK_TOKENS * len(longest.blocks),
            PackedLayout([longest] * max_rows).values,
        )
        has_windows = any(
            spec.window for layer in runner.attention.values() for spec in layer.specs
        )
        self._layouts = [torch.zeros_like(values, device=device) for _ in range(1 + has_windows)]
        rows = partial(torch.zeros, max_rows, dtype=runner.backend.dtype, device=device)

        def boundary(cut: int) -> Tensors:
            if cut == len(model.layers):
                final = {"final": rows(*model.trace.layers[-1].shape)} if runner.keeps_final else {}
                return {"logits": rows(model.trace.vocab_size), **final}
            return {name: rows(*shape) for name, shape in model.boundary(cut).items()}

        self._inputs = {layers: boundary(layers[0]) for layers in runner.ranges}
        self._outputs = {layers: boundary(layers[1]) for layers in runner.ranges}

    def capture(self, on_all_ranks: Callable[[bool], bool]) -> bool:
        """False if steps must stay eager. `on_all_ranks` ANDs a flag across the ranks."""
        recorder = cuda.Recorder(self._runner.backend.device)
        for size in reversed(self._sizes):  # The smaller graphs then fit in the largest's memory.
            views = zip(self._load([], size), self._layouts, strict=True)
            layout, *windowed = (p.over(b)._replace(longest=self._longest) for p, b in views)
            inputs = Inputs(
                layout.token_ids, layout.rope_positions, layout.sampled_rows, layout, (), *windowed
            )
            for layers in self._outputs:
                failure = None
                try:
                    work = partial(self._run, layers, inputs, size)
                    self._replays[layers, size] = recorder.capture(work)
                except Exception as error:
                    failure = one_line(error)
                # A rank that pads and one that does not would all-reduce different sizes.
                if not on_all_ranks(failure is None):
                    reason = failure or "another rank could not capture them"
                    _log.warning("decoding without CUDA graphs, which is slower: %s", reason)
                    return False
        return True

    def covers(self, layers: Layers, chunks: list[Chunk]) -> bool:
        must_sample = self._runner.is_last(layers)
        if any(chunk.images for chunk in chunks):
            return False
        if self._runner.mixers and any(chunk.slot is None for chunk in chunks):
            return False  # An eager step says what is wrong.
        if ({chunk.from_slot for chunk in chunks} - {None}) & {chunk.slot for chunk in chunks}:
            return False  # A draft token's state must wait for the token before it.
        return len(chunks) <= self._sizes[-1] and all(
            len(chunk.token_ids) == 1 and (chunk.sampling or not must_sample) for chunk in chunks
        )

    def replay(self, layers: Layers, chunks: list[Chunk], boundary: Tensors) -> Tensors:
        count = len(chunks)
        size = next(size for size in self._sizes if size >= count)
        # Every row must count as sampling, or the layout's fields would move.
        self._load([chunk._replace(sampling=self._padding.sampling) for chunk in chunks], size)
        for name, buffer in self._inputs[layers].items():
            cuda.copy_in(buffer[:count], boundary[name])
        self._replays[layers, size]()
        # Copies, since the next replay overwrites the buffers.
        return {name: buffer[:count].clone() for name, buffer in self._outputs[layers].items()}

    def _load(self, chunks: list[Chunk], size: int) -> list[PackedLayout]:
        padding, loaded = size - len(chunks), []
        by_pool = chunks, in_window_pool(chunks) or chunks
        tables = self._padding.blocks, self._padding.window_blocks or []
        for own, table, buffer in zip(by_pool, tables, self._layouts, strict=False):
            loaded.append(
                packed := PackedLayout(own + [self._padding._replace(blocks=table)] * padding)
            )
            cuda.copy_in(buffer[: len(packed.values)], packed.values)
        return loaded

    def _run(self, layers: Layers, inputs: Inputs, size: int) -> None:
        # A copy, in case a layer works in place on the padding rows that no batch overwrites.
        boundary = {name: buffer[:size].clone() for name, buffer in self._inputs[layers].items()}
        output = self._runner.run(layers, inputs, boundary, head=self._runner.is_last(layers))
        for name, buffer in self._outputs[layers].items():
            buffer[:size] = output[name]

    def close(self) -> None:
        """Free the graphs now. On a CPU they form a reference cycle with this object."""
        self._replays.clear()

"""CUDA graphs for decode batches, whose time would otherwise be spent launching kernels."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch.distributed import ProcessGroup

from cluster.errors import one_line
from cluster.kernels.gpu import cuda
from cluster.kernels.gpu.layout import PackedLayout
from cluster.messages import BLOCK_TOKENS, Chunk, Sampling, in_window_pool
from cluster.model.backends.base import Array, Boundary, Inputs, Outputs, Wanted
from cluster.model.fusion.gpu import on_gpu
from cluster.model.fusion.trial import fuse
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers
from cluster.model.steps.base import Compiler
from cluster.model.steps.eager import EagerStep

_log = logging.getLogger(__name__)
_MOST_ROWS = 256  # A larger step is long enough to hide its launches.


def bucket_sizes(largest: int) -> list[int]:
    """Batch sizes to capture, ascending to `largest`. A batch is padded to the first that fits."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32))
    return [*(size for size in sizes if size < largest), largest]


class CudaCompiler(Compiler):
    """It fuses within each layer, and graphs join the layers."""

    def fuse(self, layers: Layers, inputs: Inputs, boundary: Tensors) -> None:
        self.fused.update(fuse(on_gpu, self.runner, layers, inputs, boundary))

    def capture(self, sizes: tuple[int, int, int], wanted: Mapping[Layers, Wanted]) -> None:
        if not (max_rows := min(self.spec.max_graph_seqs, _MOST_ROWS)):
            return
        batches = PaddedBatches(self.runner, *sizes, max_rows)
        recorder = cuda.Recorder(self.runner.backend.device)
        steps = {
            layers: GraphStep(self.eager[layers], one, batches) for layers, one in wanted.items()
        }
        self.steps.update(steps)
        for size in reversed(batches.sizes):  # The smaller graphs then fit in the largest's memory.
            inputs = batches.inputs(size)
            for step in steps.values():
                failure = None
                try:
                    step.capture(recorder, inputs, size)
                except Exception as error:
                    failure = one_line(error)
                # A rank that pads and one that does not would all-reduce different sizes.
                if not _on_all_ranks(failure is None, self.group, self.runner.backend.device):
                    reason = failure or "another rank could not capture them"
                    _log.warning("decoding without CUDA graphs, which is slower: %s", reason)
                    self.spec = self.spec._replace(max_graph_seqs=0)
                    self.release()
                    return

    def release(self) -> None:
        """Graphs hold the addresses of the pools, and NCCL's communicator, so free them now."""
        for step in self.steps.values():
            if isinstance(step, GraphStep):
                step.replays.clear()
        self.steps.update(self.eager)

    def peak_bytes(self, largest_step: Callable[[], None]) -> int:
        return cuda.peak_bytes(largest_step, self.runner.backend.device)


class PaddedBatches:
    """The layouts that all of a stage's graphs read, at fixed addresses.

    The pools have these sizes for requests, and each has one more for padding rows.
    """

    def __init__(
        self, runner: Runner, blocks: int, state_slots: int, window_blocks: int, max_rows: int
    ) -> None:
        self.sizes = bucket_sizes(max_rows)
        self._padding = Chunk([0], 0, [blocks], Sampling(), state_slots, None, [window_blocks])
        longest = self._padding._replace(blocks=[0] * min(blocks, runner.max_blocks_per_seq))
        self._longest = BLOCK_TOKENS * len(longest.blocks)
        values, device = PackedLayout([longest] * max_rows).values, runner.backend.device
        has_windows = any(s.window for layer in runner.attention.values() for s in layer.specs)
        self._buffers = [torch.zeros_like(values, device=device) for _ in range(1 + has_windows)]

    def inputs(self, size: int) -> Inputs:
        views = zip(self.load([], size), self._buffers, strict=True)
        layout, *windowed = (p.over(b)._replace(longest=self._longest) for p, b in views)
        fields = layout.token_ids, layout.rope_positions, layout.sampled_rows
        return Inputs(*fields, layout, (), windowed[0] if windowed else None)

    def load(self, chunks: list[Chunk], size: int) -> list[PackedLayout]:
        # Every row must count as sampling, or the layout's fields would move.
        chunks = [chunk._replace(sampling=self._padding.sampling) for chunk in chunks]
        padding, loaded = size - len(chunks), []
        by_pool = chunks, in_window_pool(chunks) or chunks
        tables = self._padding.blocks, self._padding.window_blocks or []
        for own, table, buffer in zip(by_pool, tables, self._buffers, strict=False):
            loaded.append(
                packed := PackedLayout(own + [self._padding._replace(blocks=table)] * padding)
            )
            cuda.copy_in(buffer[: len(packed.values)], packed.values)
        return loaded


class GraphStep:
    """One range's graphs, for batches that ask for `wanted`."""

    def __init__(self, eager: EagerStep, wanted: Wanted, batches: PaddedBatches) -> None:
        self._eager, self._wanted, self._batches = eager, wanted, batches
        self.replays: dict[int, cuda.Work] = {}
        # A graph reads and writes fixed addresses, so every graph uses a prefix of these buffers.
        model, backend = eager.runner.traced_model, eager.runner.backend
        rows = partial(torch.zeros, batches.sizes[-1], dtype=backend.dtype, device=backend.device)
        self._incoming = {name: rows(*shape) for name, shape in eager.incoming.items()}
        outgoing = model.boundary(eager.layers[1]) if wanted.hidden else {}
        self._outputs = Outputs(
            {name: rows(*shape) for name, shape in outgoing.items()},
            rows(model.trace.vocab_size) if wanted.logits else None,
        )

    def capture(self, recorder: cuda.Recorder, inputs: Inputs, size: int) -> None:
        self.replays[size] = recorder.capture(partial(self._run_padded, inputs, size))

    def covers(self, chunks: list[Chunk], wanted: Wanted) -> bool:
        if wanted != self._wanted or any(chunk.images for chunk in chunks):
            return False
        if self._eager.runner.mixers and any(chunk.slot is None for chunk in chunks):
            return False  # An eager step says what is wrong.
        if ({chunk.from_slot for chunk in chunks} - {None}) & {chunk.slot for chunk in chunks}:
            return False  # A draft token's state must wait for the token before it.
        return len(chunks) <= self._batches.sizes[-1] and all(
            len(chunk.token_ids) == 1 and (chunk.sampling or not wanted.logits) for chunk in chunks
        )

    def run(self, chunks: list[Chunk], boundary: Boundary, wanted: Wanted) -> Outputs[Array]:
        if not self.covers(chunks, wanted):
            return self._eager.run(chunks, boundary, wanted)
        count, (outgoing, logits, _) = len(chunks), self._outputs
        size = next(size for size in self._batches.sizes if size >= count)
        self._batches.load(chunks, size)
        for name, buffer in self._incoming.items():
            cuda.copy_in(buffer[:count], self._eager.received(boundary[name]))
        self.replays[size]()
        return Outputs(  # Copies, since the next replay overwrites the buffers.
            {name: buffer[:count].clone() for name, buffer in outgoing.items()},
            None if logits is None else logits[:count].clone(),
        )

    def _run_padded(self, inputs: Inputs, size: int) -> None:
        # A copy, in case a layer works in place on the padding rows that no batch overwrites.
        boundary = {name: buffer[:size].clone() for name, buffer in self._incoming.items()}
        output = self._eager.runner.run(self._eager.layers, inputs, boundary, self._wanted)
        for name, buffer in self._outputs.boundary.items():
            buffer[:size] = output.boundary[name]
        if self._wanted.logits:
            self._outputs.sampled[:size] = output.sampled


def _on_all_ranks(holds: bool, group: ProcessGroup | None, device: torch.device) -> bool:
    if not group:
        return holds
    failures = torch.tensor([float(not holds)], device=device)
    group.allreduce([failures]).wait()
    return not failures.item()

"""The weights and KV of some layer ranges, and one step over them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed import ProcessGroup

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.kernels.gpu import cuda
from cluster.messages import BLOCK_TOKENS, Chunk, Sample, Sampling, blocks_for
from cluster.model.backend import open_backend
from cluster.model.graphs import DecodeGraphs
from cluster.model.loader import Loader
from cluster.model.runner import Layers, Runner
from cluster.model.skeleton import Skeleton
from cluster.model.tensor_plan import tensor_plan

# Called with what is being done, how much of it is done, and how much there is (0: unknown).
OnProgress = Callable[[str, int, int], None]
# A boundary. A CPU stage gives NumPy arrays, a GPU stage gives tensors, and both take either.
Tensors = Mapping[str, Any]

_COSTLIEST = Sampling(temperature=1.0, top_p=0.5, logprobs=20)  # In memory.


class Stage:
    """Use it from the thread that made it: thread pools are sized for that thread.

    With a `group`, this is one rank of the stage. Every rank must make the same calls in the same
    order, from the constructor on, and every rank gets the same boundary back.
    """

    def __init__(
        self,
        source: ModelSource,
        ranges: Sequence[Layers],
        threads: int = 1,
        dtype: str = "auto",
        on_progress: OnProgress = lambda *_: None,
        fuse: bool = True,
        device: str = "cpu",
        group: ProcessGroup | None = None,
        max_graph_seqs: int = 64,
    ) -> None:
        """On a GPU, up to `max_graph_seqs` decodes run as one CUDA graph. 0 turns graphs off."""
        torch.set_num_threads(1)  # The kernels do the heavy work. A second pool would fight them.
        self._skeleton = skeleton = Skeleton(source.folder())
        self._backend = backend = open_backend(device, dtype, skeleton.stored_dtype, threads)
        self.threads, self.device, self.dtype = backend.threads, backend.device, backend.dtype
        self._group = group if group and group.size() > 1 else None
        self._max_graph_seqs = max_graph_seqs if backend.is_gpu else 0
        self.graphs: DecodeGraphs | None = None
        plan = tensor_plan(skeleton, *((group.size(), group.rank()) if group else (1, 0)))

        skeleton.place(backend.device, backend.dtype)
        weights = Weights(
            source,
            on_download=lambda name, *done: on_progress(f"downloading {name}", *done),
            on_verify=lambda name, *done: on_progress(f"checking {name}", *done),
        )
        loader = Loader(skeleton, weights, backend, plan, self._group)
        modules = {k: v for layers in ranges for k, v in skeleton.modules_of(*layers).items()}
        loader.fill(modules, partial(on_progress, "loading weights"))
        self.weight_bytes = loader.nbytes
        self._runner = runner = Runner(skeleton, backend, ranges, plan.shapes)
        self.fused = runner.fused
        self.kv_bytes_per_token = sum(map(backend.kv_bytes_per_token, runner.shapes.values()))

        on_progress("preparing kernels (slow only the first time)", 0, 0)
        self._warm_up(fuse and not self._group)  # The fused kernel has no all-reduce.

    def allocate(self, blocks: int) -> None:
        """Replace the KV pool with an empty one."""
        self._release()
        if not self._max_graph_seqs:
            self._runner.allocate(blocks)
            return
        self._runner.allocate(blocks + 1)
        self.graphs = DecodeGraphs(self._runner, blocks, self._max_graph_seqs)
        if not self.graphs.capture(self._everyone):
            self._drop_graphs()
            self._max_graph_seqs = 0

    def blocks_that_fit(self, budget_bytes: int, max_tokens: int, max_seqs: int) -> int:
        """The KV blocks that fit beside the weights and, on a GPU, the largest step.

        On a GPU this runs that step and discards the KV pool, so `allocate` must follow.
        """
        free = budget_bytes - self.weight_bytes
        if self._backend.is_gpu:
            self._release()
            # The trial's pool counts too, which leaves room for the padding rows' block.
            free -= cuda.peak_bytes(partial(self._largest_step, max_tokens, max_seqs), self.device)
        return max(0, free // (BLOCK_TOKENS * self.kv_bytes_per_token))

    def step(
        self, layers: Layers, chunks: list[Chunk], boundary: Tensors
    ) -> dict[str, Any] | list[Sample]:
        """The next range's input or, from the last range, the samples."""
        output = self.forward(layers, chunks, boundary)
        if "logits" not in output:
            return output
        wanted = [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]
        return self._backend.sample(output["logits"], wanted)

    def forward(self, layers: Layers, chunks: list[Chunk], boundary: Tensors) -> dict[str, Any]:
        """Gives `hidden`, or from the last range `logits` for the chunks that sample."""
        is_last = self._runner.is_last(layers)
        head = is_last and any(chunk.sampling for chunk in chunks)
        hidden = self._receive(boundary["hidden"]) if layers[0] else None
        if self.graphs and self.graphs.covers(layers, chunks):
            output = self.graphs.replay(layers, chunks, hidden)
        else:
            output = self._runner.run(layers, self._backend.inputs(chunks), hidden, head)
        if is_last and not head:
            output = output.new_empty(0, 0)
        return {"logits" if is_last else "hidden": self._backend.export(output)}

    def _receive(self, hidden: np.ndarray | torch.Tensor) -> torch.Tensor:
        """A copy of our own, on our device and in our precision."""
        if isinstance(hidden, np.ndarray):
            hidden = torch.from_numpy(hidden.copy())  # Torch refuses read-only or reversed arrays.
        own = torch.empty(hidden.shape, dtype=self.dtype, device=self.device)
        return cuda.copy_in(own, hidden.detach())

    def _everyone(self, holds: bool) -> bool:
        if not self._group:
            return holds
        dissent = torch.tensor([float(not holds)], device=self.device)
        self._group.allreduce([dissent]).wait()
        return not dissent.item()

    def _drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.close()
        self.graphs = None

    def _release(self) -> None:
        """A GPU has no room for the old pool beside the new."""
        self._drop_graphs()
        self._runner.caches.clear()
        cuda.release_memory(self.device)

    def _largest_step(self, max_tokens: int, max_seqs: int) -> None:
        """One block stands for all of them, since attention's memory does not grow with context."""
        self.allocate(1)
        count = min(max_tokens, max_seqs)
        tokens = min(max_tokens, count * self._skeleton.max_positions)
        lengths = [(tokens + index) // count for index in range(count)]
        chunks = [Chunk([0] * n, 0, [0] * blocks_for(n), _COSTLIEST) for n in lengths]
        boundary = {"hidden": torch.zeros(tokens, self._skeleton.config.hidden_size)}
        for layers in self._runner.ranges:
            self.step(layers, chunks, boundary)

    def _warm_up(self, fuse: bool) -> None:
        """Compile the kernels, and fuse the ranges that can be."""
        config, random = self._skeleton.config, np.random.default_rng(0)
        tokens = random.integers(config.vocab_size, size=min(5, self._skeleton.max_positions))
        trial = [Chunk(tokens.tolist(), 0, [0], Sampling())]
        boundary = {"hidden": random.standard_normal((len(tokens), config.hidden_size), np.float32)}
        self._runner.allocate(1)
        with self._backend.compiling():
            self._backend.compile()
            for layers in self._runner.ranges if fuse else ():
                hidden = self._receive(boundary["hidden"]) if layers[0] else None
                self._runner.try_fusing(layers, self._backend.inputs(trial), hidden)
        # Outside the lock, since here a rank waits for others that may still be waiting for it.
        for layers in self._runner.ranges:
            self.step(layers, trial, boundary)

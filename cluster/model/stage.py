"""The weights and KV of some layer ranges, and one step over them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.kernels.cpu import jit
from cluster.kernels.cpu.attention import PagedCache
from cluster.messages import BatchLayout, Boundary, Chunk, Sample, Sampling
from cluster.model import fusion
from cluster.model.loader import Loader
from cluster.model.sampler import sample
from cluster.model.skeleton import Skeleton

# Called with what is being done, how much of it is done, and how much there is (0: unknown).
OnProgress = Callable[[str, int, int], None]
Layers = tuple[int, int]


class _Leave(Exception):
    """Carries the hidden state out of the model's `forward` once our layers have run."""


def _skip(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden


def _leave(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    raise _Leave(hidden)


class Stage:
    """Use it from the thread that made it: thread pools are sized for that thread."""

    def __init__(
        self,
        source: ModelSource,
        ranges: Sequence[Layers],
        threads: int = 1,
        dtype: str = "auto",
        on_progress: OnProgress = lambda *_: None,
        fuse: bool = True,
    ) -> None:
        self.threads = jit.use_threads(threads)
        torch.set_num_threads(1)  # The kernels do the heavy work. A second pool would fight them.
        self._skeleton = skeleton = Skeleton(source.folder())
        self._held = [index for layers in ranges for index in range(*layers)]
        self.kv_bytes_per_token = sum(skeleton.shapes[i].kv_bytes_per_token for i in self._held)

        weights = Weights(source, lambda name, *done: on_progress(f"downloading {name}", *done))
        loader = Loader(skeleton, weights, dtype, self.threads)
        modules = {k: v for layers in ranges for k, v in skeleton.modules_of(*layers).items()}
        loader.fill(modules, partial(on_progress, "loading weights"))
        self.weight_bytes = loader.nbytes
        for index in self._held:
            skeleton.attention[index].attend = partial(self._attend, index)

        on_progress("preparing kernels (slow only the first time)", 0, 0)
        self.fused: dict[Layers, np.ndarray] = {}
        self.allocate(1)
        with FileLock(jit.cache_folder() / "lock"):  # One stage compiles; the rest read its work.
            for layers in ranges:
                self._warm_up(layers, fuse)

    def allocate(self, blocks: int) -> None:
        """Replace the KV pool with an empty one."""
        self._caches = {i: PagedCache(self._skeleton.shapes[i], blocks) for i in self._held}
        for layers, records in self.fused.items():
            records["cache"] = [self._caches[index].record for index in range(*layers)]

    def step(
        self, layers: Layers, chunks: list[Chunk], boundary: Boundary
    ) -> Boundary | list[Sample]:
        """The next range's input or, from the last range, the samples."""
        output = self.forward(layers, chunks, boundary)
        if "logits" not in output:
            return output
        wanted = [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]
        return [sample(row, *how) for row, how in zip(output["logits"], wanted, strict=True)]

    def forward(self, layers: Layers, chunks: list[Chunk], boundary: Boundary) -> Boundary:
        """Gives `hidden`, or from the last range `logits` for the chunks that sample."""
        is_last = layers[1] == len(self._skeleton.layers)
        if not is_last:
            return {"hidden": self._run(layers, chunks, boundary, head=False)}
        if any(chunk.sampling for chunk in chunks):
            return {"logits": self._run(layers, chunks, boundary, head=True)}
        self._run(layers, chunks, boundary, head=False)
        return {"logits": np.empty((0, 0), np.float32)}

    @torch.inference_mode()
    def _run(self, layers: Layers, chunks: list[Chunk], boundary: Boundary, head: bool) -> Any:
        start, end = layers
        self._layout = layout = BatchLayout.of(chunks)
        route: list[Any] = [_skip] * len(self._skeleton.layers)
        if start:
            # Whatever ran before the layers here ran on zeros, and is dropped.
            route[start - 1] = lambda *_, **__: torch.tensor(boundary["hidden"])[None]
        if layers in self.fused:
            route[start] = partial(self._run_fused, self.fused[layers])
        else:
            route[start:end] = self._skeleton.layers[start:end]
        if not head:
            last = route[end - 1]
            route[end - 1] = lambda *args, **options: _leave(last(*args, **options))
        rows = [layout.starts[i + 1] - 1 for i, chunk in enumerate(chunks) if chunk.sampling]
        try:
            return self._skeleton.run(
                route,
                input_ids=torch.tensor([[token for chunk in chunks for token in chunk.token_ids]]),
                position_ids=torch.from_numpy(layout.positions)[None],
                logits_to_keep=torch.tensor(rows, dtype=torch.int64),
            ).logits[0].numpy()  # fmt: skip
        except _Leave as leave:
            return leave.args[0][0].numpy()

    def _attend(self, index: int, *query_key_value: torch.Tensor) -> torch.Tensor:
        query, key, value = query_key_value
        return self._caches[index].attend(query, key, value, self._layout, self.threads)

    def _run_fused(self, records: np.ndarray, hidden: Any, *_: Any, **options: Any) -> Any:
        rotation = options["position_embeddings"]
        return fusion.run_fused(records, hidden, rotation, self._layout, self.threads)

    def _warm_up(self, layers: Layers, fuse: bool) -> None:
        """Compile the kernels, and fuse the range if that gives what Transformers' layers give."""
        config, random = self._skeleton.config, np.random.default_rng(0)
        tokens = random.integers(config.vocab_size, size=min(5, self._skeleton.max_positions))
        trial = [Chunk(tokens.tolist(), 0, [0], Sampling())]
        boundary = {"hidden": random.standard_normal((len(tokens), config.hidden_size), np.float32)}
        expected = self._run(layers, trial, boundary, head=False)
        caches = [self._caches[index] for index in range(*layers)]
        records = fusion.layer_records(self._skeleton.layers[slice(*layers)], caches)
        if fuse and records is not None:
            self.fused[layers] = records
            error = np.abs(self._run(layers, trial, boundary, head=False) - expected).max(axis=1)
            if not (error <= 1e-4 * np.abs(expected).max(axis=1)).all():
                del self.fused[layers]
        self.step(layers, trial, boundary)

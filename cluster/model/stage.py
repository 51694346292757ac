"""The weights and KV of some layer ranges, and one step over them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed import ProcessGroup

from cluster.cache_spec import PoolSpec
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.errors import ConfigError
from cluster.kernels.gpu import cuda
from cluster.messages import (
    BLOCK_TOKENS,
    Chunk,
    LogitsEdits,
    Sample,
    Sampling,
    Scoring,
    blocks_for,
)
from cluster.model.backends.factory import open_backend
from cluster.model.batch_images import BatchImages
from cluster.model.cuda_graphs import DecodeGraphs
from cluster.model.hf import weightless
from cluster.model.hf.image_processor import processor_for
from cluster.model.hf.mtp import MtpModel
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.vision import VisionModel, VisionSpec
from cluster.model.image_encoder import ImageEncoder
from cluster.model.kv_transfer import MTP_LAYER, KVPools
from cluster.model.loading.loader import MTP, VISION, LoadedWeights, Loader
from cluster.model.loading.tensor_plan import tensor_plan
from cluster.model.mtp_head import MtpHead
from cluster.model.runner import Layers, Runner
from cluster.model.scoring import run_and_score
from cluster.plan.description import check_cuts

if TYPE_CHECKING:
    from cluster.model.loading.weight_cache import WeightCache

# Called with what is being done, how much of it is done, and how much there is (0: unknown).
OnProgress = Callable[[str, int, int], None]
# The tensors between two ranges. A CPU stage returns NumPy arrays, a GPU stage returns torch
# tensors, and both accept either.
Tensors = Mapping[str, Any]

# The sampling settings that take the most memory.
_COSTLIEST_SAMPLING = Sampling(
    1.0, top_p=0.5, logprobs=20, logits_edits=LogitsEdits(mask=b"\1", min_p=0.5)
)


class Stage:
    """Use it from the thread that warmed it up: thread pools are sized for that thread.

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
        kept: LoadedWeights | None = None,
        warm: bool = True,
        quantize: str | None = None,
        weights: Weights | None = None,
        kv_dtype: str = "auto",
        mtp: bool = False,
        images: bool = False,
        activations: str = "auto",
        traced_model: TracedModel | None = None,
        weight_cache: "WeightCache | None" = None,
    ) -> None:
        """On a GPU, up to `max_graph_seqs` decodes run as one CUDA graph. 0 turns graphs off.

        `kept` is an earlier stage's `loaded_weights`. Without `warm`, no kernel or collective
        runs, so another stage may be serving meanwhile, and `warm_up` must follow. `weights` are
        read in place of the source's own. With `mtp`, the last stage's samples come with guesses.
        With `images`, chunks may have those, and the first stage holds the vision encoder.
        A `traced_model` must be one that no other stage has used.
        """
        torch.set_num_threads(1)  # A torch thread pool would compete with the kernels' for cores.
        self._traced_model = traced_model = traced_model or TracedModel(source.folder(), quantize)
        check_cuts(traced_model.describe(dtype), [cut for layers in ranges for cut in layers])
        self._boundaries = {layers: traced_model.boundary(layers[0]) for layers in ranges}
        self._backend = backend = open_backend(
            device, dtype, traced_model.stored_dtype, threads, kv_dtype, activations
        )
        is_unasked = dtype == "auto" and backend.dtype == torch.float16 != traced_model.stored_dtype
        if is_unasked and traced_model.family.overflows_float16:
            raise ConfigError(
                f"this GPU has no bfloat16, and {traced_model.config.model_type} overflows in "
                "float16: use --dtype float32"
            )
        self.threads, self.device, self.dtype = backend.threads, backend.device, backend.dtype
        self._group = group if group and group.size() > 1 else None
        self.graphs: DecodeGraphs | None = None
        ranks, rank = (group.size(), group.rank()) if group else (1, 0)
        plan = tensor_plan(traced_model, ranks, rank)

        traced_model.place(backend.device, backend.dtype)
        weights = weights or Weights(source, on_progress)
        loader = Loader(traced_model, weights, backend, plan, self._group, kept or {}, weight_cache)
        mtp_model = None
        if mtp and any(end == len(traced_model.layers) for _, end in ranges):
            mtp_model = MtpModel(source.folder(), traced_model, quantize)
            mtp_model.check_stored(weights.names())
        modules = {k: v for layers in ranges for k, v in traced_model.modules_of(*layers).items()}
        loader.fill(modules, partial(on_progress, "loading weights"))
        self._vision = VisionSpec.of(source.folder(), traced_model.family) if images else None
        self._encoder = None
        if self._vision and any(start == 0 for start, _ in ranges):
            encoder = VisionModel(self._vision, traced_model.family, traced_model.stored_dtype)
            weightless.place(encoder.model, self.device, self.dtype)
            loader.fill_encoder(encoder, partial(on_progress, "loading the vision encoder"))
            processor = processor_for(source.folder(), self._vision.config)
            self._encoder = ImageEncoder(encoder, self._vision, processor, backend)
        self._runner = runner = Runner(traced_model, backend, ranges, plan.shapes)
        self._runners, self._mtp = [runner], None
        if mtp_model:
            mtp_model.place(self.device, self.dtype)
            loader.fill_mtp(mtp_model, partial(on_progress, "loading the MTP layer"))
            self._runners.append(Runner(mtp_model, backend, [(0, 1)], mtp_model.shapes))
            self._mtp, runner.keeps_final = MtpHead(mtp_model, self._runners[1], runner), True
        self.weight_bytes, self._loaded_weights = loader.nbytes, loader.loaded_weights
        self.fused, self.fused_steps = runner.fused, runner.fused_steps
        self.fused_blocks = runner.fused_blocks
        self._place = rank, ranks
        specs = [
            s for one in self._runners for layer in one.attention.values() for s in layer.specs
        ]
        sizes = kv_dtype, backend.dtype.itemsize, backend.is_gpu
        self.kv_bytes_per_token = sum(s.bytes_per_token(*sizes) for s in specs if not s.window)
        self.window_bytes_per_token = sum(s.bytes_per_token(*sizes) for s in specs if s.window)
        self.state_bytes_per_request = sum(mixer.state_bytes for mixer in runner.mixers)
        self._max_graph_seqs = max_graph_seqs if backend.is_gpu else 0
        # The CPU's fused kernel has no all-reduce.
        self._fuses = fuse and (backend.is_gpu or not self._group)
        if warm:
            on_progress("preparing kernels (slow only the first time)", 0, 0)
            self.warm_up()

    def loaded_weights(self, ranges: Sequence[Layers]) -> LoadedWeights:
        """The weights here that a stage with `ranges` would need too."""
        paths = [path for layers in ranges for path in self._traced_model.modules_of(*layers)]
        paths += [MTP] * any(map(self._runner.is_last, ranges))
        paths += [VISION] * any(start == 0 for start, _ in ranges)
        return {
            key: held for path in paths for key, held in self._loaded_weights.get(path, {}).items()
        }

    def allocate(
        self, blocks: int, state_slots: int = 1, window_blocks: int = 0, kept: KVPools | None = None
    ) -> set[int]:
        """Replace the pools. The window pool is like the main one by default.

        Each has one more id, for padding rows and trials. Layers take over their pools in `kept`
        if those have the same sizes. Returns the others, which are empty.
        """
        self.release()
        self._sizes = sizes = blocks, state_slots, window_blocks or blocks
        memory = kept.memory if kept and kept.form == (sizes, self._place) else {}
        of_mtp = {0: memory[MTP_LAYER]} if MTP_LAYER in memory else {}
        for runner, own in zip(self._runners, (memory, of_mtp), strict=False):
            runner.allocate(sizes[0] + 1, sizes[1] + 1, sizes[2] + 1, own)
        if self._max_graph_seqs:
            self.graphs = DecodeGraphs(self._runner, *sizes, self._max_graph_seqs)
            if not self.graphs.capture(self._on_all_ranks):
                self._drop_graphs()
                self._max_graph_seqs = 0
        return {layer for layers in self._runner.ranges for layer in range(*layers)} - set(memory)

    def kv_pools(self) -> KVPools:
        """Those that `allocate` made last."""
        return KVPools.of(self._runners, *self._place, form=(self._sizes, self._place))

    def blocks_that_fit(
        self, budget_bytes: int, max_tokens: int, max_seqs: int, pools: PoolSpec | None = None
    ) -> int:
        """The KV blocks that fit beside the weights, the state and, on a GPU, the largest step.

        On a GPU this runs that step and discards the KV pool, so `allocate` must follow.
        """
        pools = pools or PoolSpec(state_slots=max_seqs)
        free = budget_bytes - self.weight_bytes - pools.state_slots * self.state_bytes_per_request
        if self._backend.is_gpu:
            self.release()
            # The trial's one-block pool is counted too, which reserves the padding rows' block.
            free -= cuda.peak_bytes(partial(self._largest_step, max_tokens, max_seqs), self.device)
        sizes = self.kv_bytes_per_token, self.window_bytes_per_token
        longest = max_seqs * self._runner.max_blocks_per_seq
        if not sizes[0] and pools.nbytes(longest * BLOCK_TOKENS, *sizes) <= free:
            return longest  # None of these layers keeps a whole context.
        return max(0, int(pools.tokens_within(free, *sizes)) // BLOCK_TOKENS)

    def step(
        self, layers: Layers, chunks: list[Chunk], boundary: Tensors
    ) -> dict[str, Any] | list[Sample]:
        """The next range's input or, from the last range, the samples."""
        output = self.forward(layers, chunks, boundary)
        if "logits" not in output:
            return output
        samples = self._sample(chunks, output["logits"])
        if self._mtp:
            final = output.get("final", self._runner.final.get("hidden"))
            samples = self._mtp.guess(chunks, torch.as_tensor(final), samples)
        return samples + output.get("scores", [])

    def forward(self, layers: Layers, chunks: list[Chunk], boundary: Tensors) -> dict[str, Any]:
        """Return the next boundary or, from the last range, `logits` for the chunks that sample.

        If any chunk is scored, the last range returns `scores` too.
        """
        is_last = self._runner.is_last(layers)
        is_scored = is_last and any(chunk.scoring for chunk in chunks)
        images = self._images(layers, chunks, boundary)
        if not (is_scored or images) and (fused_step := self.fused_steps.get(layers)):
            hidden = self._own_array(boundary["hidden"]) if layers[0] else None
            return fused_step.run(chunks, hidden)
        head = is_last and any(chunk.sampling for chunk in chunks)
        incoming = {name: self._receive(boundary[name]) for name in self._boundaries[layers]}
        if is_scored:
            inputs = self._backend.inputs(chunks)._replace(images=images)
            logits, scores = run_and_score(self._runner, layers, inputs, incoming)
            return {"logits": self._backend.export(logits), "scores": scores}
        if self.graphs and self.graphs.covers(layers, chunks):
            output = self.graphs.replay(layers, chunks, incoming)
        else:
            inputs = self._backend.inputs(chunks)._replace(images=images)
            output = self._runner.run(layers, inputs, incoming, head)
        if images and images.features is not None and images.adds_to(layers[1]) and not is_last:
            output["image_features"] = images.features
        if is_last and not head:
            output = {"logits": torch.empty(0, 0, dtype=self.dtype, device=self.device)}
        return {name: self._backend.export(tensor) for name, tensor in output.items()}

    def _sample(self, chunks: list[Chunk], logits: Any) -> list[Sample]:
        wanted = [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]
        return self._backend.sample(logits, wanted)

    def _images(self, layers: Layers, chunks: list[Chunk], boundary: Tensors) -> BatchImages | None:
        if not (self._vision and (images := [one for chunk in chunks for one in chunk.images])):
            return None
        features = None
        if self._encoder and not layers[0]:
            features = torch.cat(list(map(self._encoder.encode, images)))
        elif "image_features" in boundary:
            features = self._receive(boundary["image_features"])
        return BatchImages(chunks, self._vision, features, self.device)

    def _receive(self, hidden: np.ndarray | torch.Tensor) -> torch.Tensor:
        """A private copy, on this stage's device and in its dtype."""
        if isinstance(hidden, np.ndarray):
            hidden = torch.from_numpy(hidden.copy())  # Torch refuses read-only or reversed arrays.
        own = torch.empty(hidden.shape, dtype=self.dtype, device=self.device)
        return cuda.copy_in(own, hidden.detach())

    def _own_array(self, hidden: np.ndarray | torch.Tensor) -> np.ndarray:
        if isinstance(hidden, np.ndarray):
            return np.array(hidden, np.float32, order="C")
        return self._receive(hidden).numpy()

    def _on_all_ranks(self, holds: bool) -> bool:
        if not self._group:
            return holds
        failures = torch.tensor([float(not holds)], device=self.device)
        self._group.allreduce([failures]).wait()
        return not failures.item()

    def _drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.close()
        self.graphs = None

    def release(self) -> None:
        """Free the graphs, the KV and the state. A GPU has no room for two pools."""
        self._drop_graphs()
        for runner in self._runners:
            runner.release()
        cuda.release_memory(self.device)

    def _largest_step(self, max_tokens: int, max_seqs: int) -> None:
        """All chunks reuse one KV block, since attention's memory does not grow with context."""
        self.allocate(1)
        if self._encoder:
            self._encoder.trial()
        count = min(max_tokens, max_seqs)
        tokens = min(max_tokens, count * self._traced_model.max_positions)
        lengths = [(tokens + index) // count for index in range(count)]
        chunks = [
            Chunk([0] * n, 0, [0] * blocks_for(n), _COSTLIEST_SAMPLING, 0, Scoring(0, [0] * n, 20))
            for n in lengths
        ]
        for layers in self._runner.ranges:
            self.step(layers, chunks, self._random_boundary(layers, tokens))

    def _random_boundary(self, layers: Layers, tokens: int) -> dict[str, np.ndarray]:
        """A random boundary for a trial batch, the same on every rank."""
        random = np.random.default_rng(0)
        shapes = self._boundaries[layers].items()
        return {
            name: random.standard_normal((tokens, *shape), np.float32) for name, shape in shapes
        }

    def warm_up(self) -> None:
        """Compile the kernels, and fuse the ranges that can be."""
        count = min(5, self._traced_model.max_positions)
        tokens = np.random.default_rng(0).integers(self._traced_model.config.vocab_size, size=count)
        trial = [Chunk(tokens.tolist(), 0, [0], Sampling(), 0)]
        torch.set_num_threads(1)
        for runner in self._runners:
            runner.allocate(1, 1, 1)
        runner = self._runner
        try_fusing = runner.try_fusing_blocks if self._backend.is_gpu else runner.try_fusing
        with self._backend.compiling():
            self._backend.compile()
            for layers in self._runner.ranges if self._fuses else ():
                boundary = {
                    k: self._receive(v) for k, v in self._random_boundary(layers, count).items()
                }
                try_fusing(layers, self._backend.inputs(trial), boundary)
        # Outside the lock, since here a rank waits for others that may still be waiting for the
        # lock.
        for layers in self._runner.ranges:
            self.step(layers, trial, self._random_boundary(layers, count))

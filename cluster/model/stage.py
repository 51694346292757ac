"""The weights and KV of some layer ranges, and one step over them."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.distributed import ProcessGroup

from cluster.cache_spec import PoolSpec
from cluster.checkpoint.output import OnProgress
from cluster.checkpoint.weights import Weights
from cluster.errors import ConfigError
from cluster.kernels.gpu import cuda
from cluster.messages import BLOCK_TOKENS, Chunk, LogitsEdits, Sample, Sampling, Scoring, blocks_for
from cluster.model.backends.base import BOUNDARY, Array, Boundary, Outputs, Wanted
from cluster.model.heads.base import Head
from cluster.model.heads.registry import HEADS
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.vision import VisionSpec
from cluster.model.image_encoder import ImageEncoder
from cluster.model.kv_transfer import MTP_LAYER, KVPools
from cluster.model.loading.loader import HEAD, VISION, LoadedWeights, Loader
from cluster.model.loading.tensor_plan import tensor_plan
from cluster.model.runner import Runner
from cluster.model.spec import Layers, StageSpec
from cluster.model.steps.eager import EagerStep
from cluster.model.steps.factory import open_device
from cluster.plan.description import check_cuts

if TYPE_CHECKING:
    from cluster.model.loading.weight_cache import WeightCache

# The sampling settings that take the most memory.
_COSTLIEST_SAMPLING = Sampling(
    1.0, top_p=0.5, logprobs=20, logits_edits=LogitsEdits(mask=b"\1", min_p=0.5)
)
_DECODE = Chunk([0], 0, [0], Sampling())


class Stage:
    """Use it from the thread that warmed it up: thread pools are sized for that thread.

    With a `group`, this is one rank of the stage. Every rank must make the same calls in the same
    order, from the constructor on, and every rank gets the same boundary back.
    """

    def __init__(
        self,
        spec: StageSpec,
        on_progress: OnProgress = lambda *_: None,
        group: ProcessGroup | None = None,
        weights: Weights | None = None,
        kept: LoadedWeights | None = None,
        weight_cache: "WeightCache | None" = None,
        traced_model: TracedModel | None = None,
    ) -> None:
        """No kernel or collective runs before `warm_up`, so another stage may serve meanwhile.

        `weights` are read in place of the source's own. `kept` is an earlier stage's
        `loaded_weights`. A `traced_model` must be one that no other stage has used.
        """
        torch.set_num_threads(1)  # A torch thread pool would compete with the kernels' for cores.
        self.spec, folder, ranges = spec, spec.source.folder(), spec.ranges
        self._traced_model = model = traced_model or TracedModel(folder, spec.quantize)
        check_cuts(model.describe(spec.dtype), [cut for layers in ranges for cut in layers])
        backend, compiler = open_device(spec, model.stored_dtype)
        is_unasked = spec.dtype == "auto" and backend.dtype == torch.float16 != model.stored_dtype
        if is_unasked and model.family.overflows_float16:
            raise ConfigError(
                f"this GPU has no bfloat16, and {model.config.model_type} overflows in "
                "float16: use --dtype float32"
            )
        self._backend, self.device, self.dtype = backend, backend.device, backend.dtype
        group = group if group and group.size() > 1 else None
        self._place = rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        plan = tensor_plan(model, ranks, rank)

        backend.expect({s for start, end in ranges for s in plan.shapes[start:end] if s})
        model.place(self.device, self.dtype)
        weights = weights or Weights(spec.source, on_progress)
        loader = Loader(weights, backend, plan, group, kept or {}, on_progress, weight_cache)
        self._heads: dict[Layers, Head] = {  # Only the last range has one.
            layers: HEADS[spec.head](spec, model, backend, weights)
            for layers in ranges
            if layers[1] == len(model.layers)
        }
        modules = {k: v for layers in ranges for k, v in model.modules_of(*layers).items()}
        loader.fill(model, modules, "loading weights")
        vision = VisionSpec.of(folder, model.family) if spec.images else None
        self._encoder = None
        if vision and any(start == 0 for start, _ in ranges):
            self._encoder = ImageEncoder(folder, vision, model, backend, loader)
        self._runner = runner = Runner(model, backend, ranges, plan.shapes)
        self._runners = [runner]
        if weight_cache:
            runner.verdicts = weight_cache.verdicts(spec)
        for head in self._heads.values():
            head.load(loader)
            self._runners += head.runners
        eager = {layers: EagerStep(runner, layers, vision, self._encoder) for layers in ranges}
        self.compiler = compiler(spec, runner, eager, group)

        self.weight_bytes, self._loaded_weights = loader.nbytes, loader.loaded_weights
        specs = [
            s for one in self._runners for layer in one.attention.values() for s in layer.specs
        ]
        self.kv_bytes_per_token = sum(backend.bytes_per_token(s) for s in specs if not s.window)
        self.window_bytes_per_token = sum(backend.bytes_per_token(s) for s in specs if s.window)
        self.state_bytes_per_request = sum(mixer.state_bytes for mixer in runner.mixers)

    def loaded_weights(self, ranges: Sequence[Layers]) -> LoadedWeights:
        """The weights here that a stage with `ranges` would need too."""
        paths = [path for layers in ranges for path in self._traced_model.modules_of(*layers)]
        paths += [HEAD] * any(map(self._runner.is_last, ranges))
        paths += [VISION] * any(start == 0 for start, _ in ranges)
        return {
            key: held for path in paths for key, held in self._loaded_weights.get(path, {}).items()
        }

    def warm_up(self) -> None:
        """Compile the kernels, and fuse the ranges that can be."""
        count = min(5, self._traced_model.max_positions)
        tokens = np.random.default_rng(0).integers(self._traced_model.config.vocab_size, size=count)
        trial, backend = [Chunk(tokens.tolist(), 0, [0], Sampling(), 0)], self._backend
        torch.set_num_threads(1)
        with backend.compiling():  # Pools that are made under it may round less.
            self._runner.allocate(1, 1, 1)
            for layers, eager in self.compiler.eager.items() if self.spec.fuse else ():
                self.compiler.fuse(layers, backend.inputs(trial), eager.random_boundary(count))
        self._runner.verdicts.save()
        for runner in self._runners:
            runner.allocate(1, 1, 1)
        for layers, eager in self.compiler.eager.items():
            self.step(layers, trial, eager.random_boundary(count))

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
        ranges = self.spec.ranges
        self.compiler.capture(sizes, {layers: self._wanted(layers, [_DECODE]) for layers in ranges})
        return {layer for layers in ranges for layer in range(*layers)} - set(memory)

    def release(self) -> None:
        """Free the graphs, the KV and the state. A GPU has no room for two pools."""
        self.compiler.release()
        for runner in self._runners:
            runner.release()
        cuda.release_memory(self.device)

    def kv_pools(self) -> KVPools:
        """Those that `allocate` made last."""
        return KVPools.of(self._runners, *self._place, form=(self._sizes, self._place))

    def blocks_that_fit(
        self, budget_bytes: int, max_tokens: int, max_seqs: int, pools: PoolSpec | None = None
    ) -> int:
        """The KV blocks that fit beside the weights, the state and, on a GPU, the largest step.

        This discards the KV pool, so `allocate` must follow.
        """
        pools = pools or PoolSpec(state_slots=max_seqs)
        free = budget_bytes - self.weight_bytes - pools.state_slots * self.state_bytes_per_request
        self.release()
        # The trial's one-block pool is counted too, which reserves the padding rows' block.
        free -= self.compiler.peak_bytes(partial(self._largest_step, max_tokens, max_seqs))
        sizes = self.kv_bytes_per_token, self.window_bytes_per_token
        longest = max_seqs * self._runner.max_blocks_per_seq
        if not sizes[0] and pools.nbytes(longest * BLOCK_TOKENS, *sizes) <= free:
            return longest  # None of these layers keeps a whole context.
        return max(0, int(pools.tokens_within(free, *sizes)) // BLOCK_TOKENS)

    def step(
        self, layers: Layers, chunks: list[Chunk], boundary: Boundary
    ) -> Boundary | list[Sample]:
        """The next range's input or, from the last range, the head's answer."""
        outputs, head = self.forward(layers, chunks, boundary), self._heads.get(layers)
        return head.answer(chunks, outputs) if head else outputs.boundary

    def forward(self, layers: Layers, chunks: list[Chunk], boundary: Boundary) -> Outputs[Array]:
        """A step without the head's answer, which is all that ranks after the first need run."""
        return self.compiler.steps[layers].run(chunks, boundary, self._wanted(layers, chunks))

    def _wanted(self, layers: Layers, chunks: list[Chunk]) -> Wanted:
        return head.wanted(chunks) if (head := self._heads.get(layers)) else BOUNDARY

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
        for layers, eager in self.compiler.eager.items():
            self.step(layers, chunks, eager.random_boundary(tokens))

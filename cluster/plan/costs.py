"""The memory and the time that a device needs for some layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cluster.cache_spec import CacheSpec, kv_dtype_on_cpu
from cluster.plan.description import LayerDescription, ModelDescription, Packing
from cluster.plan.devices import Device
from cluster.plan.memory import Load, LoadTable, StageLoad
from cluster.plan.splits.split import LayerRange

# A plan's times are for one step of this many requests, each decoding after this many tokens.
STEP_REQUESTS, STEP_CONTEXT = 8, 128
STEP_PROMPT_TOKENS = 8  # In the same step. They skip the head, and so move the best cut.
_SAMPLER_PASSES = 4  # How often the sampler reads a row of float32 logits.
# The fixed cost of one sum across a stage's ranks, and the speed of the path between them.
_REDUCE_S = {True: 30e-6, False: 1.6e-3}
_REDUCE_BYTES_PER_S = 10e9


class Costs:
    def __init__(
        self,
        model: ModelDescription,
        dtype: str,
        state_slots: int = 1,
        requests: float = STEP_REQUESTS,
        context: float = STEP_CONTEXT,
        prompt_tokens: float = STEP_PROMPT_TOKENS,
    ) -> None:
        self._requests, self._context, self._tokens = requests, context, requests + prompt_tokens
        self.model, self._dtype, self._state_slots = model, dtype, state_slots
        self._extra_inputs = np.array([*(layer.extra_inputs for layer in model.layers), 0])
        self._sums: dict[tuple[int, bool], np.ndarray] = {}

    def of_ranges(self, device: Device, ranges: Sequence[LayerRange]) -> StageLoad:
        starts, ends = np.array([(part.start, part.end) for part in ranges]).T
        weights, state, (main, window), compute_s, step_s = self._load(device, starts, ends)
        token_bytes = int(main), int(window)
        return Load(int(weights), int(state), token_bytes, float(compute_s), float(step_s))

    def of_stage(self, device: Device, ranges: Sequence[LayerRange], stage: int) -> StageLoad:
        return self.of_ranges(device, [part for part in ranges if part.stage == stage])

    def of_every_range(self, device: Device) -> LoadTable:
        """Its figures mean nothing unless start < end."""
        cuts = np.arange(len(self.model.layers) + 1)
        return self._load(device, cuts[:, None, None], cuts[None, :, None])

    def bytes_per_parameter(self, device: Device) -> int:
        if device.is_gpu and self._dtype == "auto":
            return 2
        return self.model.bytes_per_parameter

    def _is_as_stored(self, device: Device) -> bool:
        return self._dtype == "auto" and not device.is_gpu

    def _bytes_of(self, device: Device, packed: Packing, parameters: int) -> int:
        size = self.bytes_per_parameter(device)
        return packed.bytes_of(parameters, size, self._is_as_stored(device))

    def _load(self, device: Device, starts: np.ndarray, ends: np.ndarray) -> LoadTable:
        """The last axis lists the ranges that one stage holds."""
        model, speed, link = self.model, device.speed, device.node.link
        sums = self._running_sums(device)
        totals = (sums[:, ends] - sums[:, starts]).sum(-1)
        held, read, multiplied, state_bytes, kv_bytes, window_bytes, kv_read, attention_flops = (
            totals
        )
        first, last = (starts == 0).any(-1), (ends == len(model.layers)).any(-1)
        size, bytes_of = self.bytes_per_parameter(device), partial(self._bytes_of, device)

        head = bytes_of(model.packed_head, model.head_parameters)
        embeds = first | (last & bool(model.mtp))
        embedding = embeds * bytes_of(model.packed_embedding, model.embedding_parameters)
        tied = (embeds & last) * bytes_of(model.packed_tied, model.tied_parameters)
        # Reading and arithmetic overlap, so the slower of the two sets the time.
        compute_s = np.maximum(
            (read + last * head) / speed.bytes_per_s,
            (self._tokens * multiplied + self._requests * last * model.head_parameters)
            * (2 / speed.flops),
        )
        compute_s += np.maximum(kv_read / speed.bytes_per_s, attention_flops / speed.flops)
        row_bytes = first * size * model.hidden_size
        row_bytes = row_bytes + last * 4 * _SAMPLER_PASSES * model.vocab_size
        compute_s += self._requests * row_bytes / speed.bytes_per_s

        value_bytes = self._tokens * (size if device.is_gpu else 4)
        activations = model.hidden_size * value_bytes
        if device.ranks > 1:
            reduce_s = _REDUCE_S[device.is_gpu] + 2 * activations / _REDUCE_BYTES_PER_S
            compute_s += 2 * reduce_s * (ends - starts).sum(-1)
        # Each end of a hop pays for its own link. Token ids, in and out, weigh next to nothing.
        hops = (starts > 0).sum(-1) + (ends < len(model.layers)).sum(-1)
        extras = (self._extra_inputs[starts] + self._extra_inputs[ends]).sum(-1) * value_bytes
        link_s = (
            starts.shape[-1] * link.latency_s + (hops * activations + extras) / link.bytes_per_s
        )
        fixed_bytes = held + last * head + embedding - tied + self._state_slots * state_bytes
        if encoder := model.encoder:
            own_size = encoder.bytes_per_parameter if self._is_as_stored(device) else size
            fixed_bytes += first * encoder.parameters * own_size
        fixed_bytes += first * (0 if device.is_gpu else model.draft_bytes / device.ranks)
        sizes = fixed_bytes, self._state_slots * state_bytes, kv_bytes, window_bytes
        fixed, state, main, window = (size.astype(np.int64) for size in sizes)
        return Load(fixed, state, (main, window), compute_s, compute_s + link_s)

    def _running_sums(self, device: Device) -> np.ndarray:
        key = device.ranks, device.is_gpu
        if key not in self._sums:
            rows = [self._row(device, layer) for layer in self.model.layers_of_a_rank(device.ranks)]
            table = np.array(rows, np.float64)
            if self.model.mtp:  # It goes wherever the last layer does.
                table[-1] += self._row(device, self.model.mtp)
            self._sums[key] = np.pad(table.cumsum(0).T, ((0, 0), (1, 0)))
        return self._sums[key]

    def _row(self, device: Device, layer: LayerDescription) -> tuple[float, ...]:
        # A step reads the experts that any of its tokens chose. A token multiplies by its own.
        unchosen, size = 1 - layer.chosen_share, self.bytes_per_parameter(device)
        held = self._bytes_of(device, layer.packed, layer.parameters)
        experts = self._bytes_of(device, layer.packed_experts, layer.expert_parameters)
        read = held - experts * unchosen**self._tokens
        multiplied = layer.parameters - layer.expert_parameters * unchosen

        def token_bytes(cache: CacheSpec) -> int:
            asked = self.model.kv_dtype
            if device.is_gpu:
                return cache.bytes_per_token(asked, size)
            return cache.bytes_per_token(kv_dtype_on_cpu(asked, self.model.activations), 4)

        def seen(limit: int) -> float:
            return self._requests * min(self._context, limit or self._context)

        kv_read, flops = 2 * self._requests * layer.state_bytes, 0.0
        kv_read += sum(seen(cache.window) * token_bytes(cache) for cache in layer.extra_caches)
        if shape := layer.attention:
            keys = seen(shape.window or shape.selected)
            kv_read += keys * token_bytes(CacheSpec.of(shape))
            flops = 2 * keys * shape.heads * (shape.head_size + shape.value_size)
        main = sum(token_bytes(cache) for cache in layer.caches if not cache.window)
        window = sum(token_bytes(cache) for cache in layer.caches if cache.window)
        return held, read, multiplied, layer.state_bytes, main, window, kv_read, flops

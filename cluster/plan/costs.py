"""The memory and the time that a device needs for some layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cluster.plan.description import ModelDescription
from cluster.plan.devices import Device
from cluster.plan.split import LayerRange

# Times are for one step of this many requests, each decoding after this many tokens.
STEP_REQUESTS, STEP_CONTEXT = 8, 128
_SAMPLER_PASSES = 4  # Over a row of float32 logits.
# The fixed cost of one sum across a stage's ranks, and the speed of the path between them.
_REDUCE_S = {True: 30e-6, False: 1.6e-3}
_REDUCE_BYTES_PER_S = 10e9


class Load(NamedTuple):
    """One rank's burden. Each field is a number, or an array of them."""

    weight_bytes: Any
    kv_bytes_per_token: Any
    compute_s: Any
    link_s: Any

    @property
    def step_s(self) -> Any:
        return self.compute_s + self.link_s


class Costs:
    def __init__(self, model: ModelDescription, dtype: str) -> None:
        self.model, self._dtype = model, dtype
        self._sums: dict[tuple[int, bool], np.ndarray] = {}

    def of_ranges(self, device: Device, ranges: Sequence[LayerRange]) -> Load:
        starts, ends = np.array([(part.start, part.end) for part in ranges]).T
        return Load(*(value.item() for value in self._load(device, starts, ends)))

    def of_every_range(self, device: Device) -> Load:
        """Arrays indexed by start, then end. They mean nothing unless start < end."""
        cuts = np.arange(len(self.model.layers) + 1)
        return self._load(device, cuts[:, None, None], cuts[None, :, None])

    def bytes_per_parameter(self, device: Device) -> int:
        if device.is_gpu and self._dtype == "auto":
            return 2
        return self.model.bytes_per_parameter

    def _load(self, device: Device, starts: np.ndarray, ends: np.ndarray) -> Load:
        """The last axis lists the ranges that one stage holds."""
        model, speed, link = self.model, device.speed, device.node.link
        sums = self._running_sums(device)
        parameters, kv_bytes, kv_read, attention_flops = (sums[:, ends] - sums[:, starts]).sum(-1)
        first, last = (starts == 0).any(-1), (ends == len(model.layers)).any(-1)
        size = self.bytes_per_parameter(device)

        multiplied = parameters + last * model.head_parameters
        held = multiplied + first * model.embedding_parameters
        held = held - (first & last) * model.tied_parameters
        # Reading and arithmetic overlap, so the slower of the two sets the time.
        compute_s = multiplied * max(size / speed.bytes_per_s, 2 * STEP_REQUESTS / speed.flops)
        compute_s += np.maximum(kv_read / speed.bytes_per_s, attention_flops / speed.flops)
        row_bytes = first * size * model.hidden_size + last * 4 * _SAMPLER_PASSES * model.vocab_size
        compute_s += STEP_REQUESTS * row_bytes / speed.bytes_per_s

        activations = STEP_REQUESTS * model.hidden_size * (size if device.is_gpu else 4)
        if device.ranks > 1:
            reduce_s = _REDUCE_S[device.is_gpu] + 2 * activations / _REDUCE_BYTES_PER_S
            compute_s += 2 * reduce_s * (ends - starts).sum(-1)
        # Each end of a hop pays for its own link. Token ids, in and out, weigh next to nothing.
        hops = (starts > 0).sum(-1) + (ends < len(model.layers)).sum(-1)
        link_s = starts.shape[-1] * link.latency_s + hops * activations / link.bytes_per_s
        return Load((held * size).astype(np.int64), kv_bytes.astype(np.int64), compute_s, link_s)

    def _running_sums(self, device: Device) -> np.ndarray:
        key = device.ranks, device.is_gpu
        if key not in self._sums:
            rows = [(0, 0, 0, 0)]
            for layer in self.model.layers_of_a_rank(device.ranks):
                shape = layer.attention
                kv_bytes = shape.kv_bytes_per_token
                if device.is_gpu:
                    kv_bytes = (
                        2 * shape.kv_heads * shape.head_size * self.bytes_per_parameter(device)
                    )
                seen = STEP_REQUESTS * min(STEP_CONTEXT, shape.window or STEP_CONTEXT)
                flops = 4 * seen * shape.heads * shape.head_size
                rows.append((layer.parameters, kv_bytes, seen * kv_bytes, flops))
            self._sums[key] = np.array(rows, np.float64).cumsum(0).T
        return self._sums[key]

"""Modules that carry a state from token to token: short convolutions, SSMs, linear attention.

Their Transformers code cannot handle packed requests, so each request is a row of the batch axis.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from cluster.errors import ModelError
from cluster.kernels.cpu.base.memory import lazy_zeros
from cluster.kernels.gpu import cuda
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.messages import Chunk
from cluster.model.layers.linear import LayerOutput

# By kind and index. The first axis is the request.
States = dict[tuple[str, int], torch.Tensor]

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_KINDS = ("conv", "recurrent")
_MAX_STATES = 4  # Per kind, in one module.
_SCAN_TOKENS = 256


def find_mixers(layer: nn.Module) -> list["Mixer"]:
    """Find the recurrent modules. If this misses one, the trace rejects it for mixing tokens."""
    return [
        Mixer(module, argument)
        for module in layer.modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
        for argument in _CACHE_ARGUMENTS
        if argument in inspect.signature(module.forward).parameters
    ]


class _StepByStep(Cache):
    """Mamba-1's scan starts from zero, except for the tokens whose states are to be kept."""

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return _SCAN_TOKENS


class MixerTrace(NamedTuple):
    states: tuple[tuple[tuple[str, int], tuple[int, ...], str], ...] = ()  # Key, shape and dtype.
    rest: tuple[None, ...] | None = None  # What follows the output, in a tuple.


class Mixer:
    def __init__(self, module: Any, cache_argument: str) -> None:
        self.module, self.own_forward = module, module.forward
        self._cache_argument = cache_argument
        self._cache_class = _StepByStep if hasattr(module, "dt_proj") else Cache
        # A module that embeds n-grams keeps the last token ids too. Before the first, they are EOS.
        self._first_id = getattr(getattr(module, "ple_embedding", None), "eos_token_id", None)
        self.trace = MixerTrace()
        self.slots: States = {}

    @property
    def state_bytes(self) -> int:
        """For one request."""
        return sum(
            max(4, getattr(torch, dtype).itemsize) * math.prod(shape)
            for _, shape, dtype in self.trace.states
        )

    def input_of(
        self, hidden_states: torch.Tensor, *args: torch.Tensor, **_: object
    ) -> torch.Tensor:
        """The `hidden` of the methods below. Token ids, if the module reads them, are a column."""
        if self._first_id is None:
            return hidden_states
        return torch.cat([hidden_states.float(), args[0][..., None]], -1)

    def learn(self, hidden: torch.Tensor, output: LayerOutput) -> None:
        """Find the state's shapes. `output` is the module's own output for `hidden`."""
        self.trace = MixerTrace(
            rest=(None,) * (len(output) - 1) if isinstance(output, tuple) else None
        )
        states = tuple(
            (key, tuple(state.shape[1:]), str(state.dtype).removeprefix("torch."))
            for key, state in self._advance(hidden[:, :2], {})[1].items()
        )
        self.trace = self.trace._replace(states=states)

    def check(self, hidden: torch.Tensor, whole: torch.Tensor) -> None:
        """Check that running in chunks and single tokens matches running the whole sequence."""
        self.allocate(1, hidden.dtype, hidden.device)
        parts = [
            self._run_same_length(hidden[:, start:end], [Chunk([], start, [], None, 0)])
            for start, end in ((0, 3), (3, 4), (4, None))
        ]
        self.slots = {}
        if not (torch.cat(parts, 1) - whole).abs().max() <= 1e-3 * whole.abs().max():
            name = type(self.module).__name__
            raise ModelError(f"{name} cannot continue a prompt from its saved state")

    def allocate(self, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.slots = {}  # Free the old one first.
        for key, shape, traced in self.trace.states:
            # Recurrent state is a long sum, so it needs float32.
            precision = dtype if key[0] == "conv" else torch.float32
            precision = precision if "float" in traced else getattr(torch, traced)
            if not (slots and device.type == "cpu" and precision == torch.float32):
                self.slots[key] = torch.empty(slots, *shape, dtype=precision, device=device)
                continue
            # A CPU's kernels want the channels last. The shape stays, as other devices know it.
            pool = torch.from_numpy(lazy_zeros((slots, *shape)))
            is_swapped = len(shape) > 1 and (key[0] == "conv" or hasattr(self.module, "D"))
            self.slots[key] = pool.view(pool.mT.shape).mT if is_swapped else pool

    def run(self, chunks: Sequence[Chunk], hidden: torch.Tensor) -> LayerOutput:
        """`hidden` is [1, tokens, size]. Chunks of one length, such as decodes, share a call."""
        lengths = [len(chunk.token_ids) for chunk in chunks]
        starts, out = list(accumulate(lengths, initial=0)), dict[int, torch.Tensor]()
        # A draft token's chunk reads the state that an earlier one in the batch leaves.
        calls, turns = defaultdict[tuple[int, int], list[int]](list), dict[int | None, int]()
        for index, chunk in enumerate(chunks):
            turn = turns[chunk.slot] = (
                0 if chunk.from_slot is None else turns.get(chunk.from_slot, -1) + 1
            )
            calls[turn, lengths[index]].append(index)
        for _, together in sorted(calls.items()):
            rows = torch.cat([hidden[:, starts[i] : starts[i + 1]] for i in together])
            outputs = self._run_same_length(rows, [chunks[i] for i in together])
            out.update(zip(together, outputs, strict=True))
        return self.as_output(torch.cat([out[index] for index in range(len(chunks))])[None])

    def decode(self, layout: DeviceLayout, hidden: torch.Tensor) -> LayerOutput:
        """One token for each request, with nothing read on the host, as a CUDA graph needs."""
        places = layout.read_slots, layout.state_slots, layout.positions
        output = self._continue(hidden.transpose(0, 1), *places)
        return self.as_output(output.transpose(0, 1))

    def as_output(self, hidden: torch.Tensor) -> LayerOutput:
        return hidden if self.trace.rest is None else (hidden, *self.trace.rest)

    def _run_same_length(self, rows: torch.Tensor, chunks: list[Chunk]) -> torch.Tensor:
        if any(chunk.slot is None for chunk in chunks):
            raise ValueError("this model has recurrent state, so each chunk needs a state slot")
        places = torch.tensor([[c.read_slot, c.slot, c.start] for c in chunks]).T.contiguous()
        places, scan = cuda.upload(places, rows.device), getattr(self.module, "chunk_size", 0)
        if rows.shape[1] == 1 or not (scan or self._cache_class is _StepByStep):
            return self._continue(rows, *places)
        # Mamba's scans hold a state, or a square of a whole chunk, for each token. For a full batch
        # at once, that would take the memory that KV needs.
        step, outputs = max(scan, _SCAN_TOKENS), list[torch.Tensor]()
        for row, (read, slot, start) in zip(rows.split(1), places.split(1, 1), strict=True):
            for i, piece in enumerate(row.split(step, 1)):
                outputs.append(self._continue(piece, slot if i else read, slot, start + i * step))
        return torch.cat(outputs, 1).view(*rows.shape[:2], -1)

    def _continue(
        self, rows: torch.Tensor, read: torch.Tensor, slots: torch.Tensor, starts: torch.Tensor
    ) -> torch.Tensor:
        """Advance the states in `read` into `slots`. A row that starts at 0 starts from zeros."""
        is_new = starts == 0
        before = {
            key: pool[read]
            .contiguous()
            .masked_fill_(
                is_new.view(-1, *[1] * (pool.dim() - 1)),
                0 if pool.is_floating_point() else self._first_id or 0,
            )
            for key, pool in self.slots.items()
        }
        output, after = self._advance(rows, before)
        for key, pool in self.slots.items():
            pool.index_copy_(0, slots, after[key].to(pool.dtype))
        return output

    def _advance(self, rows: torch.Tensor, states: States) -> tuple[torch.Tensor, States]:
        layer = LinearAttentionLayer(number_of_states=_MAX_STATES)
        for (kind, index), state in states.items():
            getattr(layer, f"{kind}_states")[index] = state
            getattr(layer, f"is_{kind}_states_initialized")[index] = True
            if kind == "conv":
                layer.conv_kernel_size[index] = state.shape[-1]
        layer.has_previous_state = dict.fromkeys(range(_MAX_STATES), bool(states))
        cache = self._cache_class(layers=[layer] * (self.module.layer_idx + 1))
        inputs = [rows]
        if self._first_id is not None:
            inputs = [rows[..., :-1].to(self.module.conv1d.weight.dtype), rows[..., -1].long()]
        output = self.own_forward(*inputs, **{self._cache_argument: cache})
        return output if self.trace.rest is None else output[0], {
            (kind, index): state
            for kind in _KINDS
            for index, state in getattr(layer, f"{kind}_states").items()
            if state is not None
        }

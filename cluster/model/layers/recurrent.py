"""Modules that carry a state from token to token: short convolutions, SSMs, linear attention.

Their Transformers code cannot handle packed requests, so each request is a row of the batch axis.
"""

import inspect
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from cluster.errors import ModelError
from cluster.kernels.gpu import cuda
from cluster.messages import Chunk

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


class Mixer:
    def __init__(self, module: Any, cache_argument: str) -> None:
        self.module, self.own_forward = module, module.forward
        self._cache_argument = cache_argument
        self._shapes: dict[tuple[str, int], torch.Size] = {}
        self._pool: States = {}
        self._rest: tuple[None, ...] | None = None  # What follows the output, in a tuple.

    @property
    def state_bytes(self) -> int:
        """For one request."""
        return sum(4 * math.prod(shape) for shape in self._shapes.values())

    def learn(self, hidden: torch.Tensor, output: Any) -> None:
        """Find the state's shapes. `output` is the module's own output for `hidden`."""
        self._rest = (None,) * (len(output) - 1) if isinstance(output, tuple) else None
        states = self._advance(hidden[:, :2], {})[1]
        self._shapes = {key: state.shape[1:] for key, state in states.items()}

    def learn_from(self, same_kind: "Mixer") -> None:
        self._rest, self._shapes = same_kind._rest, same_kind._shapes

    def check(self, hidden: torch.Tensor, whole: torch.Tensor) -> None:
        """Check that running in chunks and single tokens matches running the whole sequence."""
        self.allocate(1, hidden.dtype, hidden.device)
        parts = [
            self._run_same_length(hidden[:, start:end], [Chunk([], start, [], None, 0)])
            for start, end in ((0, 3), (3, 4), (4, None))
        ]
        self._pool = {}
        if not (torch.cat(parts, 1) - whole).abs().max() <= 1e-3 * whole.abs().max():
            name = type(self.module).__name__
            raise ModelError(f"{name} cannot continue a prompt from its saved state")

    def allocate(self, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self._pool = {}  # Free the old one first.
        for key, shape in self._shapes.items():
            # Recurrent state is a long sum, so it needs float32.
            precision = dtype if key[0] == "conv" else torch.float32
            self._pool[key] = torch.empty(slots, *shape, dtype=precision, device=device)

    @property
    def pools(self) -> list[torch.Tensor]:
        """Every state, with a row for each slot."""
        return list(self._pool.values())

    def run(self, chunks: Sequence[Chunk], hidden: torch.Tensor) -> Any:
        """`hidden` is [1, tokens, size]. Chunks of one length, such as decodes, share a call."""
        lengths = [len(chunk.token_ids) for chunk in chunks]
        starts, out = list(accumulate(lengths, initial=0)), dict[int, torch.Tensor]()
        for length in dict.fromkeys(lengths):
            same_length = [
                index for index, chunk_length in enumerate(lengths) if chunk_length == length
            ]
            rows = torch.cat([hidden[:, starts[i] : starts[i + 1]] for i in same_length])
            out.update(
                zip(
                    same_length,
                    self._run_same_length(rows, [chunks[i] for i in same_length]),
                    strict=True,
                )
            )
        return self.as_output(torch.cat([out[index] for index in range(len(chunks))])[None])

    def decode(self, slots: torch.Tensor, positions: torch.Tensor, hidden: torch.Tensor) -> Any:
        """One token for each request, with nothing read on the host, as a CUDA graph needs."""
        output = self._continue(hidden.transpose(0, 1), slots, positions)
        return self.as_output(output.transpose(0, 1))

    def as_output(self, hidden: torch.Tensor) -> Any:
        return hidden if self._rest is None else (hidden, *self._rest)

    def _run_same_length(self, rows: torch.Tensor, chunks: list[Chunk]) -> torch.Tensor:
        if any(chunk.slot is None for chunk in chunks):
            raise ValueError("this model has recurrent state, so each chunk needs a state slot")
        places = torch.tensor([[chunk.slot, chunk.start] for chunk in chunks]).T.contiguous()
        slots, starts = cuda.upload(places, rows.device)
        if rows.shape[1] == 1 or not hasattr(self.module, "chunk_size"):
            return self._continue(rows, slots, starts)
        # Mamba-2's scan pads every request to a whole chunk, and holds a square of that size for
        # each head. For a full batch at once, that would take the memory that KV needs.
        step, outputs = max(self.module.chunk_size, _SCAN_TOKENS), list[torch.Tensor]()
        for row, slot, start in zip(rows.split(1), slots.split(1), starts.split(1), strict=True):
            pieces = enumerate(row.split(step, 1))
            outputs += (self._continue(piece, slot, start + i * step) for i, piece in pieces)
        return torch.cat(outputs, 1).view(*rows.shape[:2], -1)

    def _continue(
        self, rows: torch.Tensor, slots: torch.Tensor, starts: torch.Tensor
    ) -> torch.Tensor:
        """Advance the states in `slots`. One whose row starts at position 0 is cleared first."""
        is_new = starts == 0
        before = {
            key: pool[slots].masked_fill_(is_new.view(-1, *[1] * (pool.dim() - 1)), 0)
            for key, pool in self._pool.items()
        }
        output, after = self._advance(rows, before)
        for key, pool in self._pool.items():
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
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        output = self.own_forward(rows, **{self._cache_argument: cache})
        return output if self._rest is None else output[0], {
            (kind, index): state
            for kind in _KINDS
            for index, state in getattr(layer, f"{kind}_states").items()
            if state is not None
        }

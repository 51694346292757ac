"""What each layer keeps of the tokens that it has seen, and the sizes of the pools that hold it.

There are three pools, each with its own ids. The main pool's blocks last as long as their request.
The window pool's are freed once attention has passed them. State slots hold recurrent state.
"""

from typing import Literal, NamedTuple, TypeVar

import numpy as np

from cluster.messages import BLOCK_TOKENS, AttentionShape, blocks_for

_SCALE_BYTES = 4  # A row of integers has a float32 scale.
Size = TypeVar("Size", int, np.ndarray)  # The planner sizes many ranges of layers at once.


def kv_dtype_on_cpu(asked: str, activations: str) -> str:
    """Where products round their inputs, attention is done in 16-bit integers."""
    return "int16" if asked == "auto" and activations != "exact" else asked


class CacheSpec(NamedTuple):
    """One of a layer's caches. It has a row of `width` values for each head and `stride` tokens.

    kv: a row for the key and one for the value. latent: one row that is both.
    index: the keys by which sparse attention selects. pending: rows that are yet to be pooled.
    """

    kind: Literal["kv", "latent", "index", "pending"]
    heads: int
    width: int
    window: int = 0  # With one, it is in the window pool.
    is_chunked: bool = False
    stride: int = 1

    @classmethod
    def of(cls, shape: AttentionShape) -> "CacheSpec":
        sizes = shape.kv_heads, shape.head_size, shape.window, shape.is_chunked
        return cls("latent" if shape.latent else "kv", *sizes)

    @property
    def rows_per_block(self) -> int:
        return -(-BLOCK_TOKENS // self.stride)

    def dtype(self, kv_dtype: str) -> str:
        """`auto` is the activations' own. An index in 8 bits would pick other keys."""
        if self.kind == "pending":
            return "auto"
        return "bfloat16" if self.kind == "index" and kv_dtype == "int8" else kv_dtype

    def bytes_per_token(self, kv_dtype: str, activation_bytes: int) -> int:
        dtype, rows = self.dtype(kv_dtype), 2 if self.kind == "kv" else 1
        size = {"auto": activation_bytes, "bfloat16": 2, "int16": 2, "int8": 1}[dtype]
        nbytes = rows * (self.width * size + _SCALE_BYTES * dtype.startswith("int"))
        return -(-self.heads * nbytes * self.rows_per_block // BLOCK_TOKENS)


class PoolSpec(NamedTuple):
    """How the other two pools follow from the main pool's size. Sizes are whole blocks.

    Beside a main pool of `base_tokens`, which holds one request, the window pool has
    `least_window_tokens`. Beyond that the two grow together, since a short request needs as much
    of one as of the other.
    """

    window: int = 0  # The longest of any layer, or 0 if there is no window pool.
    is_chunked: bool = False  # Whether every one of those is a chunk of that length.
    base_tokens: int = 0
    least_window_tokens: int = 0
    most_window_tokens: int = 0
    state_slots: int = 0

    def first_needed(self, position: int) -> int:
        """The earliest token in the window pool that `position`, or any after it, attends to."""
        if self.is_chunked:
            return position - position % self.window
        return max(0, position + 1 - self.window)

    def window_tokens(self, tokens: int) -> int:
        grown = self.least_window_tokens + max(0, tokens - self.base_tokens)
        return min(tokens, grown, self.most_window_tokens)

    def window_blocks(self, blocks: int) -> int:
        return blocks_for(self.window_tokens(blocks * BLOCK_TOKENS))

    def sizes(self, blocks: int) -> tuple[int, int, int]:
        """Of the main pool, the window pool and the states."""
        return blocks, self.window_blocks(blocks), self.state_slots

    def nbytes(self, tokens: int, main_bytes: Size, window_bytes: Size) -> Size:
        """Of both pools, given a token's bytes in each."""
        return tokens * main_bytes + self.window_tokens(tokens) * window_bytes

    def tokens_within(self, room: Size | int, main_bytes: Size, window_bytes: Size) -> Size:
        """The inverse of `nbytes`. Below zero, `room` is too."""
        main, both = np.maximum(main_bytes, 1), np.maximum(main_bytes + window_bytes, 1)
        left = room - self.least_window_tokens * window_bytes
        growing = np.minimum(left // main, (left + self.base_tokens * window_bytes) // both)
        beside_most = (room - self.most_window_tokens * window_bytes) // main
        return np.maximum(np.maximum(room // both, growing), beside_most)

"""The interface between a stage and its device. The code above it is device-independent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from cluster.cache_spec import CacheSpec
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.kernels.pages import Pages, Tables
from cluster.messages import AttentionShape, BatchLayout, Chunk, Sample, Sampling
from cluster.quantization import Piece, Scheme

Product = Callable[[torch.Tensor], torch.Tensor]
Array = np.ndarray | torch.Tensor  # A step may return either, and must accept both.
Layout = BatchLayout | DeviceLayout  # Each backend's attention reads its own.
Boundary = Mapping[str, Array]  # The tensors between two ranges.
_Array = TypeVar("_Array", bound=Array, covariant=True)
_Piece = TypeVar("_Piece", torch.Tensor, Piece, contravariant=True)


class Inputs(NamedTuple):
    """A batch on the device, with the chunks' tokens concatenated."""

    token_ids: torch.Tensor
    positions: torch.Tensor  # RoPE's, which are the tokens' own except after an image with M-RoPE.
    sampled_rows: torch.Tensor
    layout: Layout
    chunks: Sequence[Chunk] = ()  # Empty in a CUDA graph, where only `layout` describes the batch.
    window_layout: Layout | None = (
        None  # For the window pool, unless that uses the main pool's ids.
    )
    images: Any = None  # A `BatchImages`, if any chunk has an image's rows.

    def layout_in(self, window: int) -> Layout:
        """For a cache with this window, or with none."""
        return self.window_layout if window and self.window_layout else self.layout


class Wanted(NamedTuple):
    """Which `Outputs` a step is to give. With none, it need only store the batch's KV."""

    hidden: bool = False
    logits: bool = False
    logits_of: bool = False


BOUNDARY = Wanted(hidden=True)  # What is wanted of every range but the last.


class Outputs(NamedTuple, Generic[_Array]):
    boundary: Mapping[str, _Array]  # After the range's last layer, with a row for each token.
    logits: _Array | None = None  # Of `sampled_rows`.
    logits_of: Callable[[list[int]], _Array] | None = None  # Runs the LM head on any rows.

    @property
    def hidden(self) -> _Array:
        return self.boundary["hidden"]

    @property
    def sampled(self) -> _Array:
        """`logits`, where they were wanted."""
        assert self.logits is not None
        return self.logits


class Matrix(Protocol[_Piece]):
    """The weight of a linear layer or an embedding, `[columns, depth]`.

    A quantized piece starts at a multiple of 32 columns and at a group boundary.
    """

    nbytes: int

    def write(self, piece: _Piece, column: int = 0, depth: int = 0) -> None: ...

    def lookup(self, ids: torch.Tensor) -> torch.Tensor: ...


class Reordered(NamedTuple):
    """A matrix whose groups are contiguous only after its input is permuted (act-order)."""

    matrix: Matrix[Piece]
    inputs: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes + self.inputs.nbytes

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return self.matrix.lookup(ids)[..., self.inputs.argsort()]


@dataclass(frozen=True)
class ReorderedProduct:
    product: Product
    inputs: torch.Tensor  # An index past the last column stands for zero.

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.product(torch.nn.functional.pad(x, (0, 1)).index_select(-1, self.inputs))


Weight = Matrix[torch.Tensor] | Matrix[Piece] | Reordered


class Experts(Protocol):
    """One matrix of every expert of a layer. A pair is a token and one of its chosen experts."""

    @property
    def nbytes(self) -> int: ...

    def route(self, choices: torch.Tensor) -> Any:
        """Group the pairs by expert. `choices` is [tokens, chosen]."""

    def multiply(self, x: torch.Tensor, routes: Any) -> torch.Tensor:
        """A row for each pair, token by token. `x` has a row for each token, or for each pair."""

    def combine(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Each token's weighted sum of its pairs' rows."""


class Grouped(Protocol):
    """A matrix for each group of a row's values: [tokens, groups, depth] to columns."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, x: torch.Tensor) -> torch.Tensor: ...


class KVCache(Protocol):
    """One layer's keys and values."""

    shape: AttentionShape

    def gather(self, blocks: list[int]) -> list[torch.Tensor]:
        """Keys and values in floats, as [tokens, heads, head size]."""

    def read(self, blocks: list[int], heads: slice) -> torch.Tensor: ...

    def write(self, blocks: list[int], heads: slice, contents: torch.Tensor) -> None: ...


class Backend(Protocol):
    """Its methods take only the matrices, caches and layouts that it made."""

    device: torch.device
    dtype: torch.dtype  # The dtype of activations.
    kv_dtype: str
    threads: int

    def expect(self, shapes: Iterable[AttentionShape]) -> None:
        """Begin to compile what caches of these shapes need, and return at once."""

    def matrix(self, columns: int, depth: int, stored: torch.dtype) -> Matrix[torch.Tensor]: ...

    def quantized_matrix(self, columns: int, depth: int, scheme: Scheme) -> Matrix[Piece]: ...

    def parameter(self, stored: torch.Tensor) -> torch.Tensor:
        """Convert a parameter that is not a matrix to the activations' device and dtype."""

    def product(self, matrix: Weight, bias: torch.Tensor | None) -> Product: ...

    def grouped(self, matrices: Iterable[Weight]) -> Grouped:
        """`matrices` are of one shape, and none is `Reordered`."""

    def experts(
        self, matrices: Iterable[Weight], count: int, biases: torch.Tensor | None
    ) -> Experts:
        """`matrices` loads each expert as it is asked for, so that they need not be held twice."""

    def cache(
        self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None
    ) -> KVCache:
        """`sinks` has a score for each head, which enters every softmax."""

    def bytes_per_token(self, spec: CacheSpec) -> int: ...

    def tables(self, layout: Layout) -> Tables: ...

    def index_scores(
        self,
        query: torch.Tensor,
        weights: torch.Tensor,
        keys: Pages,
        tables: Tables,
        counts: torch.Tensor,
    ) -> torch.Tensor:
        """For each token and its first `counts` keys, the sum over heads of weight * relu(q . k).

        The result is float32 [tokens, keys in the longest context], and otherwise minus infinity.
        """

    def attend(
        self, cache: KVCache, layout: Layout, *query_key_value: torch.Tensor
    ) -> torch.Tensor: ...

    def compiling(self) -> AbstractContextManager[None]:
        """Prepare this thread for steps. Trials run under it."""

    def inputs(self, chunks: list[Chunk]) -> Inputs: ...

    def sample(self, logits: Array, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
        """One sample for each row, with its settings and position."""

    def score(self, logits: Array, wanted: list[tuple[int, int]]) -> list[Sample]:
        """For each row and its (token, n), the logprobs of that token and the top n."""


def sampled_rows(chunks: Sequence[Chunk]) -> list[int]:
    """The rows of a batch whose next tokens are wanted."""
    ends = accumulate(len(chunk.token_ids) for chunk in chunks)
    return [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampling]


def cache_dtype(backend: Backend, spec: CacheSpec) -> torch.dtype:
    return getattr(torch, spec.dtype(backend.kv_dtype), backend.dtype)


def product_of(backend: Backend, matrix: Weight, bias: torch.Tensor | None) -> Product:
    if not isinstance(matrix, Reordered):
        return backend.product(matrix, bias)
    return ReorderedProduct(backend.product(matrix.matrix, bias), matrix.inputs)

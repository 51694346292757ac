"""The interface between a stage and its device. The code above it is device-independent."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from cluster.messages import AttentionShape, Chunk, Sample, Sampling
from cluster.quantization import QuantizedWeight, Scheme

if TYPE_CHECKING:
    from cluster.model.backends.cpu_fusion import FusedLayers

Product = Callable[[torch.Tensor], torch.Tensor]


class Inputs(NamedTuple):
    """A batch on the device, with the chunks' tokens concatenated."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    sampled_rows: torch.Tensor
    layout: Any  # In the form that the backend's attention reads.
    chunks: Sequence[Chunk] = ()  # For recurrent modules, which never run in a CUDA graph.


class Matrix(Protocol):
    """The weight of a linear layer or an embedding, `[columns, depth]`."""

    nbytes: int

    def write(self, piece: torch.Tensor, column: int = 0, depth: int = 0) -> None: ...

    def lookup(self, ids: torch.Tensor) -> torch.Tensor: ...


class QuantizedMatrix(Protocol):
    """A quantized `Matrix`. A piece starts at a multiple of 32 columns and at a group boundary."""

    nbytes: int

    def write(self, piece: QuantizedWeight, column: int = 0, depth: int = 0) -> None: ...

    def lookup(self, ids: torch.Tensor) -> torch.Tensor: ...


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype  # The dtype of activations and KV.
    threads: int
    is_gpu: bool  # If so, steps use CUDA graphs, and activations count against the memory budget.

    def matrix(self, columns: int, depth: int, stored: torch.dtype) -> Matrix: ...

    def quantized_matrix(self, columns: int, depth: int, scheme: Scheme) -> QuantizedMatrix: ...

    def parameter(self, stored: torch.Tensor) -> torch.Tensor:
        """Convert a parameter that is not a matrix to the activations' device and dtype."""

    def product(self, matrix: Any, bias: torch.Tensor | None) -> Product: ...

    def cache(self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None) -> Any:
        """One layer's KV pool. `sinks` has a score for each head, which enters every softmax."""

    def kv_bytes_per_token(self, shape: AttentionShape) -> int: ...

    def attend(self, cache: Any, layout: Any, *query_key_value: torch.Tensor) -> torch.Tensor: ...

    def compiling(self) -> AbstractContextManager[Any]:
        """A lock against processes compiling the same kernels. Wait for no process under it."""

    def compile(self) -> None:
        """Prepare this thread, and the kernels that do not depend on the model."""

    def fuse(self, layers: list[Any], caches: list[Any]) -> "FusedLayers | None":
        """A fused version of `layers`, if any. The caller must check that the two agree."""

    def inputs(self, chunks: list[Chunk]) -> Inputs: ...

    def export(self, tensor: torch.Tensor) -> Any:
        """Convert `tensor` to the type in which it leaves the stage."""

    def sample(self, logits: Any, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
        """One sample for each exported row, with its settings and position."""

    def score(self, logits: Any, wanted: list[tuple[int, int]]) -> list[Sample]:
        """For each exported row and its (token, n), the logprobs of that token and the top n."""

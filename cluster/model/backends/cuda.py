"""A stage on a GPU: 16-bit arithmetic and Triton kernels."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from cluster.cache_spec import CacheSpec
from cluster.errors import ConfigError
from cluster.kernels.gpu import cuda
from cluster.kernels.gpu.layout import DeviceLayout, PackedLayout
from cluster.kernels.gpu.matmul import DeviceMatrix
from cluster.kernels.pages import Tables
from cluster.messages import AttentionShape, Chunk, Sample, Sampling, in_window_pool
from cluster.model.backends import cuda_sampler
from cluster.model.backends.base import (
    Array,
    Inputs,
    KVCache,
    Layout,
    Product,
    Reordered,
    Weight,
    cache_dtype,
)
from cluster.quantization import Scheme

try:
    from cluster.kernels.gpu.attention import DeviceCache, index_scores
    from cluster.kernels.gpu.experts import DeviceExperts
    from cluster.kernels.gpu.interpreter import INTERPRETED
    from cluster.kernels.gpu.quantized import DeviceQuantizedMatrix
except ImportError as error:
    raise ConfigError(f"a stage that is not on 'cpu' needs Triton: {error}") from error


@dataclass(frozen=True)
class DeviceProduct:
    matrix: DeviceMatrix | DeviceQuantizedMatrix
    bias: torch.Tensor | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix.multiply(x, self.bias)


@dataclass(frozen=True)
class DeviceGrouped:
    weights: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.bmm(x.transpose(0, 1), self.weights.mT).transpose(0, 1)


class CudaBackend:
    """The device "interpreter" runs this same code on a CPU, slowly, so that it can be tested."""

    threads, index_scores = 1, staticmethod(index_scores)

    def __init__(
        self, device: str, dtype: str, stored: torch.dtype, kv_dtype: str = "auto"
    ) -> None:
        if device == "interpreter" and not INTERPRETED:
            raise ConfigError("device 'interpreter' needs TRITON_INTERPRET=1 in the environment")
        self.device, self.kv_dtype = cuda.find_device(device), kv_dtype
        self.dtype = _choose_dtype(dtype, stored, cuda.has_bfloat16(self.device))
        cuda.select(self.device)

    def expect(self, shapes: Iterable[AttentionShape]) -> None:
        """Triton compiles each kernel at its first launch."""

    def matrix(self, columns: int, depth: int, stored: torch.dtype) -> DeviceMatrix:
        return DeviceMatrix(columns, depth, self.dtype, self.device)

    def quantized_matrix(self, columns: int, depth: int, scheme: Scheme) -> DeviceQuantizedMatrix:
        return DeviceQuantizedMatrix(columns, depth, scheme, self.dtype, self.device)

    def parameter(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self.device, self.dtype)

    def product(self, matrix: Weight, bias: torch.Tensor | None) -> Product:
        assert isinstance(matrix, DeviceMatrix | DeviceQuantizedMatrix)
        return DeviceProduct(matrix, bias)

    def grouped(self, matrices: Iterable[Weight]) -> DeviceGrouped:
        """Quantized ones are widened, for one batched product."""
        weights = []
        for matrix in matrices:
            assert isinstance(matrix, DeviceMatrix | DeviceQuantizedMatrix)
            weights.append(matrix.lookup(torch.arange(matrix.columns, device=self.device)))
        return DeviceGrouped(torch.stack(weights))

    def experts(
        self, matrices: Iterable[Weight], count: int, biases: torch.Tensor | None
    ) -> DeviceExperts:
        stack = DeviceExperts(count, biases)
        for index, matrix in enumerate(matrices):
            own, inputs = matrix if isinstance(matrix, Reordered) else (matrix, None)
            assert isinstance(own, DeviceMatrix | DeviceQuantizedMatrix)
            stack.write(index, own, inputs)
        return stack

    def cache(
        self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None
    ) -> DeviceCache:
        dtype = cache_dtype(self, CacheSpec.of(shape))
        return DeviceCache(shape, blocks, dtype, self.device, sinks)

    def bytes_per_token(self, spec: CacheSpec) -> int:
        return spec.bytes_per_token(self.kv_dtype, self.dtype.itemsize)

    def tables(self, layout: Layout) -> Tables:
        assert isinstance(layout, DeviceLayout)
        return Tables(layout.blocks, layout.table_starts, layout.longest)

    def attend(
        self, cache: KVCache, layout: Layout, *query_key_value: torch.Tensor
    ) -> torch.Tensor:
        assert isinstance(cache, DeviceCache) and isinstance(layout, DeviceLayout)
        query, key, value = query_key_value
        return cache.attend(query, key, value, layout)

    def compiling(self) -> nullcontext[None]:
        cuda.select(self.device)
        return nullcontext()  # Triton's cache is safe to share, and a kernel takes seconds.

    def inputs(self, chunks: list[Chunk]) -> Inputs:
        layout, windowed = self._upload(chunks), in_window_pool(chunks)
        fields = layout.token_ids, layout.rope_positions, layout.sampled_rows
        return Inputs(*fields, layout, chunks, self._upload(windowed) if windowed else None)

    def _upload(self, chunks: list[Chunk]) -> DeviceLayout:
        packed = PackedLayout(chunks)
        return packed.over(cuda.upload(packed.values, self.device))

    def sample(self, logits: Array, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
        return cuda_sampler.sample_batch(torch.as_tensor(logits), wanted)

    def score(self, logits: Array, wanted: list[tuple[int, int]]) -> list[Sample]:
        return cuda_sampler.score_batch(torch.as_tensor(logits), wanted)


def _choose_dtype(name: str, stored: torch.dtype, has_bfloat16: bool) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16
    if name == "bfloat16" and not has_bfloat16:
        raise ConfigError("this GPU has no bfloat16 arithmetic: use dtype float16")
    return getattr(torch, name)

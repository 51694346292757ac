"""A stage on a CPU: packed weights, Numba kernels, float32 arithmetic and NumPy boundaries."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from cluster.kernels.cpu import jit
from cluster.kernels.cpu.attention import PagedCache
from cluster.kernels.cpu.matmul import PackedMatrix, Panels
from cluster.kernels.cpu.memory import Arena
from cluster.kernels.cpu.quantized import QuantizedMatrix
from cluster.messages import AttentionShape, BatchLayout, Chunk, Sample, Sampling
from cluster.model.backends import cpu_fusion
from cluster.model.backends.base import Inputs, product_of
from cluster.model.backends.cpu_experts import CpuExperts
from cluster.model.backends.cpu_fusion import FusedLayers, PackedProduct
from cluster.model.sampler import sample, score
from cluster.quantization import Scheme


class CpuBackend:
    device, dtype, is_gpu = torch.device("cpu"), torch.float32, False

    def __init__(self, dtype: str, threads: int) -> None:
        self.threads = jit.use_threads(threads)
        self._weight_dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)
        self._arena = Arena()

    def matrix(self, columns: int, depth: int, stored: torch.dtype) -> PackedMatrix:
        return PackedMatrix(columns, depth, self._weight_dtype or stored, self._arena)

    def quantized_matrix(self, columns: int, depth: int, scheme: Scheme) -> QuantizedMatrix:
        return QuantizedMatrix(columns, depth, scheme, self._arena)

    def parameter(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self._weight_dtype or stored.dtype).float()

    def product(self, matrix: Panels, bias: torch.Tensor | None) -> PackedProduct:
        return PackedProduct(matrix, bias, self.threads)

    def experts(
        self, matrices: Iterable[Any], count: int, biases: torch.Tensor | None
    ) -> CpuExperts:
        matrices = list(matrices)
        products = [
            product_of(self, matrix, None if biases is None else biases[index])
            for index, matrix in enumerate(matrices)
        ]
        return CpuExperts(products, sum(matrix.nbytes for matrix in matrices))

    def cache(
        self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None
    ) -> PagedCache:
        return PagedCache(shape, blocks, sinks)

    def kv_bytes_per_token(self, shape: AttentionShape) -> int:
        return shape.kv_bytes_per_token

    def attend(
        self, cache: PagedCache, layout: BatchLayout, *query_key_value: torch.Tensor
    ) -> torch.Tensor:
        query, key, value = query_key_value
        return cache.attend(query, key, value, layout, self.threads)

    def compiling(self) -> FileLock:
        return FileLock(jit.cache_folder() / "lock")  # One stage compiles; the rest load its cache.

    def compile(self) -> None:
        """Numba specialises on types, not sizes, so the smallest inputs are enough."""
        jit.use_threads(self.threads)
        x, layout = torch.zeros(1, 1, 1), BatchLayout.of([Chunk([0], 0, [0], None)])
        self.product(self.matrix(1, 1, torch.float32), None)(x)
        self.attend(self.cache(AttentionShape(1, 1, 1, 1.0), 1), layout, x, x, x)

    def fuse(self, layers: list[Any], caches: list[PagedCache]) -> FusedLayers | None:
        records = cpu_fusion.layer_records(layers, caches)
        return None if records is None else FusedLayers(records, self.threads)

    def inputs(self, chunks: list[Chunk]) -> Inputs:
        layout = BatchLayout.of(chunks)
        rows = [layout.starts[i + 1] - 1 for i, chunk in enumerate(chunks) if chunk.sampling]
        return Inputs(
            torch.tensor([token for chunk in chunks for token in chunk.token_ids]),
            torch.from_numpy(layout.positions),
            torch.tensor(rows, dtype=torch.int64),
            layout,
            chunks,
        )

    def export(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy()

    def sample(self, logits: np.ndarray, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
        return [sample(row, *settings) for row, settings in zip(logits, wanted, strict=True)]

    def score(self, logits: np.ndarray, wanted: list[tuple[int, int]]) -> list[Sample]:
        return [score(row, *target) for row, target in zip(logits, wanted, strict=True)]

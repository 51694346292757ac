"""A stage on a CPU: packed weights, Numba kernels and float32 arithmetic."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import cast

import numpy as np
import torch

from cluster.cache_spec import CacheSpec, kv_dtype_on_cpu
from cluster.kernels.cpu.attention import indexer
from cluster.kernels.cpu.attention.paged import PagedCache, tables_of
from cluster.kernels.cpu.base import jit
from cluster.kernels.cpu.base.domains import Domains
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense.matmul import PackedMatrix, Panels
from cluster.kernels.cpu.quantized import rounded
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.kernels.pages import Tables
from cluster.messages import (
    AttentionShape,
    BatchLayout,
    Chunk,
    Sample,
    Sampling,
    in_window_pool,
    rope_positions,
)
from cluster.model.backends.base import (
    Array,
    Inputs,
    KVCache,
    Layout,
    Weight,
    cache_dtype,
    product_of,
    sampled_rows,
)
from cluster.model.backends.cpu_experts import CpuExperts, CpuGrouped, PackedProduct
from cluster.model.sampler import sample, score
from cluster.quantization import Scheme

# How often inputs are rounded. One for the process, since matrices outlive their stage.
_PASSES = np.ones(1, np.int64)


class CpuBackend:
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(
        self, dtype: str, threads: int, kv_dtype: str = "auto", activations: str = "exact"
    ) -> None:
        self.threads, self.kv_dtype = (
            jit.use_threads(threads),
            kv_dtype_on_cpu(kv_dtype, activations),
        )
        self._weight_dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)
        self.arena, self.domains = Arena(), Domains(self.threads)
        self._passes = _PASSES if activations == "int8" else None
        self._float_passes = _PASSES if activations == "bfloat16" else None
        self._rounds = activations != "exact"
        self.index_scores = partial(indexer.index_scores, threads=self.threads)

    def expect(self, shapes: Iterable[AttentionShape]) -> None:
        with jit.ahead():
            for shape in shapes:
                self.cache(shape, 1)

    def matrix(self, columns: int, depth: int, stored: torch.dtype) -> PackedMatrix:
        dtype = self._weight_dtype or stored
        return PackedMatrix(columns, depth, dtype, self.arena, self._float_passes)

    def quantized_matrix(self, columns: int, depth: int, scheme: Scheme) -> QuantizedMatrix:
        return QuantizedMatrix(columns, depth, scheme, self.arena, self._passes)

    def parameter(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self._weight_dtype or stored.dtype).float()

    def product(self, matrix: Weight, bias: torch.Tensor | None) -> PackedProduct:
        assert isinstance(matrix, Panels)
        return PackedProduct(matrix, bias, self.threads)

    def grouped(self, matrices: Iterable[Weight]) -> CpuGrouped:
        return CpuGrouped(cast(list[Panels], list(matrices)), self.threads)

    def experts(
        self, matrices: Iterable[Weight], count: int, biases: torch.Tensor | None
    ) -> CpuExperts:
        matrices = list(matrices)
        products = [
            product_of(self, matrix, None if biases is None else biases[index])
            for index, matrix in enumerate(matrices)
        ]
        return CpuExperts(products, sum(matrix.nbytes for matrix in matrices))

    def cache(
        self, shape: AttentionShape, blocks: int, sinks: torch.Tensor | None = None
    ) -> KVCache:
        dtype = cache_dtype(self, CacheSpec.of(shape))
        return PagedCache(shape, blocks, dtype, sinks, self.threads, self._rounds)

    def bytes_per_token(self, spec: CacheSpec) -> int:
        return spec.bytes_per_token(self.kv_dtype, self.dtype.itemsize)

    def tables(self, layout: Layout) -> Tables:
        assert isinstance(layout, BatchLayout)
        return tables_of(layout)

    def attend(
        self, cache: KVCache, layout: Layout, *query_key_value: torch.Tensor
    ) -> torch.Tensor:
        assert isinstance(cache, PagedCache) and isinstance(layout, BatchLayout)
        query, key, value = query_key_value
        return cache.attend(query, key, value, layout)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Trials run under it, and round no input or KV, since that magnifies every difference."""
        self.domains.pin()
        before = self.kv_dtype
        _PASSES[0], self.kv_dtype = rounded.EXACT_PASSES, "auto"
        try:
            yield
        finally:
            _PASSES[0], self.kv_dtype = 1, before

    def inputs(self, chunks: list[Chunk]) -> Inputs:
        layout, windowed = BatchLayout.of(chunks), in_window_pool(chunks)
        return Inputs(
            torch.tensor([token for chunk in chunks for token in chunk.token_ids]),
            torch.from_numpy(rope_positions(chunks, layout)),
            torch.tensor(sampled_rows(chunks), dtype=torch.int64),
            layout,
            chunks,
            BatchLayout.of(windowed) if windowed else None,
        )

    def sample(self, logits: Array, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
        return [
            sample(row, *settings) for row, settings in zip(np.asarray(logits), wanted, strict=True)
        ]

    def score(self, logits: Array, wanted: list[tuple[int, int]]) -> list[Sample]:
        return [score(row, *target) for row, target in zip(np.asarray(logits), wanted, strict=True)]

"""Attention over a cache with a row for each token: latent, sparse, or in fewer than 32 bits.

A few keys at a time are widened to float32. The queries are laid out as a weight panel (see
`tile`), so the matmul inner loop computes the scores with no key transposed.
"""

from collections.abc import Callable

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numpy import ndarray

from cluster.kernels.cpu.attention.online_attention import masked_peak
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import kernel
from cluster.kernels.cpu.base.simd import LANES, floats_of, row_at
from cluster.kernels.cpu.base.tile import FLOAT32, INT32, PANEL, TILE_ROWS, panel_tile
from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.pages import Pages, RowCache, Selection, Tables
from cluster.messages import BLOCK_TOKENS, AttentionShape, BatchLayout

_KEYS = 64  # Widened at once. They begin at a multiple of this, so no sum depends on the batch.
_LOWEST = -1e30  # Finite, since a row may see none of the first keys.


def _pointer_to(element: types.Integer, bits: int) -> Callable[[int], types.CPointer]:
    signature = types.CPointer(element)(types.int64)
    return simd.operation(signature, lambda b, at: b.inttoptr(at, ir.IntType(bits).as_pointer()))


_halves_at, _bytes_at = _pointer_to(types.uint16, 16), _pointer_to(types.int8, 8)
_from_bfloat16 = simd.operation(
    types.float32(types.uint16),
    lambda b, half: b.bitcast(b.shl(b.zext(half, INT32), INT32(16)), ir.FloatType()),
)


def _addresses(pages: Pages) -> list[int]:
    """The rows, their scales or 0, the bytes in a value, and the values in a row."""
    scales = 0 if pages.scales is None else pages.scales.data_ptr()
    return [pages.rows.data_ptr(), scales, pages.rows.itemsize, pages.spec.width]


def tables_of(layout: BatchLayout) -> Tables:
    chunks, width = layout.blocks.shape
    starts = np.repeat(np.arange(chunks) * width, np.diff(layout.starts))
    longest = int(layout.positions.max()) + 1
    return Tables(torch.from_numpy(layout.blocks.ravel()), torch.from_numpy(starts), longest)


class CpuRowCache(RowCache):
    def __init__(
        self,
        shape: AttentionShape,
        blocks: int,
        dtype: torch.dtype,
        sinks: torch.Tensor | None = None,
        threads: int = 1,
    ) -> None:
        super().__init__(shape, blocks, dtype, torch.device("cpu"), sinks)
        self._threads = threads

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        layout: BatchLayout,
        threads: int,
    ) -> torch.Tensor:
        """Store the new keys and values, then attend. Tensors are [tokens, heads, head size]."""
        positions, window = layout.positions, self.shape.window or 1 << 62
        own = self.pages[0].slots_at(tables_of(layout), torch.from_numpy(positions)[:, None])
        self.store(own[:, 0], key, value)
        lows = np.maximum(0, positions + 1 - window)
        if self.shape.is_chunked:
            lows = positions - positions % window
        return self._run(query, layout.blocks, BLOCK_TOKENS, layout.starts, lows, positions + 1)

    def attend_selected(self, query: torch.Tensor, selection: Selection) -> torch.Tensor:
        """Each token is a sequence of its own, with blocks of one row."""
        slots, counts = (tensor.contiguous().numpy() for tensor in selection)
        return self._run(query, slots, 1, np.arange(len(query) + 1), np.zeros_like(counts), counts)

    def _run(
        self, query: torch.Tensor, tables: ndarray, block: int, *spans: ndarray
    ) -> torch.Tensor:
        shape, threads = self.shape, self._threads
        out = torch.empty(len(query), shape.heads, shape.value_size)
        sinks = np.full(shape.heads, -np.inf, np.float32)
        if self.sinks is not None:
            sinks[:] = self.sinks.numpy()
        pages = np.array([_addresses(self.pages[0]), _addresses(self.pages[-1])])
        # Rows for the keys, the values and the sums, then for the panel of queries.
        scratch = np.zeros((threads, 2 * _KEYS + 2 * PANEL, padded(shape.head_size)), np.float32)
        small = np.zeros((threads, 2 * PANEL + 2, _KEYS), np.float32)
        _attend(
            (query * shape.scale).contiguous().numpy(), pages, shape.kv_heads, tables, block,
            *spans, sinks, float(shape.soft_cap), out.numpy(), scratch, small,
        )  # fmt: skip
        return out


def index_scores(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: Pages,
    tables: Tables,
    counts: torch.Tensor,
    threads: int,
) -> torch.Tensor:
    """See `Backend.index_scores`."""
    padding = -query.shape[1] % PANEL
    panels = torch.nn.functional.pad(query, (0, 0, 0, padding)).unflatten(1, (-1, PANEL)).mT
    out = torch.full((len(query), tables.longest // keys.spec.stride), -torch.inf)
    tensors = panels, torch.nn.functional.pad(weights, (0, padding)), *tables[:2], counts, out
    _score(
        *(tensor.contiguous().numpy() for tensor in tensors), np.array(_addresses(keys)),
        keys.spec.stride, np.zeros((threads, _KEYS, keys.spec.width), np.float32),
        np.zeros((threads, _KEYS, PANEL), np.float32),
    )  # fmt: skip
    return out


@kernel()
def _widen(pages: ndarray, row: int, target: types.CPointer) -> None:
    size, width = pages[2], pages[3]
    at = pages[0] + row * width * size
    if size == 4:
        floats = simd.floats_at(at)
        for i in range(width):
            target[i] = floats[i]
    elif size == 2:
        halves = _halves_at(at)
        for i in range(width):
            target[i] = _from_bfloat16(halves[i])
    else:
        codes, scale = _bytes_at(at), simd.floats_at(pages[1])[row]
        for i in range(width):
            target[i] = np.float32(codes[i]) * scale


@kernel()
def _multiply(keys: ndarray, count: int, panel: int, size: int, scores: int) -> None:
    """The scores of `count` keys for a panel of queries, as [keys, `PANEL`]."""
    for first in range(0, count, TILE_ROWS):
        rest = panel, 4 * PANEL, size, 1, scores + 4 * PANEL * first, 4 * PANEL
        rows = min(TILE_ROWS, count - first)
        panel_tile(FLOAT32, rows, 1, row_at(keys, first) + rest, (0, panel, 0))


@kernel()
def _soften(
    weights: types.CPointer, low: int, high: int, cap: float, peak: float
) -> tuple[float, float]:
    """Exponentiate a row's scores less its new peak. Returns that peak, and their sum."""
    peak, total = max(peak, masked_peak(weights, low, high, _KEYS, cap)), simd.splat(0)
    for i in range(0, _KEYS, LANES):
        exponential = simd.exp(simd.load(weights, i) - simd.splat(peak))
        simd.store(weights, i, exponential)
        total = total + exponential
    return peak, simd.lane_sum(total)


@kernel()
def _attend_panel(
    query: ndarray, pages: ndarray, kv_heads: int, table: ndarray, block: int, lows: ndarray,
    highs: ndarray, sinks: ndarray, cap: float, out: ndarray, scratch: ndarray, small: ndarray,
    head: int, top: int, rows: int,
) -> None:  # fmt: skip
    """Online softmax for `rows` rows from `top`. A row is one head of one token."""
    group, size, width = query.shape[1] // kv_heads, query.shape[2], out.shape[2]
    is_latent = pages[0, 0] == pages[1, 0]
    keys, sums = scratch[:_KEYS], scratch[2 * _KEYS : 2 * _KEYS + PANEL]
    values = keys if is_latent else scratch[_KEYS : 2 * _KEYS]
    panel, scores = row_at(scratch, 2 * _KEYS + PANEL)[0], row_at(small, PANEL)[0]
    peaks, totals = small[2 * PANEL], small[2 * PANEL + 1]
    sums[:rows] = 0
    for row in range(rows):
        token, member = divmod(top + row, group)
        sink = sinks[head * group + member]
        peaks[row], totals[row] = max(sink, _LOWEST), sink > -np.inf
        for i in range(size):
            simd.floats_at(panel)[i * PANEL + row] = query[token, head * group + member, i]

    begin, end = lows[top // group], highs[(top + rows - 1) // group]
    for first in range(begin - begin % _KEYS, end, _KEYS):
        count = min(_KEYS, end - first)
        for key in range(count):
            # A block before `begin` may be another request's by now, and 0 * NaN is not 0.
            index, within = divmod(max(first + key, begin), block)
            at = (table[index] * block + within) * kv_heads + head
            _widen(pages[0], at, floats_of(keys, key, 0))
            if not is_latent:
                _widen(pages[1], at, floats_of(values, key, 0))
        _multiply(keys, count, panel, size, scores)
        for row in range(rows):
            token = (top + row) // group
            weights, mixed = floats_of(small, row, 0), floats_of(sums, row, 0)
            for key in range(count):
                weights[key] = simd.floats_at(scores)[key * PANEL + row]
            peak, total = _soften(
                weights, lows[token] - first, highs[token] - first, cap, peaks[row]
            )
            if peak != peaks[row]:
                factor = simd.exp(simd.splat(peaks[row] - peak))
                peaks[row], totals[row] = peak, totals[row] * simd.lane_maximum(factor)
                for i in range(0, width, LANES):
                    simd.store(mixed, i, simd.load(mixed, i) * factor)
            totals[row] += total
        lines, line_step = row_at(values, 0)
        for row in range(0, rows, TILE_ROWS):
            mixed_at, mixed_step = row_at(sums, row)
            for column in range(0, width, PANEL):
                rest = lines + 4 * column, line_step, count, 1, mixed_at + 4 * column, mixed_step
                height = min(TILE_ROWS, rows - row)
                panel_tile(FLOAT32, height, 1, row_at(small, row) + rest, (1, lines, 0))
    for row in range(rows):
        token, member = divmod(top + row, group)
        for i in range(width):
            out[token, head * group + member, i] = sums[row, i] / totals[row]


@kernel(parallel=True)
def _attend(
    query: ndarray, pages: ndarray, kv_heads: int, tables: ndarray, block: int, starts: ndarray,
    lows: ndarray, highs: ndarray, sinks: ndarray, cap: float, out: ndarray, scratch: ndarray,
    small: ndarray,
) -> None:  # fmt: skip
    """A token sees `lows` to `highs` of the rows in its sequence's table."""
    threads, group = len(scratch), query.shape[1] // kv_heads
    for thread in prange(threads):
        task = 0
        for sequence in range(len(tables)):
            end = starts[sequence + 1] * group
            for head in range(kv_heads):
                for top in range(starts[sequence] * group, end, PANEL):
                    task = task + 1
                    if task % threads == thread:
                        _attend_panel(
                            query, pages, kv_heads, tables[sequence], block, lows, highs, sinks,
                            cap, out, scratch[thread], small[thread], head, top,
                            min(PANEL, end - top),
                        )  # fmt: skip


@kernel()
def _score_keys(
    panels: ndarray, weights: ndarray, table: ndarray, first: int, out: ndarray, pages: ndarray,
    stride: int, keys: ndarray, products: ndarray,
) -> None:  # fmt: skip
    """One token's scores for `len(out)` keys from `first`."""
    per_block, zero = -(-BLOCK_TOKENS // stride), simd.splat(0)
    for key in range(len(out)):
        index, within = divmod((first + key + 1) * stride - 1, BLOCK_TOKENS)
        _widen(pages, table[index] * per_block + within // stride, floats_of(keys, key, 0))
        out[key] = 0
    for panel in range(len(panels)):
        _multiply(keys, len(out), row_at(panels, panel)[0], keys.shape[1], row_at(products, 0)[0])
        factors = floats_of(weights, panel * PANEL, 0)
        for key in range(len(out)):
            total, row = zero, floats_of(products, key, 0)
            for i in range(0, PANEL, LANES):
                total = total + simd.maximum(simd.load(row, i), zero) * simd.load(factors, i)
            out[key] += simd.lane_sum(total)


@kernel(parallel=True)
def _score(
    panels: ndarray, weights: ndarray, blocks: ndarray, starts: ndarray, counts: ndarray,
    out: ndarray, pages: ndarray, stride: int, keys: ndarray, products: ndarray,
) -> None:  # fmt: skip
    threads = len(keys)
    for thread in prange(threads):
        for token in range(len(panels)):
            for first in range(np.int64(thread) * _KEYS, counts[token], threads * _KEYS):
                _score_keys(
                    panels[token], weights[token], blocks[starts[token] :], first,
                    out[token, first : min(counts[token], first + _KEYS)], pages, stride,
                    keys[thread], products[thread],
                )  # fmt: skip

"""The inner loop of the rounded product: a few rows by one panel, over one span of the depth.

With plain scales, each group's integer sum is converted and scaled. With nested ones it is scaled
as an integer, and only the block's sum is converted.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from cluster.codecs.base import WORD
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64
from cluster.kernels.cpu.quantized import byte_products
from cluster.kernels.cpu.quantized.byte_products import Operand, add_products, in_order, widened
from cluster.kernels.cpu.quantized.rounded_rows import SPAN
from cluster.kernels.cpu.quantized.rounded_weights import LINES, Weights, plus, rounding_of

Cells = dict[tuple[int, int], Value]  # By row, and half of the panel.
_FLOAT = ir.FloatType()


class Place(NamedTuple):
    """Addresses and byte strides, but for the last two."""

    x: Value  # The first row's record for the span.
    x_step: Value
    out: Value
    out_step: Value
    next_x: Value  # That of the next tile.
    ahead: Value  # Turn `i` prefetches codes from `ahead + i * step`.
    step: Value
    turns: Value
    resume: Value  # All ones if the products are added to `out`, else 0.


class RoundedTile:
    def __init__(self, builder: IRBuilder, rows: int, at: Place, weights: Weights) -> None:
        self._builder, self._rows, self._at, self._weights = builder, rows, at, weights
        self._rounding, self._cells = rounding_of(weights.form), list(product(range(rows), (0, 1)))
        self._plus, self._multiply_add = (
            partial(f, builder) for f in (plus, simd.emit_multiply_add)
        )

    def emit(self) -> None:
        builder, at, is_nested = self._builder, self._at, self._rounding.block == SPAN
        targets = {
            (row, half): self._plus(self._plus(at.out, at.out_step, row), 4 * LANES * half)
            for row, half in self._cells
        }
        for target in targets.values():
            tile.prefetch(builder, target, 0, 1)
        totals = self._cleared(WORDS if is_nested else FLOATS)
        add_group = self._add_nested_group if is_nested else self._add_plain_group
        with cgutils.for_range(builder, INT64(SPAN // LINES) if is_nested else at.turns) as loop:
            self._prefetch(turn := loop.index)
            operands, groups = self._operands(turn), LINES // self._weights.group
            for part in range(groups):
                group = self._plus(part, groups, turn)
                add_group(group, self._runs(group, operands), totals)
        terms = {cell: builder.load(total) for cell, total in totals.items()}
        mask = simd.emit_splat(builder, builder.trunc(at.resume, INT32))
        for (row, half), term in (self._scaled_block(terms) if is_nested else terms).items():
            target = tile.pointer(builder, targets[row, half], WORDS)
            earlier = builder.bitcast(builder.and_(builder.load(target, align=4), mask), FLOATS)
            if is_nested:
                unit = self._input(row, self._rounding.units, INT64(0), _FLOAT)
                total = self._multiply_add(term, unit, earlier)
            else:
                total = builder.fadd(term, earlier)
            builder.store(builder.bitcast(total, WORDS), target, align=4)

    def _prefetch(self, turn: Value) -> None:
        at = self._at
        self._weights.prefetch_factors(turn)
        share = self._rounding.record_bytes * LINES // SPAN
        for row in range(self._rows):
            record = self._plus(at.next_x, at.x_step, row)
            tile.prefetch(self._builder, self._plus(record, share, turn), 0, 1)

    def _operands(self, turn: Value) -> Iterator[list[Operand]]:
        """Memory is read fastest at an even pace, so each word prefetches its share of codes."""
        at, (size, lines), words = self._at, self._weights.form.line_bytes, LINES // WORD
        offsets, operands = (
            range(0, LINES * size // lines, CACHE_LINE),
            self._weights.operands(turn),
        )
        for word in range(words):
            for offset in offsets[
                len(offsets) * word // words : len(offsets) * (word + 1) // words
            ]:
                tile.prefetch(self._builder, self._plus(at.ahead, at.step, turn), offset, 1)
            if self._rows == 1:
                tile.keep_order(self._builder)
            yield next(operands)

    def _runs(self, group: Value, operands: Iterator[list[Operand]]) -> Iterator[Cells]:
        """The counts of each run of a group."""
        builder, rounding = self._builder, self._rounding
        runs, words = self._weights.group // rounding.run, rounding.run // WORD
        for run in (self._plus(index, runs, group) for index in range(runs)):
            counts = {
                (row, half): self._input(row, SPAN, run) if rounding.zero else WORDS(0)
                for row, half in self._cells
            }
            for word in range(words):
                halves = next(operands)
                for row in range(self._rows):
                    inputs = self._input(row, 0, self._plus(word, words, run))
                    for half, own in enumerate(halves):
                        counts[row, half] = add_products(builder, counts[row, half], own, inputs)
            yield counts

    def _add_plain_group(self, group: Value, runs: Iterator[Cells], totals: Cells) -> None:
        builder, rounding, weights = self._builder, self._rounding, self._weights
        sums = {cell: widened(builder, count) for cell, count in next(runs).items()}
        for counts in runs:
            for cell, count in counts.items():
                sums[cell] = in_order(builder, builder.add(sums[cell], widened(builder, count)))
        scales, mins = weights.scales(group), weights.mins(group) if rounding.summed else []
        block = builder.udiv(group, INT64(LINES // weights.group))
        for row in range(self._rows):
            unit = self._input(row, rounding.units, block, _FLOAT)
            minus_sum = self._input(row, rounding.sums, group, _FLOAT)
            for half, scale in enumerate(scales):
                term, place = builder.sitofp(sums[row, half], FLOATS), totals[row, half]
                total = self._multiply_add(term, builder.fmul(scale, unit), builder.load(place))
                builder.store(
                    self._multiply_add(mins[half], minus_sum, total) if mins else total, place
                )

    def _add_nested_group(self, group: Value, runs: Iterator[Cells], totals: Cells) -> None:
        for counts in runs:
            scales = self._weights.inner_scales(group)
            for (row, half), count in counts.items():
                self._add(totals[row, half], widened(self._builder, count, scales[half]))

    def _scaled_block(self, totals: Cells) -> Cells:
        """The block's products, in the input's unit. Mins are a small product of their own."""
        builder, weights, terms = self._builder, self._weights, Cells()
        scales = weights.outer_scales()
        for (row, half), total in totals.items():
            terms[row, half] = builder.fmul(builder.sitofp(total, FLOATS), scales[half])
        if not self._rounding.summed:
            return terms
        counts = self._cleared(WORDS)
        with cgutils.for_range(builder, INT64(SPAN // weights.group // 2)) as loop:
            mins = weights.inner_mins(loop.index)
            for row in range(self._rows):
                sums = self._input(row, self._rounding.sums, loop.index)
                for half, own in enumerate(mins):
                    self._add(counts[row, half], byte_products.short_products(builder, own, sums))
        mins = weights.outer_mins()
        for (row, half), count in counts.items():
            total = builder.sitofp(builder.load(count), FLOATS)
            terms[row, half] = self._multiply_add(total, mins[half], terms[row, half])
        return terms

    def _input(self, row: int, offset: int, index: Value, element: ir.Type = INT32) -> Value:
        """A word of a row's record, in every lane."""
        builder, record = self._builder, self._plus(self._at.x, self._at.x_step, row)
        place = builder.gep(tile.pointer(builder, record, element, offset), [index])
        return simd.emit_splat(builder, builder.load(place))

    def _cleared(self, vector: ir.VectorType) -> Cells:
        zero = ir.Constant(vector, None)
        return {cell: cgutils.alloca_once_value(self._builder, zero) for cell in self._cells}

    def _add(self, total: Value, more: Value) -> None:
        builder = self._builder
        builder.store(in_order(builder, builder.add(builder.load(total), more)), total)

"""The inner loop over quantized weights, which are converted to float only in registers.

Codes are multiplied unscaled, and each group's sum is then scaled.
"""

from itertools import product

from llvmlite.ir import Value

from cluster.kernels.cpu.base import tile
from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.base.tile import Tile
from cluster.kernels.cpu.quantized.forms import FORMS
from cluster.kernels.cpu.quantized.runs import Runs

# Indexed by row count.
MAX_PANELS = (1, 4, 2, 2, 1, 1, 1, 1, 1) if LANES == 16 else (1, 4, 2, 1, 1, 1, 1)


def _emit(name: str, at: Tile, *extra: Value) -> None:
    codes, builder = Runs(FORMS[name], at, True, *extra), at.builder
    with codes.runs() as (first, last):
        at.clear()
        at.add_lines(first, last, codes.floats, codes.prefetch_ahead, codes.in_a_cache_line)
        for row, panel in product(range(at.rows), range(at.panels)):
            totals = [at.sums[row, panel, half] for half in range(2)]
            sums = codes.form.codec.cpu_sums(codes.cpu, list(map(builder.load, totals)))
            for value, total in zip(sums, totals, strict=True):
                builder.store(value, total)


quantized_tile = tile.tiles(_emit, tile.shapes_within(MAX_PANELS))

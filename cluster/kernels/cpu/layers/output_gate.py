"""The gate that some families put on attention's output."""

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.layers.vectors import load_at, sigmoid, store_at


@helper()
def gate_head(source: int, size: int, gates: int, count: int, target: int) -> None:
    """Scale a head by the sigmoids of `count` gates: one for each value, one for all, or none."""
    for i in range(0, size, LANES):
        values = load_at(source + 4 * i, size - i)
        if count == size:
            values = values * sigmoid(load_at(gates + 4 * i, size - i))
        elif count:
            values = values * sigmoid(simd.splat(simd.floats_at(gates)[0]))
        store_at(target + 4 * i, size - i, values)

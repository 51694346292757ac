"""The gate on the output of a recurrent mixer, and of some families' attention."""

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.simd import LANES
from cluster.kernels.cpu.layers.vectors import load_at, sigmoid, softplus, store_at

SIGMOID, SILU, SOFTPLUS = range(3)


@helper()
def gate_head(source: int, size: int, gates: int, count: int, target: int, curve: int) -> None:
    """Scale a head by the `curve` of `count` gates: one for each value, one for all, or none."""
    for i in range(0, size, LANES):
        values = load_at(source + 4 * i, size - i)
        if count:
            first = simd.splat(simd.floats_at(gates)[0])
            gate = load_at(gates + 4 * i, size - i) if count == size else first
            factor = softplus(gate) if curve == SOFTPLUS else sigmoid(gate)
            values = values * (gate * factor if curve == SILU else factor)
        store_at(target + 4 * i, size - i, values)

"""Time this machine's own kernels, for the planner."""

import time
from collections.abc import Callable

import torch

from cluster.plan.costs import STEP_REQUESTS
from cluster.plan.nodes import Speed

_SIDE = 1024
_MATRICES = 96  # 200 MB in all, far more than the CPU caches hold.
# A window is long enough to show a CPU quota or a busy neighbour. Taking the best drops noise.
_WINDOWS, _WINDOW_S = 4, 0.2


def _seconds(work: Callable[[], None]) -> float:
    means = []
    for _ in range(_WINDOWS):
        start, runs = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _WINDOW_S:
            work()
            runs += 1
        means.append(elapsed / runs)
    return min(means)


def cpu_trial(threads: int) -> Callable[[], Speed]:
    """Compiles and allocates. Returns the timing itself, to run once every node is ready."""
    from cluster.kernels.cpu.base import jit
    from cluster.kernels.cpu.base.memory import Arena
    from cluster.kernels.cpu.dense import matmul

    torch.set_num_threads(1)
    arena, weight = Arena(), torch.randn(_SIDE, _SIDE)
    matrices = [matmul.PackedMatrix(_SIDE, _SIDE, torch.bfloat16, arena) for _ in range(_MATRICES)]
    for matrix in matrices:
        matrix.write(weight)
    # A record holds only addresses, so its matrix is kept with it.
    timed = [(matrix.record(None), matrix) for matrix in matrices]
    matmul.products()

    def seconds(rows: int) -> float:
        x, out = weight[:rows].numpy(), torch.empty(rows, _SIDE).numpy()
        pool = jit.use_threads(threads)

        def work() -> None:
            for record, _ in timed:
                matmul.multiply(x, record, out, pool)

        return _seconds(work)

    values = _MATRICES * _SIDE**2
    return lambda: Speed(
        2 * values / seconds(1), 2 * values * STEP_REQUESTS / seconds(STEP_REQUESTS)
    )


def gpu_trial(index: int) -> Speed:
    weight = torch.randn(8 * _SIDE, 16 * _SIDE, dtype=torch.float16, device=f"cuda:{index}")

    def seconds(rows: int) -> float:
        def work() -> None:
            for _ in range(8):
                torch.nn.functional.linear(weight[:rows], weight)
            torch.cuda.synchronize(index)

        return _seconds(work) / 8

    return Speed(weight.nbytes / seconds(1), 2 * weight.numel() * _SIDE / seconds(_SIDE))

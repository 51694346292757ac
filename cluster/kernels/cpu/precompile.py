"""Fill the kernel cache from a subprocess, since the compiler never releases its memory."""

import hashlib
import os
import subprocess
import sys

import numba
import numpy as np
from filelock import FileLock

from cluster.kernels.cpu import jit, simd


def ensure_compiled() -> None:
    """If this fails, the kernels are compiled on first use, which reports the error."""
    # Different machines may share a home directory.
    target = f"{sys.version} {numba.__version__} {simd.FEATURES}"
    done = jit.cache_folder() / f"done-{hashlib.sha256(target.encode()).hexdigest()[:16]}"
    with FileLock(jit.cache_folder() / "lock"):
        if not done.exists():
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            if not subprocess.run([sys.executable, "-m", __name__], env=environment).returncode:
                done.touch()


def load_kernels() -> None:
    """Numba specialises on types, not sizes, so running each kernel on zero rows is enough."""
    from cluster.kernels.cpu import attention, fused, matmul, tile
    from cluster.messages import BatchLayout

    rows, layers = np.zeros((0, 2), np.float32), np.zeros(1, fused.LAYER)
    layout = BatchLayout(np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros((0, 2), np.int64))
    for kind in tile.BFLOAT16, tile.FLOAT16, tile.FLOAT32:
        matmul.routine(kind)
    matmul.multiply(rows, layers[0]["query"], rows, 1)
    attention.attend(rows, rows, rows, layers[0]["cache"], layout, rows, 1)
    fused.normalise(rows, layers[0]["mlp_norm"], 1, 1, rows)
    fused.run_layers(rows, layers, rows, rows, layout, 1)


if __name__ == "__main__":
    load_kernels()

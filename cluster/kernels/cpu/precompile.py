"""Fill the kernel cache from subprocesses, since the compiler never releases its memory."""

import contextlib
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterable
from functools import partial

import numba
from filelock import FileLock, Timeout

from cluster.kernels.cpu.attention import online_attention
from cluster.kernels.cpu.base import jit, simd
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.layers import fused

# The longest first, since workers that start together take one each.
_COMMON = {
    "attention": [online_attention.routine],
    "layers": [fused.routine, matmul.products],
}
_PARTS = _COMMON | {str(key): [partial(matmul.routine, kind)] for key, kind in matmul.KINDS.items()}


def ensure_compiled(dtypes: Iterable[str] = tuple(map(str, matmul.KINDS))) -> None:
    """For weights of `dtypes`. What this leaves out, or fails at, is compiled on first use."""
    names = [*_COMMON, *(name for name in dtypes if name in _PARTS)]
    for timeout_s in 0, -1:
        for name in names:
            with contextlib.suppress(Timeout):
                _compile(name, timeout_s)


def load_kernels(dtypes: Iterable[str] = ()) -> None:
    for name in *_COMMON, *dtypes:
        for routine in _PARTS.get(name, ()):
            routine()


def _compile(name: str, timeout_s: float) -> None:
    # Different machines may share a home directory.
    target = f"{name} {sys.version} {numba.__version__} {simd.FEATURES}"
    done = jit.cache_folder() / f"done-{hashlib.sha256(target.encode()).hexdigest()[:16]}"
    with FileLock(jit.cache_folder() / f"{name}.lock", timeout_s):
        if not done.exists():
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-m", __name__, name]
            if not subprocess.run(command, env=environment).returncode:
                done.touch()


if __name__ == "__main__":
    for compile_one in _PARTS[sys.argv[1]]:
        compile_one()

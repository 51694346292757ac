"""How fast this machine reads weights, for `status` to show when no engine has timed it."""

import contextlib
import glob
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from cluster.disk import caches
from cluster.plan.nodes import Speed

_BYTES, _ROUNDS = 256 << 20, 3  # More than most processors' caches hold.
_MOST_THREADS = 64


def last_timed() -> float | None:
    """By a plan's survey."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        own = caches.folder("speeds").glob(f"{glob.escape(socket.gethostname())}-*-*.json")
        for path in sorted(own, key=lambda path: -path.stat().st_mtime):
            if path.name.rsplit("-", 2)[0] == socket.gethostname() and (data := caches.read(path)):
                return msgspec.json.decode(data, type=Speed).bytes_per_s
    return None


def memory_speed(cores: int) -> float:
    """A survey would need torch and the kernels. Their products are bound by this."""
    threads = min(max(cores, 1), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        shares = list(pool.map(lambda _: np.ones(_BYTES // 4 // threads, np.int32), range(threads)))

        def read_s() -> float:
            start = time.perf_counter()
            list(pool.map(np.max, shares))
            return time.perf_counter() - start

        return _BYTES / min(read_s() for _ in range(_ROUNDS))

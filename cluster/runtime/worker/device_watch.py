"""Notice a GPU that is stuck, or that an error has left unusable. Only a new process cures it."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from cluster.errors import one_line
from cluster.kernels.gpu import cuda

# A rank's GPU may rightly wait this long, for another rank that is compiling a kernel.
LEAST_STUCK_S = 60.0
_ANSWER_S = 0.05  # An unusable GPU says so at once.


class DeviceWatch:
    def __init__(self, device: str, timeout_s: float) -> None:
        # A dead peer stalls this GPU too, until that death is noticed.
        self._device, self._limit_s = device, max(LEAST_STUCK_S, 2 * timeout_s)
        self._thread, self._lock = ThreadPoolExecutor(1, "device-watch"), threading.Lock()
        self._probe: Future[None] | None = None
        self._since = 0.0

    def fault(self) -> str | None:
        """Call this every so often. It asks whether the work launched so far comes to an end."""
        with self._lock:
            if not self._probe or (self._probe.done() and not self._probe.exception()):
                self._probe, self._since = self._thread.submit(self._finish), time.monotonic()
            probe, since = self._probe, self._since
        if wait([probe], _ANSWER_S).done:
            return f"its GPU failed: {one_line(error)}" if (error := probe.exception()) else None
        if time.monotonic() - since > self._limit_s:
            return f"its GPU has been stuck for {self._limit_s:g} s"
        return None

    def _finish(self) -> None:
        cuda.finish(cuda.find_device(self._device))

"""torch.distributed groups: Gloo on CPUs, NCCL on GPUs. None of them is the default group."""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cluster.errors import PipelineError, one_line
from cluster.runtime.transport import net

# A rank may wait hours for another's download. Heartbeats detect a lost rank, not this timeout.
_OPERATION_TIMEOUT = timedelta(days=7)
_POLL_S = 0.02
_UNUSED_TAG = 99


class Rendezvous:
    """Where a chain's workers find each other. One of them hosts it, with `port` 0."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        options: dict[str, Any] = {"timeout": self._timeout, "wait_for_workers": False}
        if not port:  # Given no socket, torch would listen on every interface.
            listener = net.listen(host)
            port = listener.getsockname()[1]
            options |= {"is_master": True, "master_listen_fd": listener.detach()}
        try:
            self._store = dist.TCPStore(host, port, **options)
        except RuntimeError as error:
            raise PipelineError(
                f"it could not reach {host} port {port} in {timeout_s:g} s to form its links"
            ) from error
        self.address = host, port
        self._groups: list[Any] = []
        self._closed = threading.Event()

    def join(self, name: str, rank: int, size: int, device: torch.device) -> Any:
        store = dist.PrefixStore(name, self._store)
        try:
            self._gather(store, rank, size)
            kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            group = kind(store, rank, size, self._timeout)
            group.allreduce([torch.zeros(1, device=device)]).wait(self._timeout)
        except RuntimeError as error:
            raise PipelineError(
                f"{name} did not form in {self._timeout.total_seconds():g} s: {one_line(error)}"
            ) from error
        group._set_default_timeout(_OPERATION_TIMEOUT)
        self._groups.append(group)
        if self._closed.is_set():
            self.close()
        return group

    def close(self) -> None:
        """Break every group, so that no thread is left waiting on one."""
        self._closed.set()
        groups, self._groups = self._groups, []
        for group in groups:
            if group.name() != "gloo":
                group.abort()
                continue
            # Gloo ignores `abort`, but closes all its connections when a wait runs out.
            with contextlib.suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _gather(self, store: Any, rank: int, size: int) -> None:
        """NCCL itself would wait for ever for a member that never comes."""
        store.set(f"here {rank}", "")
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not store.check([f"here {member}" for member in range(size)]):
            if self._closed.wait(_POLL_S) or time.monotonic() > deadline:
                raise RuntimeError("a member did not come")

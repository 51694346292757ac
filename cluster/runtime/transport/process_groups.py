"""torch.distributed groups: Gloo on CPUs, NCCL on GPUs. None of them is the default group."""

import contextlib
import threading
import time
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from cluster.errors import PipelineError, one_line
from cluster.runtime.transport import nccl, net, tls

# A rank may wait hours for another's download. Heartbeats detect a lost rank, not this timeout.
_OPERATION_TIMEOUT = timedelta(days=7)
_POLL_S = 0.02
_UNUSED_TAG = 99

GroupKind = Literal["gloo", "nccl"]


class Rendezvous:
    """Where a chain's workers find each other. One of them hosts it, with `port` 0."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._timeout_s, self._timeout = timeout_s, timedelta(seconds=timeout_s)
        if host == "127.0.0.1" and tls.of_ray():  # Its groups must open no port to other machines.
            net.use_only_interface_of(host)
        descriptor = None
        if not port:  # Given no socket, torch would listen on every interface.
            listener = net.listen(host)
            port, descriptor = listener.getsockname()[1], listener.detach()
        self.address = host, port
        self._store = self._connect(descriptor)
        self._groups: list[dist.ProcessGroup] = []
        self._aborts: list[threading.Thread] = []
        self._closed, self._lock = threading.Event(), threading.Lock()

    def join(
        self,
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        kind: GroupKind = "gloo",
        is_link: bool = False,
    ) -> dist.ProcessGroup:
        """Several joins may run at once. If rank 0's returns, so has every other member's."""
        # Its own connection, since one that waits for a key holds up its other callers.
        store = dist.PrefixStore(name, self._connect())
        group: Any = None  # A backend serves as a group, which torch's types do not allow.
        try:
            store.set(f"here {rank}", "")
            self._wait_for_all(store, "here", size)  # NCCL would wait for an absent one for ever.
            if kind == "nccl":
                group = nccl.new_group(store, rank, size, self._timeout)
                first = partial(_first_operation, group, device, is_link)
                nccl.try_out(first, device, self._timeout_s, self._closed)
            else:
                group = dist.ProcessGroupGloo(store, rank, size, self._timeout)
                _first_operation(group, device, is_link).wait(self._timeout)
            store.set(f"joined {rank}", "")
            if not rank:
                self._wait_for_all(store, "joined", size)
        except RuntimeError as error:
            if group is not None:
                self._break(group)
            raise PipelineError(
                f"{name} did not form in {self._timeout_s:g} s: {one_line(error)}"
            ) from error
        group._set_default_timeout(_OPERATION_TIMEOUT)
        with self._lock:
            self._groups.append(group)
        if self._closed.is_set():
            self.close()
        return group

    def close(self) -> None:
        """Break every group, so that no thread is left waiting on one. This does not block."""
        self._closed.set()
        with self._lock:
            while self._groups:
                self._break(self._groups.pop())

    def wait_closed(self) -> bool:
        """False if NCCL has not let go of the GPU in time."""
        deadline = time.monotonic() + self._timeout_s
        for abort in self._aborts:
            abort.join(max(0, deadline - time.monotonic()))
        return not any(abort.is_alive() for abort in self._aborts)

    def _connect(self, listener: int | None = None) -> dist.Store:
        (host, port), is_host = self.address, listener is not None
        try:
            return dist.TCPStore(
                host, port, None, is_host, self._timeout, False, master_listen_fd=listener
            )
        except RuntimeError as error:
            raise PipelineError(
                f"it could not reach {host} port {port} in {self._timeout_s:g} s to form its links"
            ) from error

    def _break(self, group: dist.ProcessGroup) -> None:
        if group.name() != "gloo":
            self._aborts.append(nccl.start_abort(group))
            return
        # Gloo ignores `abort`, but closes all its connections when a wait runs out.
        with contextlib.suppress(RuntimeError):
            peer = (group.rank() + 1) % group.size()
            group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _wait_for_all(self, store: dist.Store, step: str, size: int) -> None:
        deadline = time.monotonic() + self._timeout_s
        while not store.check([f"{step} {member}" for member in range(size)]):
            if self._closed.wait(_POLL_S) or time.monotonic() > deadline:
                raise RuntimeError("a member did not come")


def _first_operation(group: dist.ProcessGroup, device: torch.device, is_link: bool) -> dist.Work:
    """Of the kind that steps will use: NCCL has one communicator for sums, and one for sends."""
    values = [torch.zeros(1, device=device)]
    if not is_link:
        return group.allreduce(values)
    return group.recv(values, 0, 0) if group.rank() else group.send(values, 1, 0)

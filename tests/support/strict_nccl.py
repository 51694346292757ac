"""A stand-in for `ProcessGroupNCCL`, over Gloo, with the habits that make NCCL hard to use.

- It ignores tags.
- Sums and sends each have a communicator, formed on first use, in a call that has no deadline.
- An operation whose peer has died never ends, until the group is aborted.
- An abort waits while another group of this process has an operation under way and is not being
  aborted, and while a captured graph holds the group.
- It refuses to start with torch's watchdog on, which would kill a process that outlives its peer.
"""

import contextlib
import os
import threading
import time
import weakref
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from cluster.kernels.gpu import cuda

FORMING_S = "STRICT_NCCL_FORMING_S"  # A variable: how long a communicator takes to form.
_WATCHDOG = "ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT"
_thread = threading.local()
groups = weakref.WeakSet()


class Work:
    def __init__(self, gloo_work, aborted):
        self._done, self._aborted = threading.Event(), aborted
        threading.Thread(target=self._run, args=[gloo_work], daemon=True).start()

    def _run(self, gloo_work):
        with contextlib.suppress(RuntimeError):
            gloo_work.wait()
            self._done.set()

    def is_completed(self):
        return self._done.is_set() or self._aborted.is_set()

    def wait(self):
        while not (self._done.wait(0.01) or self._aborted.is_set()):
            pass
        if not self._done.is_set():
            raise RuntimeError("NCCL communicator was aborted")


class StrictNccl:
    def __init__(self, store, rank, size, timeout):
        assert [os.environ.get(f"TORCH_NCCL_{name}") for name in _WATCHDOG] == ["0"] * 3
        self._store, self._rank, self._size = store, rank, size
        self._communicators, self._works, self._graphs = {}, [], weakref.WeakSet()
        self._aborted, self._is_aborting, self.has_ended = threading.Event(), False, False
        self.formed = {}  # For each communicator, whether it formed beside the steps.
        groups.add(self)

    def name(self):
        return "nccl"

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def _set_default_timeout(self, timeout):
        pass

    def allreduce(self, tensors, *options):
        return self._start("sums", lambda gloo: gloo.allreduce(tensors, *options))

    def broadcast(self, tensors):
        return self._start("sums", lambda gloo: gloo.broadcast(tensors))

    def send(self, tensors, peer, tag):
        return self._start("sends", lambda gloo: gloo.send(tensors, peer, 0))

    def recv(self, tensors, peer, tag):
        return self._start("sends", lambda gloo: gloo.recv(tensors, peer, 0))

    def abort(self):
        self._is_aborting = True
        while any(group.is_busy and not group._is_aborting for group in list(groups)):
            time.sleep(0.01)
        self._aborted.set()
        while self._graphs:
            time.sleep(0.01)
        for gloo in self._communicators.values():  # A wait that runs out ends Gloo's threads.
            with contextlib.suppress(RuntimeError):
                peer = (self._rank + 1) % self._size
                gloo.recv([torch.zeros(1)], peer, 1).wait(timedelta(milliseconds=1))
        self.has_ended = True

    @property
    def is_busy(self):
        return not all(work.is_completed() for work in self._works)

    def _start(self, kind, operation):
        if kind not in self._communicators:
            time.sleep(float(os.environ.get(FORMING_S, 0)))
            store = dist.PrefixStore(kind, self._store)
            gloo = dist.ProcessGroupGloo(store, self._rank, self._size, timedelta(days=1))
            self._communicators[kind] = gloo
            self.formed[kind] = getattr(_thread, "is_beside_steps", False)
        if graph := getattr(_thread, "graph", None):
            self._graphs.add(graph)
        try:
            gloo_work = operation(self._communicators[kind])
        except RuntimeError as error:  # Gloo knows at once that the peer has gone. NCCL does not.
            gloo_work = mock.Mock(**{"wait.side_effect": error})
        work = Work(gloo_work, self._aborted)
        self._works = [other for other in self._works if not other.is_completed()] + [work]
        return work


def _capture(_, work):
    _thread.graph = graph = partial(work)
    try:
        work()
    finally:
        _thread.graph = None
    return graph


@contextlib.contextmanager
def _beside_steps(device, purpose="links"):
    _thread.is_beside_steps = True
    try:
        yield
    finally:
        _thread.is_beside_steps = False


@contextlib.contextmanager
def stand_ins():
    """Every CUDA device is then the CPU."""
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", StrictNccl, create=True),
        mock.patch.object(cuda, "find_device", lambda _: torch.device("cpu")),
        mock.patch.object(cuda, "beside_steps", _beside_steps),
        mock.patch.object(cuda.Recorder, "capture", _capture),
    ):
        yield

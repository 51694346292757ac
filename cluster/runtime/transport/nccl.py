"""NCCL's calls can wait for ever, even for a dead peer. Each one here has a way out."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cluster.kernels.gpu import cuda

# After a peer dies, torch's watchdog would kill this process too, and lose its weights.
# Heartbeats notice the death, and the groups are then aborted.
_NO_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
_POLL_S, _CALL_POLL_S = 50e-6, 0.01


def new_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    """It connects to no one yet: each communicator forms when it is first used."""
    os.environ.update(_NO_WATCHDOG)
    kind: Any = dist.ProcessGroupNCCL
    return kind(store, rank, size, timeout)


def try_out(
    operation: Callable[[], dist.Work],
    device: torch.device,
    timeout_s: float,
    stop: threading.Event,
) -> None:
    """Run a group's first operation. That call itself blocks, so it gets a thread to be left on."""
    deadline, launched = time.monotonic() + timeout_s, Future[dist.Work]()

    def launch() -> None:
        try:
            cuda.select(device)
            with cuda.beside_steps(device):  # In a move, the old split is still serving.
                launched.set_result(operation())
        except Exception as error:
            launched.set_exception(error)

    threading.Thread(target=launch, daemon=True).start()
    _poll(launched.done, deadline, stop, _CALL_POLL_S)
    with cuda.beside_steps(device):
        wait([launched.result()], deadline - time.monotonic(), stop)


def wait(works: Sequence[dist.Work], timeout_s: float, stop: threading.Event) -> None:
    """A work's own `wait` would only queue the GPU behind it, with no limit."""
    _poll(lambda: all(w.is_completed() for w in works), time.monotonic() + timeout_s, stop, _POLL_S)
    for work in works:
        work.wait()  # Raises if it failed.


def start_abort(group: dist.ProcessGroup) -> threading.Thread:
    """An abort may wait for the process's other communicators, so all must begin together."""
    thread = threading.Thread(target=group.abort, daemon=True)
    thread.start()
    return thread


def _poll(
    is_done: Callable[[], bool], deadline: float, stop: threading.Event, every_s: float
) -> None:
    while not (is_done() or stop.wait(every_s)):
        if time.monotonic() > deadline:
            raise RuntimeError("NCCL did not answer")
    if stop.is_set():  # An aborted operation is done too, but its data has not come.
        raise RuntimeError("the group was closed")

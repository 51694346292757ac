"""How activations get from one layer range to the next.

A link describes the tensors in the batch's message. It either puts their values there too, or
sends the values by torch.distributed, from rank 0 to rank 1 of a group of two.

Each hop has a group of its own, used in one direction. A send never blocks, and a receive is posted
as soon as it is announced, whatever the stage is computing. So no placement of ranges can make two
workers wait for each other.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Protocol

import numpy as np
import torch
from torch.distributed import ProcessGroup, Work

from cluster.errors import PipelineError, one_line
from cluster.kernels.gpu import cuda
from cluster.model.backends.base import Array, Boundary
from cluster.runtime.transport import nccl
from cluster.runtime.transport.messages import Activations, TensorMessage

Announce = Callable[[Activations], None]

_HEARTBEAT_S, _HEARTBEAT_TAG = 1.0, 1
_CPU = torch.device("cpu")


class ActivationLink(Protocol):
    def send(self, boundary: Boundary, announce: Announce) -> None:
        """Calls `announce` with what goes in the message. It does not wait for the receiver."""

    def receive(self, activations: Activations) -> Callable[[], Boundary]:
        """Starts receiving, in the order sent. Returns a function that waits for the tensors."""


class DirectLink:
    """Between two ranges on one worker."""

    def __init__(self) -> None:
        self._boundaries = deque[Boundary]()

    def send(self, boundary: Boundary, announce: Announce) -> None:
        self._boundaries.append(boundary)
        announce({})

    def receive(self, activations: Activations) -> Callable[[], Boundary]:
        return self._boundaries.popleft


class InlineLink:
    """The values travel inside the message. Received arrays are read-only views of it."""

    def send(self, boundary: Boundary, announce: Announce) -> None:
        announce({name: _serialized(value) for name, value in boundary.items()})

    def receive(self, activations: Activations) -> Callable[[], Boundary]:
        return lambda: {name: _deserialized(tensor) for name, tensor in activations.items()}


class GlooLink:
    def __init__(self, group: ProcessGroup, on_error: Callable[[BaseException], None]) -> None:
        self._group, self._on_error = group, on_error
        self._sends = ThreadPoolExecutor(1, "sends")

    def send(self, boundary: Boundary, announce: Announce) -> None:
        self._sends.submit(self._finish, _post_sends(self._group, boundary, _CPU, announce))

    def receive(self, activations: Activations) -> Callable[[], Boundary]:
        tensors, works = _post_receives(self._group, activations, _CPU)

        def wait() -> Boundary:
            for work in works:
                work.wait()
            return tensors

        return wait

    def heartbeat(self, timeout_s: float, stop: threading.Event) -> None:
        """Both ends run this, and it raises if the link is cut."""
        rank, limit = self._group.rank(), timedelta(seconds=timeout_s + _HEARTBEAT_S)
        exchange = self._group.recv if rank else self._group.send
        while not stop.wait(0 if rank else _HEARTBEAT_S):
            exchange([torch.zeros(1)], 1 - rank, _HEARTBEAT_TAG).wait(limit)

    def _finish(self, works: list[Work]) -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            self._on_error(error)


class NcclLink:
    """It has no heartbeat, which would need tags. A cut shows when announced values do not come."""

    def __init__(
        self, group: ProcessGroup, device: torch.device, timeout_s: float, halted: threading.Event
    ) -> None:
        self._group, self._device, self._timeout_s, self._halted = group, device, timeout_s, halted

    def send(self, boundary: Boundary, announce: Announce) -> None:
        _post_sends(self._group, boundary, self._device, announce)  # NCCL keeps the tensors alive.

    def receive(self, activations: Activations) -> Callable[[], Boundary]:
        if any(tensor.data is not None for tensor in activations.values()):
            return InlineLink().receive(activations)  # The sender gave up on NCCL.
        with cuda.beside_steps(self._device):
            tensors, works = _post_receives(self._group, activations, self._device)

        def wait() -> Boundary:
            try:
                nccl.wait(works, self._timeout_s, self._halted)
            except RuntimeError as error:
                cause = one_line(error)
                raise PipelineError(f"its link to the previous stage is cut: {cause}") from error
            for tensor in tensors.values():
                cuda.keep_for_step(tensor)
            return tensors

        return wait


def _post_sends(
    group: ProcessGroup, boundary: Boundary, device: torch.device, announce: Announce
) -> list[Work]:
    tensors = on_device(boundary, device)
    announce(describe(tensors))
    return [group.send([tensor], 1, 0) for tensor in tensors.values() if tensor.numel()]


def _post_receives(
    group: ProcessGroup, activations: Activations, device: torch.device
) -> tuple[dict[str, torch.Tensor], list[Work]]:
    tensors = empty_like(activations, device)
    return tensors, [group.recv([tensor], 0, 0) for tensor in tensors.values() if tensor.numel()]


def on_device(boundary: Boundary, device: torch.device) -> dict[str, torch.Tensor]:
    return {
        name: (torch.tensor(value) if isinstance(value, np.ndarray) else value)
        .to(device)
        .contiguous()
        for name, value in boundary.items()
    }


def describe(tensors: Mapping[str, torch.Tensor]) -> Activations:
    return {
        name: TensorMessage(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in tensors.items()
    }


def empty_like(activations: Activations, device: torch.device) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device=device)
        for name, tensor in activations.items()
    }


def _serialized(value: Array) -> TensorMessage:
    is_bfloat16 = value.dtype is torch.bfloat16  # NumPy lacks it, so it goes as its bits.
    if not isinstance(value, np.ndarray):
        value = (value.view(torch.int16) if is_bfloat16 else value).cpu().numpy()
    dtype = "bfloat16" if is_bfloat16 else value.dtype.str
    return TensorMessage(dtype, value.shape, value.ravel().data)


def _deserialized(tensor: TensorMessage) -> Array:
    assert tensor.data is not None
    if tensor.dtype != "bfloat16":
        return np.ndarray(tensor.shape, tensor.dtype, tensor.data)
    return torch.tensor(np.ndarray(tensor.shape, np.int16, tensor.data)).view(torch.bfloat16)

"""How activations get from one layer range to the next.

A link describes the tensors in the batch's message. It either puts their values there too, or
sends the values by torch.distributed.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
import torch

from cluster.runtime.transport.messages import Activations, TensorMessage

Tensors = Mapping[str, Any]  # NumPy arrays or torch tensors.
Announce = Callable[[Activations], None]

_HEARTBEAT_S, _HEARTBEAT_TAG = 1.0, 1


class Link(Protocol):
    def send(self, boundary: Tensors, announce: Announce) -> None:
        """Calls `announce` with what goes in the message. It does not wait for the receiver."""

    def receive(self, activations: Activations) -> Callable[[], Tensors]:
        """Starts receiving, in the order sent. Returns a function that waits for the tensors."""


class DirectLink:
    """Between two ranges on one worker."""

    def __init__(self) -> None:
        self._boundaries = deque[Tensors]()

    def send(self, boundary: Tensors, announce: Announce) -> None:
        self._boundaries.append(boundary)
        announce({})

    def receive(self, activations: Activations) -> Callable[[], Tensors]:
        return self._boundaries.popleft


class InlineLink:
    """The values travel inside the message. Received arrays are read-only views of it."""

    def send(self, boundary: Tensors, announce: Announce) -> None:
        announce({name: _serialized(value) for name, value in boundary.items()})

    def receive(self, activations: Activations) -> Callable[[], Tensors]:
        return lambda: {name: _deserialized(tensor) for name, tensor in activations.items()}


class CollectiveLink:
    """Send and receive over a group of two, from its rank 0 to its rank 1.

    Each hop has a group of its own, used in one direction. A send never blocks, and a receive
    is posted as soon as it is announced, whatever the stage is computing. So no placement of
    ranges can make two workers wait for each other.
    """

    def __init__(
        self, group: Any, device: torch.device, on_error: Callable[[BaseException], None]
    ) -> None:
        self._group, self._device, self._on_error = group, device, on_error
        self._sends = ThreadPoolExecutor(1, "sends")
        # On the compute stream, a receive would wait for the previous step.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(self, boundary: Tensors, announce: Announce) -> None:
        tensors = on_device(boundary, self._device)
        announce(describe(tensors))  # First, since NCCL's first send waits for the receiver.
        works = [self._group.send([t], 1, 0) for t in tensors.values() if t.numel()]
        if self._stream is None:  # NCCL keeps a tensor alive itself.
            self._sends.submit(self._finish, works)

    def receive(self, activations: Activations) -> Callable[[], Tensors]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            tensors = empty_like(activations, self._device)
            works = [self._group.recv([t], 0, 0) for t in tensors.values() if t.numel()]

        def wait() -> Tensors:
            for work in works:
                work.wait()  # On a GPU it is the stream that waits, and not this thread.
            for tensor in tensors.values() if self._stream else ():
                tensor.record_stream(torch.cuda.current_stream(self._device))
            return tensors

        return wait

    def heartbeat(self, timeout_s: float, stop: threading.Event) -> None:
        """Both ends run this, and it raises if the link is cut. It needs tags, so not NCCL."""
        rank, limit = self._group.rank(), timedelta(seconds=timeout_s + _HEARTBEAT_S)
        exchange = self._group.recv if rank else self._group.send
        while not stop.wait(0 if rank else _HEARTBEAT_S):
            exchange([torch.zeros(1)], 1 - rank, _HEARTBEAT_TAG).wait(limit)

    def _finish(self, works: list[Any]) -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            self._on_error(error)


def on_device(boundary: Tensors, device: torch.device) -> dict[str, torch.Tensor]:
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


def _serialized(value: Any) -> TensorMessage:
    is_bfloat16 = value.dtype is torch.bfloat16  # NumPy lacks it, so it goes as its bits.
    if not isinstance(value, np.ndarray):
        value = (value.view(torch.int16) if is_bfloat16 else value).cpu().numpy()
    dtype = "bfloat16" if is_bfloat16 else value.dtype.str
    return TensorMessage(dtype, value.shape, value.ravel().data)


def _deserialized(tensor: TensorMessage) -> Any:
    assert tensor.data is not None
    if tensor.dtype != "bfloat16":
        return np.ndarray(tensor.shape, tensor.dtype, tensor.data)
    return torch.tensor(np.ndarray(tensor.shape, np.int16, tensor.data)).view(torch.bfloat16)

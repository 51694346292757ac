"""How a boundary gets from one worker to another.

A batch travels as a parcel. A link adds its `cargo` to the parcel: the tensors
themselves, or just their names and shapes while the tensors take another road.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
import torch

Tensors = Mapping[str, Any]  # NumPy arrays or torch tensors.
Forms = dict[str, tuple[str, tuple[int, ...]]]  # Each tensor's type and shape.
Announce = Callable[[Any], None]

_BEAT_S, _BEAT_TAG = 1.0, 1


class Link(Protocol):
    def send(self, boundary: Tensors, announce: Announce) -> None:
        """Calls `announce` with the cargo, and does not wait for the far end."""

    def receive(self, cargo: Any) -> Callable[[], Tensors]:
        """Begins the transfer, in the order sent. The result waits for it to end."""


class DirectLink:
    """Between two ranges on one worker."""

    def send(self, boundary: Tensors, announce: Announce) -> None:
        announce(boundary)

    def receive(self, cargo: Any) -> Callable[[], Tensors]:
        return lambda: cargo


class InlineLink:
    """Tensors ride in the parcel as NumPy arrays, which pickle faster than tensors."""

    def send(self, boundary: Tensors, announce: Announce) -> None:
        announce({name: self._packed(value) for name, value in boundary.items()})

    def receive(self, cargo: Any) -> Callable[[], Tensors]:
        return lambda: {name: self._unpacked(*packed) for name, packed in cargo.items()}

    @staticmethod
    def _packed(value: Any) -> tuple[np.ndarray, bool]:
        if isinstance(value, np.ndarray):
            return value, False
        disguised = value.dtype == torch.bfloat16  # NumPy has no such type.
        return (value.view(torch.int16) if disguised else value).cpu().numpy(), disguised

    @staticmethod
    def _unpacked(array: np.ndarray, disguised: bool) -> Any:
        return torch.tensor(array).view(torch.bfloat16) if disguised else array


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
        # On the stream that computes, a receive would wait for the step before it.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(self, boundary: Tensors, announce: Announce) -> None:
        tensors = on_device(boundary, self._device)
        announce(forms_of(tensors))  # First, since NCCL's first send waits for the receiver.
        works = [self._group.send([t], 1, 0) for t in tensors.values() if t.numel()]
        if self._stream is None:  # NCCL keeps a tensor alive itself.
            self._sends.submit(self._finish, works)

    def receive(self, cargo: Forms) -> Callable[[], Tensors]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            tensors = empty_like(cargo, self._device)
            works = [self._group.recv([t], 0, 0) for t in tensors.values() if t.numel()]

        def wait() -> Tensors:
            for work in works:
                work.wait()  # On a GPU it is the stream that waits, and not this thread.
            for tensor in tensors.values() if self._stream else ():
                tensor.record_stream(torch.cuda.current_stream(self._device))
            return tensors

        return wait

    def beat(self, timeout_s: float, stop: threading.Event) -> None:
        """Raises once the link is cut, busy or idle. Both ends call it. NCCL has no tags for it."""
        rank, limit = self._group.rank(), timedelta(seconds=timeout_s + _BEAT_S)
        exchange = self._group.recv if rank else self._group.send
        while not stop.wait(0 if rank else _BEAT_S):
            exchange([torch.zeros(1)], 1 - rank, _BEAT_TAG).wait(limit)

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


def forms_of(tensors: Mapping[str, torch.Tensor]) -> Forms:
    return {n: (str(t.dtype).removeprefix("torch."), tuple(t.shape)) for n, t in tensors.items()}


def empty_like(forms: Forms, device: torch.device) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        for name, (dtype, shape) in forms.items()
    }

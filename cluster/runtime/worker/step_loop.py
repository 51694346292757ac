"""One rank at work: take a batch in, run a layer range on it, and pass it on."""

import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

from cluster.errors import one_line
from cluster.messages import BatchResult, Chunk, Span
from cluster.model.stage import Stage
from cluster.runtime.transport import activations
from cluster.runtime.transport.activations import InlineLink, Link, Tensors
from cluster.runtime.transport.channel import WorkerChannel
from cluster.runtime.transport.messages import CANCELLED, BatchMessage, SessionSpec


class ReorderBuffer:
    """Ray keeps no order among calls to a threaded actor, so numbered items wait their turn."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._early: dict[int, Any] = {}
        self._turn = 0

    def admit(self, number: int, item: Any) -> Iterator[Any]:
        if number >= self._turn:  # Ray repeats a call whose connection broke.
            self._early[number] = item
        while self._turn in self._early:
            self._turn += 1
            yield self._early.pop(self._turn - 1)


class StepLoop:
    """Rank 0 of a stage holds its links. The other ranks follow it, step by step."""

    def __init__(
        self,
        assignment: SessionSpec,
        stage: Stage,
        group: Any,
        compute: Executor,
        halted: threading.Event,
        post: WorkerChannel,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._assignment, self.stage, self._group = assignment, stage, group
        self._compute, self._post, self._on_error = compute, post, on_error
        self._halted = halted
        self._links: dict[int, Link] = {0: InlineLink()}  # By the position that each leads to.
        self._reorder_buffers = {position: ReorderBuffer() for position in assignment.ranges}
        self._followers: list[Any] = []
        self._steps_led, self._orders = 0, ReorderBuffer()
        self.cancelled: deque[int] = deque(maxlen=256)  # Batch ids. Some come too late.

    def connect(self, position: int, link: Link) -> None:
        self._links[position] = link

    def lead(self, followers: list[Any]) -> None:
        self._followers = followers

    def receive(self, position: int, message: BatchMessage) -> None:
        reorder_buffer = self._reorder_buffers[position]
        with self._guarded(), reorder_buffer.lock:
            for ready in reorder_buffer.admit(message.number, message):
                boundary = self._links[position].receive(ready.cargo)
                self._submit(self._lead, position, ready, boundary)

    def follow(
        self, number: int, position: int, chunks: list[Chunk], forms: activations.Forms
    ) -> None:
        with self._orders.lock:
            for order in self._orders.admit(number, (position, chunks, forms)):
                self._submit(self._follow, *order)

    def _submit(self, work: Callable[..., None], *args: Any) -> None:
        def unless_halted() -> None:
            if not self._halted.is_set():
                with self._guarded():
                    work(*args)

        self._compute.submit(unless_halted)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # The batch is lost, and nobody waits on this call.
            self._on_error(error)

    def _lead(self, position: int, message: BatchMessage, wait: Callable[[], Tensors]) -> None:
        _, batch, _, spans, error = message
        boundary, start_s = wait(), time.time()
        output: Any = {}
        error = CANCELLED if batch.id in self.cancelled else error
        if not error:
            try:
                output = self._step(position, batch.chunks, boundary)
            except Exception as cause:
                if self._followers:  # They are left in the middle of a sum, for good.
                    raise
                error = f"{self._assignment.name} failed: {one_line(cause)}"
        spans.append(Span(start_s, time.time(), sum(part.nbytes for part in boundary.values())))
        if link := self._links.get(position + 1):
            link.send(output, partial(self._announce, position + 1, message._replace(error=error)))
        else:
            self._post.finish(BatchResult(batch.id, output or [], error, spans))

    def _announce(self, position: int, message: BatchMessage, cargo: Any) -> None:
        message = message._replace(cargo=cargo)
        if position in self._assignment.ranges:
            self.receive(position, message)
        else:
            self._post.forward(position, message)

    def _step(self, position: int, chunks: list[Chunk], boundary: Tensors) -> Any:
        if self._followers:
            boundary = activations.on_device(boundary, self.stage.device)
            order = pickle.dumps(
                (self._steps_led, position, chunks, activations.forms_of(boundary))
            )
            self._steps_led += 1
            for follower in self._followers:
                follower.follow.remote(self._assignment.epoch, order)
            self._broadcast(boundary)
        return self.stage.step(self._assignment.ranges[position], chunks, boundary)

    def _follow(self, position: int, chunks: list[Chunk], forms: activations.Forms) -> None:
        self._broadcast(boundary := activations.empty_like(forms, self.stage.device))
        self.stage.forward(self._assignment.ranges[position], chunks, boundary)

    def _broadcast(self, boundary: Tensors) -> None:
        for tensor in boundary.values():
            self._group.broadcast([tensor]).wait()

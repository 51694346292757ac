"""One rank at work: receive a batch, run a layer range on it, and send it on."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

from cluster.errors import one_line
from cluster.kernels.gpu import cuda
from cluster.messages import BatchResult, Chunk, Span
from cluster.model.stage import Stage
from cluster.runtime.transport import activations, messages
from cluster.runtime.transport.activations import InlineLink, Link, Tensors
from cluster.runtime.transport.channel import WorkerChannel
from cluster.runtime.transport.messages import (
    CANCELLED,
    Activations,
    BatchMessage,
    FollowMessage,
    SessionSpec,
)
from cluster.runtime.transport.ordering import ReorderBuffer
from cluster.runtime.transport.peer import Peer


class StepLoop:
    """Rank 0 of a stage holds its links, and tells the other ranks, its followers, what to run."""

    def __init__(
        self,
        spec: SessionSpec,
        stage: Stage,
        group: Any,
        compute: Executor,
        halted: threading.Event,
        channel: WorkerChannel,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._spec, self.stage, self._group = spec, stage, group
        self._compute, self._channel, self._on_error = compute, channel, on_error
        self._halted, self._ranges = halted, spec.ranges
        self._links: dict[int, Link] = {0: InlineLink()}  # By the position that they feed.
        self._inboxes = {position: ReorderBuffer[BatchMessage]() for position in spec.ranges}
        self._followers: list[Peer] = []
        self._steps_led, self._follow_inbox = 0, ReorderBuffer[FollowMessage]()
        # Batch ids. Bounded, since an id that arrives after its batch is never looked up.
        self.cancelled: deque[int] = deque(maxlen=256)

    def connect(self, links: Mapping[int, Link], followers: list[Peer]) -> None:
        self._links |= links
        self._followers = followers

    def receive(self, position: int, message: BatchMessage) -> None:
        inbox = self._inboxes[position]
        with self._reporting_errors(), inbox.lock:
            for ready in inbox.admit(message.number, message):
                wait_for_input = self._links[position].receive(ready.activations)
                self._submit(self._run, position, ready, wait_for_input)

    def follow(self, encoded: bytes) -> None:
        message = messages.decode_follow(encoded)
        with self._follow_inbox.lock:
            for ready in self._follow_inbox.admit(message.number, message):
                self._submit(self._run_as_follower, ready)

    def _submit(self, work: Callable[..., None], *args: Any) -> None:
        def unless_halted() -> None:
            if not self._halted.is_set():
                with self._reporting_errors():
                    work(*args)

        self._compute.submit(unless_halted)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # No caller waits for this, so the heartbeat reports it.
            self._on_error(error)

    def _run(
        self, position: int, message: BatchMessage, wait_for_input: Callable[[], Tensors]
    ) -> None:
        boundary, chunks = wait_for_input(), message.batch.chunks
        is_last = position + 1 == self._spec.range_count
        if is_last and message.has_edits:
            if not (edits := self._channel.edits.take(message.number)):
                return  # Halted.
            chunks = messages.with_edits(chunks, edits.edits)
        start_s, began = time.time(), time.monotonic()
        output: Any = {}
        if message.batch.id in self.cancelled:
            message.error = CANCELLED
        if not message.error:
            try:
                boundary = self._lead(position, message.batch.chunks, boundary)
                output = self.stage.step(self._ranges[position], chunks, boundary)
            except Exception as error:
                if self._followers:  # They are stuck in an all-reduce, so the stage is lost.
                    raise
                message.error = f"{self._spec.name} failed: {one_line(error)}"
        # A GPU's work outlasts its launch, and the span must cover it. Reading samples has waited
        # already. An error that leaves the GPU unusable is raised here, so no batch is retried.
        if not (is_last and output):
            cuda.finish(self.stage.device)
        end_s = start_s + time.monotonic() - began
        message.spans.append(Span(start_s, end_s, sum(part.nbytes for part in boundary.values())))
        if is_last:
            result = BatchResult(message.batch.id, output or [], message.error, message.spans)
            self._channel.send_result(result)
        else:
            self._links[position + 1].send(output, partial(self._send, position + 1, message))

    def _send(self, position: int, message: BatchMessage, output: Activations) -> None:
        message.activations, message.batch = output, messages.without_image_files(message.batch)
        if position in self._ranges:
            self.receive(position, message)
        else:
            self._channel.send_batch(position, message)

    def _lead(self, position: int, chunks: list[Chunk], boundary: Tensors) -> Tensors:
        """Start the same step on any followers. Returns the input as they have it."""
        if not self._followers:
            return boundary
        boundary = activations.on_device(boundary, self.stage.device)
        message = FollowMessage(self._steps_led, position, chunks, activations.describe(boundary))
        self._steps_led += 1
        encoded = messages.encode(message)
        for follower in self._followers:
            follower.send_follow(self._spec.epoch, encoded)
        self._broadcast(boundary)
        return boundary

    def _run_as_follower(self, message: FollowMessage) -> None:
        self._broadcast(boundary := activations.empty_like(message.activations, self.stage.device))
        self.stage.forward(self._ranges[message.position], message.chunks, boundary)

    def _broadcast(self, boundary: Tensors) -> None:
        for tensor in boundary.values():
            self._group.broadcast([tensor]).wait()

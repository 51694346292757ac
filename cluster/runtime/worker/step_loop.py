"""One rank at work: receive a batch, run a layer range on it, and send it on."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

from torch import Tensor
from torch.distributed import ProcessGroup

from cluster.errors import one_line
from cluster.kernels.gpu import cuda
from cluster.messages import BatchResult, Chunk, Sample, Span
from cluster.model.backends.base import Boundary
from cluster.model.stage import Stage
from cluster.runtime.transport import activations, messages
from cluster.runtime.transport.activations import ActivationLink, InlineLink
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.messages import (
    CANCELLED,
    Activations,
    BatchMessage,
    EditsMessage,
    FollowMessage,
    SessionSpec,
    StepMessage,
)


class StepLoop:
    """Rank 0 of a stage holds its links, and tells the other ranks, its followers, what to run."""

    def __init__(
        self,
        spec: SessionSpec,
        stage: Stage,
        group: ProcessGroup | None,
        compute: Executor,
        halted: threading.Event,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._spec, self.stage, self._group = spec, stage, group
        self._compute, self._halted, self._on_error = compute, halted, on_error
        self._ranges, self.to_engine = spec.ranges, Future[Connection]()
        # Both are by the position that they feed.
        self.links: dict[int, ActivationLink] = {0: InlineLink()}
        self.onward: dict[int, Connection] = {}
        self.followers: list[Connection] = []
        self._edits = queue.SimpleQueue[EditsMessage | None]()
        # Batch ids. Bounded, since an id that arrives after its batch is never looked up.
        self.cancelled: deque[int] = deque(maxlen=256)

    def receive(self, message: StepMessage) -> None:
        if isinstance(message, BatchMessage):
            wait_for_input = self.links[message.position].receive(message.activations)
            self._compute.submit(self._unless_halted, partial(self._run, message, wait_for_input))
        elif isinstance(message, EditsMessage):
            self._edits.put(message)
        elif isinstance(message, FollowMessage):
            self._compute.submit(self._unless_halted, partial(self._run_as_follower, message))
        else:
            self.cancelled.extend(message.batch_ids)

    def end_waits(self) -> None:
        self._edits.put(None)
        self.to_engine.cancel()

    def _unless_halted(self, work: Callable[[], None]) -> None:
        try:
            if not self._halted.is_set():
                work()
        except BaseException as error:  # No caller waits for this, so the heartbeat reports it.
            self._on_error(error)

    def _run(self, message: BatchMessage, wait_for_input: Callable[[], Boundary]) -> None:
        position, boundary, chunks = message.position, wait_for_input(), message.batch.chunks
        is_last = position + 1 == self._spec.range_count
        if is_last and message.has_edits:
            if not (edits := self._edits.get()):
                return  # Halted.
            chunks = messages.with_edits(chunks, edits.edits)
        start_s, began = time.time(), time.monotonic()
        output: Boundary | list[Sample] = [] if is_last else {}
        if message.batch.id in self.cancelled:
            message.error = CANCELLED
        if not message.error:
            try:
                boundary = self._lead(position, message.batch.chunks, boundary)
                output = self.stage.step(self._ranges[position], chunks, boundary)
            except Exception as error:
                if self.followers:  # They are stuck in an all-reduce, so the stage is lost.
                    raise
                message.error = f"{self._spec.name} failed: {one_line(error)}"
        # A GPU's work outlasts its launch, and the span must cover it. Reading samples has waited
        # already. An error that leaves the GPU unusable is raised here, so no batch is retried.
        if not (is_last and output):
            cuda.finish(self.stage.device)
        end_s = start_s + time.monotonic() - began
        message.spans.append(Span(start_s, end_s, sum(part.nbytes for part in boundary.values())))
        if isinstance(output, list):
            result = BatchResult(message.batch.id, output, message.error, message.spans)
            self.to_engine.result().post(result)
        else:
            self.links[position + 1].send(output, partial(self._send, position + 1, message))

    def _send(self, position: int, message: BatchMessage, output: Activations) -> None:
        message.position, message.activations = position, output
        message.batch = messages.without_image_files(message.batch)
        if position in self._ranges:
            self.receive(message)
        else:
            self.onward[position].post(message)

    def _lead(self, position: int, chunks: list[Chunk], boundary: Boundary) -> Boundary:
        """Start the same step on any followers. Returns the input as they have it."""
        if not self.followers:
            return boundary
        tensors = activations.on_device(boundary, self.stage.device)
        for follower in self.followers:
            follower.post(FollowMessage(position, chunks, activations.describe(tensors)))
        self._broadcast(tensors)
        return tensors

    def _run_as_follower(self, message: FollowMessage) -> None:
        self._broadcast(boundary := activations.empty_like(message.activations, self.stage.device))
        self.stage.forward(self._ranges[message.position], message.chunks, boundary)

    def _broadcast(self, boundary: dict[str, Tensor]) -> None:
        assert self._group
        for tensor in boundary.values():
            self._group.broadcast([tensor]).wait()

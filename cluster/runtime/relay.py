"""One rank at work: take a batch in, run a layer range on it, and pass it on."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import torch

from cluster.errors import one_line
from cluster.messages import BatchResult, Chunk, Span
from cluster.model.stage import Stage
from cluster.runtime import links
from cluster.runtime.groups import Rendezvous
from cluster.runtime.links import CollectiveLink, DirectLink, Link, RayLink, Tensors
from cluster.runtime.orders import Assignment, Hop, Parcel


class Turnstile:
    """Ray keeps no order among calls to a threaded actor, so numbered items wait their turn."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._early: dict[int, Any] = {}
        self._turn = 0

    def admit(self, number: int, item: Any) -> Iterator[Any]:
        self._early[number] = item
        while self._turn in self._early:
            self._turn += 1
            yield self._early.pop(self._turn - 1)


class Relay:
    """Rank 0 of a stage holds its links. The other ranks follow it, step by step."""

    def __init__(
        self,
        assignment: Assignment,
        stage: Stage,
        group: Any,
        compute: Executor,
        on_result: Callable[[BatchResult], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._assignment, self.stage, self._group = assignment, stage, group
        self._compute, self._on_result, self._on_error = compute, on_result, on_error
        self._links: dict[int, Link] = {0: RayLink()}  # By the position that each leads to.
        self._next: dict[int, Any] = {}
        self._turnstiles = {position: Turnstile() for position in assignment.ranges}
        self._followers: list[Any] = []
        self._steps_led, self._orders = 0, Turnstile()

    def connect(self, hops: list[Hop], followers: list[Any], meeting: Rendezvous | None) -> None:
        """Every worker takes its hops in the order of execution, so all can form."""
        self._followers = followers
        for position, kind, receiver in hops:
            receives = position in self._assignment.ranges
            self._next[position] = receiver
            if kind in ("direct", "ray"):
                self._links[position] = DirectLink() if kind == "direct" else RayLink()
                continue
            assert meeting
            device = self.stage.device if kind == "nccl" else torch.device("cpu")
            group = meeting.join(f"link {position}", int(receives), 2, device)
            self._links[position] = CollectiveLink(group, device, self._on_error)

    def receive(self, position: int, parcel: Parcel) -> None:
        turnstile = self._turnstiles[position]
        with turnstile.lock:
            for ready in turnstile.admit(parcel.batch.id, parcel):
                boundary = self._links[position].receive(ready.cargo)
                self._submit(self._lead, position, ready, boundary)

    def follow(self, number: int, position: int, chunks: list[Chunk], forms: links.Forms) -> None:
        with self._orders.lock:
            for order in self._orders.admit(number, (position, chunks, forms)):
                self._submit(self._follow, *order)

    def _submit(self, work: Callable[..., None], *args: Any) -> None:
        def guarded() -> None:
            try:
                work(*args)
            except BaseException as error:  # The batch is lost, so the pipeline must hear of it.
                self._on_error(error)

        self._compute.submit(guarded)

    def _lead(self, position: int, parcel: Parcel, wait: Callable[[], Tensors]) -> None:
        batch, _, spans, error = parcel
        boundary, start_s = wait(), time.time()
        output: Any = {}
        if not error:
            try:
                output = self._step(position, batch.chunks, boundary)
            except Exception as cause:
                if self._followers:  # They are left in the middle of a sum, for good.
                    raise
                error = f"{self._assignment.name} failed: {one_line(cause)}"
        spans.append(Span(start_s, time.time()))
        if link := self._links.get(position + 1):
            link.send(
                output, partial(self._announce, position + 1, Parcel(batch, {}, spans, error))
            )
        else:
            self._on_result(BatchResult(batch.id, output or [], error, spans))

    def _announce(self, position: int, parcel: Parcel, cargo: Any) -> None:
        parcel = parcel._replace(cargo=cargo)
        if position in self._assignment.ranges:
            self.receive(position, parcel)
        else:
            self._next[position].receive.remote(position, parcel.packed())

    def _step(self, position: int, chunks: list[Chunk], boundary: Tensors) -> Any:
        if self._followers:
            boundary = links.on_device(boundary, self.stage.device)
            order = pickle.dumps((self._steps_led, position, chunks, links.forms_of(boundary)))
            self._steps_led += 1
            for follower in self._followers:
                follower.follow.remote(order)
            self._broadcast(boundary)
        return self.stage.step(self._assignment.ranges[position], chunks, boundary)

    def _follow(self, position: int, chunks: list[Chunk], forms: links.Forms) -> None:
        self._broadcast(boundary := links.empty_like(forms, self.stage.device))
        self.stage.forward(self._assignment.ranges[position], chunks, boundary)

    def _broadcast(self, boundary: Tensors) -> None:
        for tensor in boundary.values():
            self._group.broadcast([tensor]).wait()

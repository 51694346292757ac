"""The `EngineClient` of a front that outlives its engines. It does no I/O of its own."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import NamedTuple

from cluster.config import PipelineSettings
from cluster.engine_client import Submission, TokenOutput
from cluster.engine_status import BatchTrace, Description, EngineStatus
from cluster.errors import GenerationError, PipelineError
from serving.engines.absent import absent_description
from serving.engines.messages import Hello
from serving.engines.remote import Connect, EngineLostError, RemoteEngine

_FAILOVER_S = 60  # With no engine for this long, the cluster counts as unable to recover.
_LOOK_S = 1
_MOST_LOSSES = 10  # With no token between them. The request may be what ends the engines.


class Whereabouts(NamedTuple):
    """Where a model's engines are, as the machine's daemon knows it."""

    host: str | None = None  # When this or `pin` changes, the old engines are gone.
    pin: str = ""
    ports: Mapping[int, int] = {}  # By replica. One that is left out may still be there.
    was_served: bool = False  # If not, requests are refused until it has started.
    why: str = ""  # There is no engine, if there is none.


class Engines:
    """A stream goes to the replica with the least load, and from a lost engine to the next."""

    def __init__(self, settings: PipelineSettings, route: str, connect: Connect) -> None:
        self._settings, self._route = settings, route
        self._changed, self._where = asyncio.Event(), Whereabouts()
        self.replicas = [
            RemoteEngine(connect, self._check, self._on_change)
            for _ in range(settings.cluster.replicas)
        ]
        self.hello: Hello | None = None
        self._known = EngineStatus("", "", False, 0, 0, 0, 0)  # The last sizes that were told.
        self._has_served = False
        self._held, self._is_held_for_good = "", False
        self._stopping = self._closed = ""
        self._open: dict[int, list[int]] = {}  # The tokens of each open submission.

    def follow(self, where: Whereabouts) -> None:
        if self._closed:
            return
        old, self._where = self._where, where
        self._has_served |= where.was_served
        for number, replica in enumerate(self.replicas):
            if where.host != old.host:
                replica.let_go(f"the head at {old.host} is gone")
            elif where.pin != old.pin:
                replica.let_go("the cluster's secrets have changed")
            if where.host and (port := where.ports.get(number)) and port != replica.port:
                replica.move_to(where.host, port)
        self._on_change()

    def hold(self, why: str, is_stuck: bool = False) -> None:
        """Requests wait for something of the front's own, until `why` is empty."""
        self._held, self._is_held_for_good = why, is_stuck
        self._on_change()

    async def changed(self) -> None:
        await self._changed.wait()

    async def available(self) -> None:
        if self._stopping:
            raise self._not_ready()
        await self._usable()

    async def generate(
        self, submissions: Sequence[Submission]
    ) -> AsyncGenerator[list[TokenOutput], None]:
        self._open |= {asked.id: list(asked.answered) for asked in submissions}
        losses = 0
        try:
            while losses < _MOST_LOSSES:
                replica = await self._usable()
                rest = [
                    asked._replace(answered=tuple(self._open[asked.id]))
                    for asked in submissions
                    if asked.id in self._open
                ]
                try:
                    async with contextlib.aclosing(replica.generate(rest)) as stream:
                        async for outputs in stream:
                            losses = 0
                            yield self._taken(outputs)
                except EngineLostError:
                    losses += 1
                except PipelineError:  # Its engine cannot recover.
                    if self._least_loaded() in (None, replica):
                        raise
                    losses += 1
            raise GenerationError(f"{losses} engines in turn were lost while this request ran")
        finally:
            for asked in submissions:
                self._open.pop(asked.id, None)

    def cancel(self, *ids: int) -> None:
        if open_ids := [id_ for id_ in ids if self._open.pop(id_, None) is not None]:
            for replica in self.replicas:
                replica.cancel(*open_ids)

    def status(self) -> EngineStatus:
        each = list(map(self._status_of, self.replicas))
        best = min(each, key=lambda status: (status.state != "ready", status.has_given_up))
        alike = [status for status in each if status.state == best.state]
        return best._replace(
            context=min(status.context for status in alike),
            max_running=sum(status.max_running for status in alike),
            waiting=sum(status.waiting for status in alike),
        )

    async def look(self, with_trace: bool = False) -> list["Replica"]:
        """Each replica, with what it tells brought up to date."""
        await asyncio.gather(*(replica.refresh(with_trace) for replica in self.replicas))
        return [Replica(self, number) for number in range(len(self.replicas))]

    def describe(self, number: int = 0) -> Description:
        """As of the last `look`, but for the state."""
        replica = self.replicas[number]
        status, known = self._status_of(replica), replica.description
        if not (known and replica.status):
            known = absent_description(self._settings, number, status.max_model_len, known)
        return {**known, "state": status.state, "detail": status.detail}

    def trace(self) -> list[BatchTrace]:
        return self.replicas[0].timeline

    async def repartition(self, split: Mapping[str, object]) -> None:
        for replica in self.replicas:
            await replica.repartition(split)

    async def drain(self, node: str, undo: bool = False) -> None:
        for replica in self.replicas:
            await replica.drain(node, undo)

    def stop_admitting(self, why: str) -> None:
        self._stopping = why
        for replica in self.replicas:
            replica.finish()
        self._on_change()

    def close(self, why: str = "the pipeline was closed") -> None:
        self._closed = self._closed or why
        for replica in self.replicas:
            replica.let_go(why)

    def _taken(self, outputs: list[TokenOutput]) -> list[TokenOutput]:
        for output in outputs:
            if output.finish:
                self._open.pop(output.id, None)
            elif (tokens := self._open.get(output.id)) is not None:
                tokens.append(output.sample.token_id)
        return outputs

    async def _usable(self) -> RemoteEngine:
        """It gives up after `recovery_wait`, unless a recovery is under way."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._settings.cluster.recovery_wait
        while not (replica := self._least_loaded()):
            has_waited = clock() >= deadline and self.status().has_given_up
            if has_waited or self._closed or not self._has_served:
                raise self._not_ready()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S):
                    await self.changed()
        return replica

    def _least_loaded(self) -> RemoteEngine | None:
        """Of equals it takes the first, so that one conversation stays with its prefix cache."""
        # If both are stopping, the engine is waiting for this front's last requests.
        states = ("ready", "stopping") if self._stopping else ("ready",)
        usable = (
            r for r in self.replicas if r.status and r.status.state in states and r.has_served
        )
        return None if self._held else min(usable, key=lambda one: one.load, default=None)

    def _status_of(self, replica: RemoteEngine) -> EngineStatus:
        down = "recovering" if self._has_served else "starting"
        if not (status := replica.status):
            absent_s = asyncio.get_running_loop().time() - replica.absent_since
            reasons = filter(None, (replica.why_absent, self._where.why))
            detail = "; ".join(reasons) or "connecting to the engine"
            status = self._known._replace(
                state=down, detail=detail, has_given_up=absent_s >= _FAILOVER_S, waiting=0
            )
        elif status.state == "stopping":
            status = status._replace(state=down, detail="its engine is making way for another")
        elif status.state == "starting":
            status = status._replace(state=down)
        elif self._held and status.state == "ready":
            has_given_up = self._is_held_for_good
            status = status._replace(state="starting", detail=self._held, has_given_up=has_given_up)
        if self._closed or self._stopping:
            state = "closed" if self._closed else "stopping"
            return status._replace(state=state, detail=self._closed or self._stopping)
        return status

    def _not_ready(self) -> PipelineError:
        state, detail, *_ = self.status()
        return PipelineError(self._closed or f"the pipeline is not ready ({state}): {detail}")

    def _check(self, hello: Hello) -> None:
        """A port that was ours may have gone to another model's engine."""
        if hello.route != self._route or hello.source != (self.hello or hello).source:
            raise PipelineError("another model's engine has its port")
        self.hello = hello

    def _on_change(self) -> None:
        for replica in self.replicas:
            self._known = replica.status or self._known
            self._has_served |= replica.has_served
        self._changed.set()
        self._changed.clear()


class Replica:
    """One of them, for the routes that inspect or change a pipeline."""

    def __init__(self, engines: Engines, number: int) -> None:
        self._engines, self._number, self._remote = engines, number, engines.replicas[number]
        self.repartition, self.drain = self._remote.repartition, self._remote.drain

    def describe(self) -> Description:
        return self._engines.describe(self._number)

    def trace(self) -> list[BatchTrace]:
        return self._remote.timeline

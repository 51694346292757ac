"""Deploy the listing whose id is the argument, and tell the head's daemon how it does.

What it prints goes into every member's log.
"""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable

import ray

from cluster.config.settings import from_stored
from cluster.engine_status import CoverDescription, Description
from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.runtime.membership import client
from cluster.runtime.membership.presence import ServerNote
from cluster.runtime.membership.view import AskModel, AskView, StopListing, TellServer, View
from cluster.runtime.membership.wire import BlockingLine
from cluster.runtime.pinned_model import unpack
from cluster.runtime.ray_env.connect import connected
from cluster.runtime.transport.peer import LinkError
from serving.deploy.owner import LOG_TIME, States
from serving.deploy.server import Server, serving

_STARTING_S, _READY_S = 0.2, 1.5  # Between polls.
_MEMBERS_S, _FAILED_S = 30, 5


class Runner:
    def __init__(self, line: BlockingLine, listing: str) -> None:
        self._line, self._id, self._view = line, listing, line.ask(AskView())
        self._model = line.ask(AskModel(listing))
        [self._listing] = (one for one in self._view.listings if one.id == listing)
        self._note, self._job, self._steps = ServerNote(self._listing.route, ""), "", 0

    def run(self) -> None:
        try:
            self._serve()
        except LinkError:
            raise
        except Exception as error:  # Of any kind, or `serve` would wait for ever.
            if not isinstance(error, StagecoachError):
                traceback.print_exc()
            is_final, why = self._id not in self._view.served, one_line(error)
            _say(f"{self._listing.name} {'did not start' if is_final else 'is down'}: {why}")
            self._tell(ServerNote(self._listing.route, "failed" if is_final else self._state, why))
            self._wait(lambda _: False, _FAILED_S)  # For its command to read why.
            if is_final:
                self._line.ask(StopListing(self._id, 0))

    @property
    def _state(self) -> str:
        return "recovering" if self._id in self._view.served else "starting"

    def _serve(self) -> None:
        route = self._listing.route
        self._report("starting Ray")
        self._wait(lambda view: view.ray_address)
        # The plan should see the members that are on their way, and a stopped server's memory free.
        self._wait(lambda view: all(one.state != "starting" for one in view.members), _MEMBERS_S)
        self._wait(lambda view: sum(note.route == route for note in view.servers.values()) <= 1)
        if self._id in self._view.stopped:
            return
        settings = from_stored(self._listing.settings | {"address": self._view.ray_address})
        with connected(settings.cluster.address):
            self._job = ray.get_runtime_context().get_job_id()
            model, length = unpack(self._model, settings), self._view.served.get(self._id)
            settings = settings.updated(max_model_len=length) if length else settings
            with serving(model, settings, self._report, bool(length), behind_fronts=True) as server:
                server.on_log = lambda line: print(line, flush=True)
                self._follow(server, settings.cluster.replicas)
                server.finish(self._view.stopped[self._id])
        _say(f"{self._listing.name} has stopped")

    def _follow(self, server: Server, replicas: int) -> None:
        while self._id not in self._view.stopped:
            states = server.states()
            for state in states.values():
                # One of several is replaced, but that would not cure a first start.
                if state["state"] == "failed" and (replicas == 1 or self._state == "starting"):
                    raise PipelineError(state["detail"])
            self._tell(self._noted(states, replicas))
            server.status()
            self._wait(lambda _: False, _READY_S if self._note.state == "ready" else _STARTING_S)

    def _noted(self, states: States, replicas: int) -> ServerNote:
        ready = [state for state in states.values() if state["state"] == "ready"]
        is_ready = len(ready) >= (replicas if self._state == "starting" else 1)
        waiting = (state["detail"] for state in states.values() if state["state"] != "ready")
        before, self._steps = self._steps, sum(state["steps"] for state in states.values())
        is_same = is_ready and self._note.state == "ready"
        return ServerNote(
            self._listing.route,
            "ready" if is_ready else self._state,
            "" if is_ready else next(waiting, "starting the engine"),
            {replica: port for replica, state in states.items() if (port := state["engine_port"])},
            self._note.descriptions if is_same else [dict(states[one]) for one in sorted(states)],
            min((state["max_model_len"] for state in ready), default=0),
            self._steps > before,
            max((_uncovered_bytes(state, self._view.head_host) for state in ready), default=0),
            any(_is_covering(state["cover"]) for state in ready),
            self._job,
        )

    def _report(self, detail: str) -> None:
        self._tell(ServerNote(self._listing.route, self._state, detail, job=self._job))

    def _tell(self, note: ServerNote) -> None:
        if note != self._note:
            self._note = note
            self._line.ask(TellServer(self._id, note))

    def _wait(self, is_done: Callable[[View], object], most_s: float = float("inf")) -> None:
        """It also ends once the listing is stopped."""
        deadline, self._view = time.monotonic() + most_s, self._line.ask(AskView())
        while not (is_done(self._view) or self._id in self._view.stopped):
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            self._view = self._line.ask(AskView(self._view.revision, min(left_s, _FAILED_S)))


def _uncovered_bytes(state: Description, host: str | None) -> int:
    return sum(one["missing_bytes"] for one in state["cover"]["losses"] if one["address"] == host)


def _is_covering(cover: CoverDescription) -> bool:
    return cover["is_on"] and bool(cover["pending_bytes"] or not cover["losses"])


def _say(text: str) -> None:
    print(time.strftime(LOG_TIME), text, flush=True)


if __name__ == "__main__":
    with contextlib.suppress(StagecoachError), client.daemon() as daemon:
        Runner(daemon, sys.argv[1]).run()

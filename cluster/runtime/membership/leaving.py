"""`down`: let the cluster finish with this machine, and end what `up` or `join` started."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable

from cluster.errors import PipelineError
from cluster.plan.choosing.shortfall import size
from cluster.runtime.membership import client, lifecycle, processes, record
from cluster.runtime.membership.view import BeginLeaving, Depart, View
from cluster.runtime.membership.wire import BlockingLine
from cluster.runtime.transport.peer import LinkError

_POLL_S = 0.5
_ENDING = "waiting for jobs to end, which `--force` does not"
_FORCE = "The node stays: `stagecoach down --force` ends it anyway"
_LEFT = "it ran `stagecoach down`"
_FLUSH_S, _END_S, _FORCED_S = 5, 20, 5


def down(force: bool, timeout_s: float, report: Callable[[str], None]) -> View | bool:
    """The cluster as this machine last saw it, or else whether anything was running."""
    with record.changing():
        result: View | bool = bool(processes.members())
        if lifecycle.is_running() and record.recorded():
            asking = client.daemon(_FORCED_S) if force else client.daemon()
            with contextlib.suppress(LinkError), asking as line:
                result = view = next(client.views(line))
                if not force:
                    _pass_on_weights(line, timeout_s, report)
                    _let_pipelines_go(view, timeout_s, report)
                    line.ask(BeginLeaving())
                    report("finishing open requests")
                    wait_s = max((one.shutdown_wait for one in view.listings), default=0)
                    with contextlib.suppress(PipelineError):
                        client.view_when(line, _is_quiet, wait_s + _FLUSH_S, "")
                record.mark_unfinished()  # From here on, the next command would end the rest.
                line.ask(Depart(_LEFT))
                deadline = time.monotonic() + _END_S  # If it is killed, systemd starts another.
                while processes.members() and time.monotonic() < deadline:
                    time.sleep(0.1)
        lifecycle.end()
        machine, roster = record.recorded(), record.stored_roster()
        if not roster:
            record.forget()
        elif machine and (own := roster.members.get(machine.id)) and not own.absence:
            record.store(roster.with_changed(machine.id, absence=_LEFT))
        return result


def _is_quiet(view: View) -> bool:
    return not (view.front and view.front.listings)


def _pass_on_weights(line: BlockingLine, timeout_s: float, report: Callable[[str], None]) -> None:
    """A head waits while what only it has is copied to those that will take over."""
    deadline = time.monotonic() + timeout_s
    for view in client.views(line, 1):
        notes = view.servers.values()
        if not view.own.is_head or sum(one.state == "ready" for one in view.members) < 2:
            return
        missing = sum(note.uncovered_bytes for note in notes)
        if time.monotonic() > deadline or not any(note.is_covering for note in notes):
            break
        report("copying weights to the others, which `--force` does not wait for")
    if missing:
        warnings.warn(
            f"only this machine has {size(missing)} of the model, so the others need it or the Hub",
            stacklevel=1,
        )


def _let_pipelines_go(view: View, timeout_s: float, report: Callable[[str], None]) -> None:
    """Layers move off a member. A head's listings pass to the next, but its jobs cannot."""
    roster, head = record.stored_roster(), view.head
    if not (view.ray_address and roster and head and head.state == "ready"):
        return
    os.environ.update(record.ray_variables(roster.secrets))
    import ray  # It is slow to import, and reads those variables.

    from cluster.runtime.ray_env import compat, departures
    from cluster.runtime.ray_env.connect import connected

    def is_needed() -> bool:
        listed = {note.job for note in view.servers.values()} | compat.ended_jobs()
        return any(
            actor["State"] != "DEAD"
            and actor["ActorClassName"] in ("StageWorker", "Owner")
            and (actor["JobID"] not in listed if is_head else actor["Address"]["NodeID"] == who)
            for actor in compat.actor_table()
        )

    with connected(view.ray_address):
        is_head = head.id == view.me
        who = departures.EVERYONE if is_head else ray.get_runtime_context().get_node_id()
        deadline = time.monotonic() + timeout_s
        departures.announce(who)
        try:
            while is_needed():
                report(_ENDING if is_head else "moving layers away")
                if why := departures.objection(who):
                    raise PipelineError(f"{why}. {_FORCE}")
                if time.monotonic() > deadline:
                    raise PipelineError(f"a pipeline still runs after {timeout_s:g} s. {_FORCE}")
                time.sleep(_POLL_S)
        except BaseException:
            departures.withdraw(who)
            raise
        record.mark_unfinished()
        departures.confirm(who)

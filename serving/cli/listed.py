"""`serve` on a member: the cluster serves the model, and the command only follows it."""

import contextlib
import secrets
import time
from collections.abc import Callable

from cluster.config import Settings
from cluster.config.settings import as_stored
from cluster.errors import ConfigError, PipelineError
from cluster.runtime.membership import client
from cluster.runtime.membership.roster import Listing
from cluster.runtime.membership.view import (
    AddListing,
    AskLog,
    AskView,
    StopListing,
    View,
    check_room,
)
from cluster.runtime.membership.wire import BlockingLine
from cluster.runtime.transport.peer import LinkError
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import note

_TICK_S, _LAST_REPORT_S = 0.25, 20


def listing_for(settings: Settings, view: View, is_detached: bool) -> Listing:
    """It has no model yet, since it is refused before that is read."""
    stored = {key: value for key, value in as_stored(settings).items() if key != "address"}
    own = settings.model.name, settings.server.route_prefix, stored, b"", view.me, is_detached
    listing = Listing(secrets.token_hex(8), *own, time.time(), settings.server.shutdown_wait)
    check_room(listing, view.listings)
    return listing


def start(line: BlockingLine, listing: Listing, progress: Progress) -> View:
    """Returns once this machine answers for it. If it raises, the listing is gone."""
    line.ask(AddListing(listing))
    try:
        for view in client.views(line):
            server, front = view.servers.get(listing.id), view.front
            if server and server.state == "failed":
                raise PipelineError(server.detail)
            if listing.id in view.stopped:
                raise PipelineError("it was stopped while it started: see `stagecoach logs`")
            if view.own.state == "refused":  # It would never hear of the server.
                raise PipelineError(f"{view.own.detail}: install the same on both")
            if front and listing.id in front.listings and front.problem:
                raise ConfigError(front.problem)
            if server and server.state == "ready" and front and listing.id in front.ready:
                break
            for state in server.descriptions if server else ():
                progress.follow(state)
            if not (server and server.descriptions):
                progress.step(server.detail if server else view.why_no_server)
    except BaseException:
        with (
            contextlib.suppress(PipelineError),
            client.daemon() as other,
        ):  # `line` may be in a call.
            stop(other, listing.id, 0)
        raise
    return view


def follow(listing: Listing, is_asked_to_stop: Callable[[], object]) -> None:
    """Print the log until the listing is stopped, here or elsewhere."""
    with client.daemon() as line:
        count, _ = line.ask(AskLog())
        view = line.ask(AskView())
        try:
            while listing.id not in view.stopped and not is_asked_to_stop():
                count, lines = line.ask(AskLog(count, _TICK_S))
                for text in lines:
                    note(text)
                view = line.ask(AskView())
            stop(line, listing.id, listing.shutdown_wait)
            for text in line.ask(AskLog(count))[1]:
                note(text)
        except LinkError:
            if not view.is_leaving:
                raise PipelineError(_LEFT) from None
            note(_LEFT)


_LEFT = (
    "this machine has left the cluster. Any other members go on serving, until `stagecoach stop` "
    "is run on one of them"
)


def stop(line: BlockingLine, listing: str, wait_s: float) -> None:
    """Returns once its open requests have ended and its stages have gone, if the head answers."""

    def has_ended(view: View) -> bool:
        return listing not in view.servers and not (view.front and listing in view.front.listings)

    line.ask(StopListing(listing, wait_s))
    with contextlib.suppress(PipelineError):
        client.view_when(line, has_ended, wait_s + _LAST_REPORT_S, "")

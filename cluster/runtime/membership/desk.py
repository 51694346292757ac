"""A daemon's answers to the processes of its own machine."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from cluster.errors import PipelineError
from cluster.runtime.membership import view
from cluster.runtime.membership.node import Lines, Node
from cluster.runtime.membership.roster import Listing

# A machine that is losing power may end its command first. That is no exit of the command's own.
_ORPHAN_S = 2.0
_LET_GO_S, _GOODBYE_S = 5, 0.5


class Desk(logging.Handler):
    """It keeps the end of the log too. A handler is given what undoes it when its caller leaves."""

    def __init__(self, node: Node, address: dict[str, Any], end: Callable[[], object]) -> None:
        super().__init__()
        self._node, self._address, self._end = node, address, end
        self._lines, self._lenders, self._leavers = Lines(), 0, 0
        self._logged, self.is_departing = asyncio.Event(), False

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.add(self.format(record))
        self._logged.set()

    async def on_ask_view(self, call: view.AskView, _: contextlib.ExitStack) -> view.View:
        node, roster = self._node, self._node.roster
        if call.revision == node.revision:
            await node.changed(call.wait_s)
            roster = node.roster
        listings = [replace(listing, model=b"") for listing in roster.listings.values()]
        given = (listing.settings for listing in listings if listing.origin == node.me)
        asked = {key: own[key] for own in given for key in view.ADDRESS_KEYS if key in own}
        mismatch, head = view.mismatch(node, roster.members[node.me]), node.head
        return view.View(
            node.revision,
            node.me,
            [view.member_view(node, member) for member in roster.in_order],
            node.term.host if node.term else None,
            view.ray_address(node),
            roster.secrets.pin,
            listings,
            roster.served,
            roster.stopped,
            head.servers if head and not mismatch else {},
            mismatch or self._why_no_server(),
            self._address | asked,
            self._address.get("host"),
            node.presence.front,
            bool(self._lenders),
            bool(self._leavers),
        )

    def _why_no_server(self) -> str:
        node = self._node
        if not node.term:
            return node.presence.problem or "the members are choosing a head"
        name = node.roster.members[node.term.head].name
        return f"{name} is starting as the head" if node.head else f"the head, {name}, is lost"

    async def on_ask_log(self, call: view.AskLog, _: object) -> tuple[int, list[str]]:
        if call.count == self._lines.count:
            self._logged.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._logged.wait(), call.wait_s)
        return self._lines.count, self._lines.after(call.count)

    async def on_ask_model(self, call: view.AskModel, _: object) -> bytes:
        if not (listing := self._node.roster.listings.get(call.listing)):
            raise PipelineError("the server was stopped")
        return listing.model

    async def on_add_listing(self, call: view.AddListing, undo: contextlib.ExitStack) -> None:
        node, listing = self._node, call.listing
        view.check_room(listing, list(node.roster.listings.values()))
        node.update(node.roster.with_listing(listing))
        if not listing.is_detached:
            later = asyncio.get_running_loop().call_later
            undo.callback(lambda: later(_ORPHAN_S, self._stop_orphan, listing))

    def _stop_orphan(self, listing: Listing) -> None:
        if not self.is_departing:  # Then it was the daemon that hung up.
            self._stop(listing.id, listing.shutdown_wait)

    def _stop(self, listing: str, wait_s: float) -> None:
        self._node.merge(self._node.roster.with_stopped(listing, wait_s))

    async def on_stop_listing(self, call: view.StopListing, _: object) -> None:
        self._stop(call.listing, call.wait_s)

    async def on_remove_member(self, call: view.RemoveMember, _: object) -> None:
        self._node.update(self._node.roster.with_removed(call.member))

    async def on_merge_roster(self, call: view.MergeRoster, _: object) -> None:
        self._node.update(call.roster)

    async def on_depart(self, call: view.Depart, _: object) -> None:
        """With nobody to take a command's server over, it ends here."""
        node, self.is_departing = self._node, True
        for listing in [] if node.news else list(node.roster.listings.values()):
            if not listing.is_detached and listing.origin == node.me:
                self._stop(listing.id, 0)
        node.merge(node.roster.with_changed(node.me, absence=call.absence))
        node.tell(term=None, can_lead=False, has_ray=False, servers={})
        await asyncio.sleep(_GOODBYE_S)  # The others are waiting for news, and hear at once.
        asyncio.get_running_loop().call_soon(self._end)

    async def on_tell_server(self, call: view.TellServer, undo: contextlib.ExitStack) -> None:
        node, term = self._node, self._node.term
        if not node.is_head:
            raise PipelineError("this machine is no longer the head")
        if call.listing not in node.presence.servers:
            undo.callback(
                lambda: node.tell_server(call.listing, None) if node.term == term else None
            )
        node.tell_server(call.listing, call.note)

    async def on_tell_front(self, call: view.TellFront, undo: contextlib.ExitStack) -> None:
        if not self._node.presence.front:
            undo.callback(self._node.tell, front=None)
        self._node.tell(front=call.note)

    async def on_lend_port(self, call: view.LendPort, undo: contextlib.ExitStack) -> None:
        node, before = self._node, self._node.presence.front
        self._count("_lenders", undo)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LET_GO_S):
                while before and not before.problem and node.presence.front == before:
                    if before.listings:
                        return
                    await node.changed()

    async def on_begin_leaving(self, call: view.BeginLeaving, undo: contextlib.ExitStack) -> None:
        self._count("_leavers", undo)

    def _count(self, name: str, undo: contextlib.ExitStack) -> None:
        def add(change: int) -> None:
            setattr(self, name, getattr(self, name) + change)
            self._node.notify()

        add(1)
        undo.callback(add, -1)

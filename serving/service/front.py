"""The process that answers HTTP on a member. It outlives Ray, and ends with its daemon.

What it prints goes into the daemon's log.
"""

import asyncio
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable

import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config.parts import KEY_VARIABLE, ServerSettings
from cluster.config.settings import from_stored
from cluster.errors import StagecoachError
from cluster.runtime.membership import client
from cluster.runtime.membership.presence import FrontNote
from cluster.runtime.membership.view import TellFront, View
from serving.api.guards.loopback import is_loopback
from serving.app import app_without_model
from serving.monitoring.logs import log_to
from serving.monitoring.members import Member
from serving.service import speed
from serving.service.listener import Listener
from serving.service.served import Served

logger = logging.getLogger("stagecoach")

_BUSY_S, _QUIET_S = 0.1, 1  # Between looks, while a listing starts or stops, and otherwise.
_GIL_SWITCH_S = 0.001  # Streams must not wait long while a thread prepares a large request.
_FLUSH_S, _SPEED_S = 1, 30
_NO_MODEL = "no model is being served: run `stagecoach serve MODEL` on any member"
_LEAVING = "this machine is leaving the cluster"


class Front:
    def __init__(self, view: View, tell: Callable[[FrontNote], object]) -> None:
        self._view, self._tell, self._changed = view, tell, asyncio.Event()
        self._served: list[Served] = []  # Oldest first, with those that are still finishing.
        self._listener = Listener(self.answer)
        self._address = ServerSettings.model_construct()
        self._fallback: tuple[object, ASGIApp] | None = None
        self._warned: set[object] = set()
        self._bytes_per_s: float | None = None
        self._timing = asyncio.create_task(self._keep_speed())

    def follow(self, view: View) -> None:
        self._view = view
        for served in self._served:
            served.follow(view)
        self._changed.set()

    async def run(self) -> None:
        told = None
        while True:
            self._changed.clear()
            self._mount(view := self._view)
            is_idle = not self._served
            await self._listener.settle(self._address, is_idle, view.is_port_lent)
            if (note := self._note()) != told:
                if note.problem and note.problem != (told and told.problem):
                    logger.warning("%s, so this machine answers at %s", note.problem, note.urls[0])
                await asyncio.to_thread(self._tell, told := note)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUIET_S if note.ready == note.listings else _BUSY_S):
                    await self._changed.wait()

    async def end(self) -> None:
        """Open requests get an error, and not a connection that was cut."""
        if ending := [served.shutdown.begin(0) for served in self._served]:
            await asyncio.wait(ending, timeout=_FLUSH_S)

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The longest route that matches has the request, and of equal ones the newest."""
        path = f"{scope['path']}/"
        within_reach = (one for one in reversed(self._served) if one.is_open or _is_local(scope))
        matching = [one for one in within_reach if path.startswith(f"{_root(one)}/")]
        if not (served := max(matching, key=lambda one: len(_root(one)), default=None)):
            return await self._without_model()(scope, receive, send)
        return await served.app({**scope, "root_path": _root(served)}, receive, send)

    def _mount(self, view: View) -> None:
        for served in [one for one in self._served if one.shutdown.is_done]:
            served.close()
            self._served.remove(served)
        wanted = {} if view.is_leaving else {listing.id: listing for listing in view.listings}
        for served in self._served:
            if served.listing not in wanted or served.is_stopping:
                served.stop(view.stopped.get(served.listing, served.settings.shutdown_wait))
        # While all are finishing, their clients must still find them where they were.
        if wanted or not self._served:
            self._address = ServerSettings.model_construct(**view.address)
        for id_ in wanted.keys() - {one.listing for one in self._served if not one.is_stopping}:
            # The address that it was given is that of another machine.
            settings = from_stored(wanted[id_].settings).updated(host=self._address.host)
            # The `--host` of one `serve` must not lay open what another gave no key.
            is_asked = wanted[id_].origin == view.me or not is_loopback(view.own_host or "::1")
            is_open = is_asked or bool(settings.server.api_key)
            self._served.append(served := Served(id_, settings, self._members, is_open))
            served.follow(view)
        for served in (one for one in self._served if one.is_open):
            exposed = served.listing, self._address.host
            if not (served.settings.api_key or is_loopback(exposed[1]) or exposed in self._warned):
                self._warned.add(exposed)
                logger.warning(
                    "This machine listens on %s with no API key, so anyone who can reach it can "
                    "use the model: serve it with %s or --api-key.",
                    self._address.host,
                    KEY_VARIABLE,
                )

    def _without_model(self) -> ASGIApp:
        """It shows the members, so it asks for a listing's key if there is one."""
        each = (served.settings for served in self._served)
        settings = max(each, key=lambda one: bool(one.api_key), default=self._address)
        why, status = _LEAVING if self._view.is_leaving else _NO_MODEL, 503
        if routes := ", ".join(sorted(map(_root, self._served))):
            why, status = f"nothing is served at this path: try {routes}", 404
        if not self._fallback or self._fallback[0] != (settings, why):
            app = app_without_model(settings, self._members, why, status)
            self._fallback = (settings, why), app
        return self._fallback[1]

    def _note(self) -> FrontNote:
        ready = (one.listing for one in self._served if one.engines.status().state == "ready")
        return FrontNote(
            self._listener.urls(self._view.own.address),
            self._listener.problem,
            frozenset(served.listing for served in self._served),
            frozenset(ready),
            self._bytes_per_s,
        )

    def _members(self) -> list[Member]:
        return [
            Member(
                *(one.name, one.address, one.state, one.detail, one.is_head, one.versions),
                cores=one.cores,
                memory_bytes=one.memory_bytes or None,
                bytes_per_s=one.bytes_per_s,
                urls=one.urls,
            )
            for one in self._view.members
        ]

    async def _keep_speed(self) -> None:
        """It measures for itself only what has never been timed, and only beside no stage."""
        while True:
            self._bytes_per_s = await asyncio.to_thread(speed.last_timed) or self._bytes_per_s
            if not (self._bytes_per_s or self._view.listings):
                with contextlib.suppress(MemoryError):
                    cores = self._view.own.cores
                    self._bytes_per_s = await asyncio.to_thread(speed.memory_speed, cores)
            self._changed.set()
            await asyncio.sleep(_SPEED_S)


def _is_local(scope: Scope) -> bool:
    return is_loopback(client_host := scope["client"][0]) or client_host == scope["server"][0]


def _root(served: Served) -> str:
    return served.settings.route_prefix.rstrip("/")


async def _main() -> None:
    loop, has_lost_daemon = asyncio.get_running_loop(), asyncio.Event()
    with client.daemon() as asking, client.daemon() as telling:
        views = client.views(asking)
        front = Front(next(views), lambda note: telling.ask(TellFront(note)))

        def follow() -> None:
            with contextlib.suppress(StagecoachError):
                for view in views:
                    loop.call_soon_threadsafe(front.follow, view)
            loop.call_soon_threadsafe(has_lost_daemon.set)

        threading.Thread(target=follow, daemon=True).start()
        running = asyncio.create_task(front.run())
        running.add_done_callback(lambda _: has_lost_daemon.set())
        await has_lost_daemon.wait()
        if running.done() and not isinstance(error := running.exception(), StagecoachError):
            logger.error("The front failed.", exc_info=error)
        await front.end()
        os._exit(0)  # A thread may be loading a tokenizer, or waiting for the daemon.


if __name__ == "__main__":
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.setswitchinterval(_GIL_SWITCH_S)
    log_to(logging.StreamHandler())
    with contextlib.suppress(StagecoachError):
        uvloop.run(_main())

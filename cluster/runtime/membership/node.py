"""One member's part in the cluster: it watches the others, merges rosters and follows a head.

It has no I/O and waits only on the event loop, so the simulation runs it too.
"""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from cluster.errors import PipelineError, StagecoachError
from cluster.runtime.clock import Clock
from cluster.runtime.membership import election
from cluster.runtime.membership.presence import AskNews, News, Presence, ServerNote, Term
from cluster.runtime.membership.roster import Member, Roster, Secrets

NEWS_WAIT_S = 5.0
_TICK_S, _RETRY_S, _RETRY_ABSENT_S = 0.25, 0.5, 10.0
_KEPT_LINES = 1000

_log = logging.getLogger("stagecoach")


class World(Protocol):
    clock: Clock

    async def ask(self, member: Member, call: AskNews) -> News | None:
        """Raises `PipelineError` if the member is silent, frozen or not running."""

    def store(self, roster: Roster) -> None: ...

    def new_secrets(self, excluded: frozenset[str]) -> Secrets: ...

    def free_port(self) -> int: ...


class Loss(NamedTuple):
    why: str
    time: float


class Lines:
    """The end of a log, which readers follow by counting."""

    def __init__(self) -> None:
        self.count, self._last = 0, deque[str](maxlen=_KEPT_LINES)

    def add(self, line: str) -> None:
        self.count += 1
        self._last.append(line)

    def after(self, count: int | None) -> list[str]:
        return (
            [] if count is None or count >= self.count else list(self._last)[count - self.count :]
        )


class Node:
    def __init__(self, me: str, roster: Roster, world: World) -> None:
        self.me, self.roster, self.presence, self._world = me, roster, Presence(), world
        self.news: dict[str, News] = {}  # The latest from each other member that answers.
        self.losses: dict[str, Loss] = {}
        self.is_removed = False
        self.revision = self._roster_revision = self._highest_term = 0
        self._lost_s: dict[str, float] = {}
        self._watchers: dict[str, tuple[Member, asyncio.Task[None]]] = {}
        self._change = asyncio.Event()
        self._lines, self._busy_at = Lines(), -math.inf
        self._told = 0  # Of `revision`, the last at which others had anything to hear.

    @property
    def term(self) -> Term | None:
        return self.presence.term

    @property
    def is_head(self) -> bool:
        return bool(self.term and self.term.head == self.me)

    @property
    def head(self) -> Presence | None:
        """That of this term's head, while it answers."""
        if not self.term or self.is_head:
            return self.presence if self.term else None
        news = self.news.get(self.term.head)
        return news.presence if news and news.presence.term == self.term else None

    async def run(self) -> None:
        """Until this machine is removed from the cluster."""
        try:
            while not self.is_removed:
                self._watch_all()
                before = self.presence
                self._decide()
                if self.presence != before:  # The choice rested on what has now changed.
                    continue
                if not self._is_losing_head():
                    await self.changed()
                # Ticks are counted, not seconds, so that a stall here is not blamed on the head.
                elif not await self.changed(_TICK_S):
                    self._lost_s = {id_: s + _TICK_S for id_, s in self._lost_s.items()}
        finally:
            for _, task in self._watchers.values():
                task.cancel()

    async def changed(self, wait_s: float | None = None) -> bool:
        """Waits for any change to what this knows, and says whether one came."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                return await self._change.wait()
        return False

    def notify(self) -> None:
        self.revision += 1
        self._change.set()
        self._change = asyncio.Event()

    def tell(self, **changes: object) -> None:
        """Change this member's presence."""
        if (presence := replace(self.presence, **changes)) != self.presence:
            self._note_use()
            self.presence = presence
            self._publish()

    def tell_server(self, listing: str, note: ServerNote | None) -> None:
        servers = {id_: old for id_, old in self.presence.servers.items() if id_ != listing}
        self.tell(servers=servers | ({listing: note} if note else {}))
        if note and note.state == "ready":
            self.merge(self.roster.with_served(listing, note.max_model_len))

    def update(self, roster: Roster) -> None:
        """It is on disk before anyone hears of it."""
        if (merged := self.roster.merged(roster)) != self.roster:
            self._world.store(merged)
            self._adopt(merged)

    def share(self, line: str) -> None:
        """Every member logs it, so that it outlives this one."""
        _log.info("%s", line, extra={"is_whole": True})
        self._lines.add(line)
        self._publish()

    def renew(self, term: Term) -> None:
        """Its Ray has ended. Only a head needs a new term for that."""
        if self.term == term and self.is_head:
            self._follow(self._new_term())

    async def answer(self, call: AskNews) -> News | None:
        """The connection must have proved that it is `call.caller`'s."""
        if self.roster.is_member(call.caller.id):
            self.merge(self.roster.with_member(call.caller))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(NEWS_WAIT_S):
                while self._told == call.revision:
                    await self.changed()
        if not self.roster.is_member(call.caller.id):
            return None
        roster = None if call.roster_revision == self._roster_revision else self.roster
        return replace(self._own_news(), roster=roster, lines=self._lines.after(call.line_count))

    def merge(self, roster: Roster) -> None:
        """Where no command waits to be told of a failure. A full disk must not end its part."""
        try:
            self.update(roster)
        except StagecoachError as error:
            _log.warning("%s. A reboot would lose the latest changes to the cluster", error)
            self._adopt(self.roster.merged(roster))

    def _adopt(self, roster: Roster) -> None:
        self.roster = roster
        self._roster_revision += 1
        self.is_removed = not roster.is_member(self.me)
        self._publish()

    def _own_news(self) -> News:
        self._note_use()
        idle_s = self._world.clock.monotonic() - self._busy_at
        return News(
            self._told, self.presence, self._roster_revision, None, idle_s, self._lines.count
        )

    def _note_use(self) -> None:
        if any(note.is_busy for note in self.presence.servers.values()):
            self._busy_at = self._world.clock.monotonic()

    def _publish(self) -> None:
        self.notify()
        self._told = self.revision

    def _is_losing_head(self) -> bool:
        return bool(self.term and self.term.head in self._lost_s)

    def _watch_all(self) -> None:
        """Those that have left too, or two that each missed the other's return would never meet."""
        members = {member.id: member for member in self.roster.in_order if member.id != self.me}
        for id_, (watched, task) in list(self._watchers.items()):
            if task.done():  # A bug. Its last news would be believed for ever.
                task.result()
            if id_ not in members or (members[id_] != watched and id_ not in self.news):
                task.cancel()
                del self._watchers[id_]
        for id_ in sorted(members.keys() - self._watchers.keys()):
            self._watchers[id_] = members[id_], (task := asyncio.create_task(self._watch(id_)))
            task.add_done_callback(lambda _: self.notify())
        for known in self.news, self.losses, self._lost_s:
            for id_ in known.keys() - members.keys():
                del known[id_]

    async def _watch(self, id_: str) -> None:
        while True:
            call, member = AskNews(self.roster.members[self.me]), self.roster.members[id_]
            if last := self.news.get(id_):
                call.revision, call.roster_revision = last.revision, last.roster_revision
                call.line_count = last.line_count
            try:
                self._hear(member, await self._world.ask(member, call))
            except PipelineError as error:
                self._lose(member, str(error))
                await asyncio.sleep(_RETRY_ABSENT_S if member.absence else _RETRY_S)

    def _hear(self, member: Member, news: News | None) -> None:
        if not self.roster.is_member(member.id):
            raise PipelineError("it was removed")
        if not news:
            self.is_removed = True
            self.notify()
            raise PipelineError("it says that this machine was removed")
        last, self.news[member.id] = self.news.get(member.id), replace(news, roster=None, lines=[])
        if self.losses.pop(member.id, None):
            _log.info("%s answers", member.name)
        self._lost_s.pop(member.id, None)
        if news.roster:
            self.merge(news.roster)
        for line in news.lines:
            _log.info("%s", line, extra={"is_whole": True})
        if not last or last.presence != news.presence:
            self.notify()

    def _lose(self, member: Member, why: str) -> None:
        if self.news.pop(member.id, None) and not self.roster.members[member.id].absence:
            self._lost_s[member.id] = 0.0
            _log.info("%s is gone: %s", member.name, why)
        if member.id not in self.losses:
            self.losses[member.id] = Loss(why, self._world.clock.time())
            self.notify()

    def _decide(self) -> None:
        news = self.news | {self.me: self._own_news()}
        self._highest_term = max(self._highest_term, *_numbers(news.values()))
        asked = self._watchers.keys() <= self.news.keys() | self.losses.keys()
        lost_s = self._lost_s if self._is_losing_head() else {}
        self._lost_s = lost_s  # Earlier losses say nothing of who is cut off now.
        chosen, outlasts = election.choose(
            election.Outlook(self.me, self.roster, news, lost_s, asked)
        )
        if chosen == "lead" or (chosen and chosen.head == self.me and self._is_outdated(chosen)):
            chosen = self._new_term()
        self._follow(chosen)
        self.tell(reaches=frozenset(self.news), outlasts=outlasts)

    def _is_outdated(self, term: Term) -> bool:
        roster = self.roster
        now = roster.secrets.pin, roster.members[self.me].host
        return roster.are_secrets_stale or (term.pin, term.host) != now

    def _new_term(self) -> Term:
        if self.roster.are_secrets_stale:
            secrets = self._world.new_secrets(frozenset(self.roster.removals))
            self.merge(self.roster.with_secrets(secrets))
        self._highest_term += 1
        host, port = self.roster.members[self.me].host, self._world.free_port()
        return Term(self._highest_term, self.me, host, port, self.roster.secrets.pin)

    def _follow(self, term: Term | None) -> None:
        if term != self.term:
            if term:
                _log.info("%s is the head", self.roster.members[term.head].name)
            self.tell(term=term, has_ray=False, servers={})


def _numbers(news: Iterable[News]) -> list[int]:
    return [one.presence.term.number if one.presence.term else 0 for one in news]

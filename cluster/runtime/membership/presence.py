"""What daemons tell each other of the moment. None of it is stored."""

import math
from typing import Any

from msgspec import Struct

from cluster.runtime.membership.roster import Member, Roster
from cluster.runtime.transport.peer import Call


class Term(Struct, frozen=True):
    """One life of one head's Ray."""

    number: int  # Higher than any that its head had heard of.
    head: str
    host: str
    port: int  # A new one each time, so that nothing of an old Ray finds the new.
    pin: str  # Of the secrets that its Ray uses.


class ServerNote(Struct, frozen=True):
    """A listing on the head, as its runner sees it."""

    route: str
    state: str  # As in `/health`. "failed" is final for a listing that was never ready.
    detail: str = ""
    engine_ports: dict[int, int] = {}  # On the head's address, by replica.
    descriptions: list[dict[str, Any]] = []  # Of each replica, as its state last changed.
    max_model_len: int = 0
    is_busy: bool = False
    uncovered_bytes: int = 0  # Of the model, that only the head has.
    is_covering: bool = False  # They are being copied, or counted.
    job: str = ""  # The runner's, in Ray.


class FrontNote(Struct, frozen=True):
    """Where a machine answers."""

    urls: list[str]  # With no route. The first is the one to use on the machine itself.
    problem: str = ""  # Why it does not listen where it should.
    listings: frozenset[str] = frozenset()  # Those that it answers for, or is still finishing.
    ready: frozenset[str] = frozenset()  # Of those, the ones whose `/health` is 200.
    bytes_per_s: float | None = None  # How fast the machine reads weights.


class Presence(Struct, frozen=True):
    term: Term | None = None  # The one that it leads or follows.
    reaches: frozenset[str] = frozenset()
    can_lead: bool = True
    outlasts: frozenset[Term] = frozenset()  # A head's verdict on the other heads that it has met.
    has_ray: bool = False  # In `term`.
    problem: str = ""  # Why it has none, unless it is just starting.
    is_upgraded: bool = False  # Its code is no longer what its daemon started with.
    cores: int = 0
    memory_bytes: int = 0
    front: FrontNote | None = None
    servers: dict[str, ServerNote] = {}  # By listing.


class News(Struct, frozen=True):
    revision: int
    presence: Presence
    roster_revision: int
    roster: Roster | None  # Unless the caller has it.
    idle_s: float = math.inf  # Since its servers last had a request.
    line_count: int = 0
    lines: list[str] = []  # Of its servers' log.


class AskNews(Call[News | None]):
    """It is answered once there is any, or after a while. None says that the caller was removed."""

    caller: Member  # So that a machine whose address has changed is found again.
    revision: int = -1
    roster_revision: int = -1
    line_count: int | None = None

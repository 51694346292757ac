"""What a daemon tells the processes of its own machine, and what they may ask of it."""

import time
from typing import Any, Literal

from msgspec import Struct

from cluster.errors import ConfigError
from cluster.runtime.membership.addresses import head_address
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.presence import FrontNote, Presence, ServerNote
from cluster.runtime.membership.roster import Listing, Member, Roster
from cluster.runtime.transport.peer import Call

ADDRESS_KEYS = "host", "port", "ssl_certfile", "ssl_keyfile"  # Settings that are one machine's own.
State = Literal["ready", "starting", "failing", "apart", "upgraded", "refused", "gone", "left"]
AWAY = "gone", "left", "refused"  # The states of a member that takes no part.
REFUSED = "refused: "  # How `Member.absence` begins, unless the member left by itself.


class MemberView(Struct, frozen=True):
    id: str
    name: str
    address: str
    is_head: bool
    state: State  # "apart" answers, but follows another head or none.
    detail: str
    versions: dict[str, str]
    cores: int  # These are 0 or empty while it does not answer.
    memory_bytes: int
    urls: list[str]
    bytes_per_s: float | None = None


class View(Struct, frozen=True):
    revision: int
    me: str
    members: list[MemberView]  # In the order in which they would become the head.
    head_host: str | None  # It outlasts a hiccup. When it changes, the old engines are gone.
    ray_address: str | None  # Once this machine's Ray runs.
    pin: str  # It changes with the cluster's secrets.
    listings: list[Listing]  # Without their `model`.
    served: dict[str, int]
    stopped: dict[str, float]
    servers: dict[str, ServerNote]  # By listing. None that this machine's code cannot talk to.
    why_no_server: str  # For a listing that has no note.
    address: dict[str, Any]  # The `ADDRESS_KEYS` that this machine was given.
    own_host: str | None  # As `up` or `join` gave it. It is meant for every listing.
    front: FrontNote | None
    is_port_lent: bool  # A front with no listing must not listen.
    is_leaving: bool  # The front admits no more requests, and finishes the open ones.

    @property
    def own(self) -> MemberView:
        return next(member for member in self.members if member.id == self.me)

    @property
    def head(self) -> MemberView | None:
        return next((member for member in self.members if member.is_head), None)


class AskView(Call[View]):
    """It is answered once the view's revision is another, or after `wait_s`."""

    revision: int = -1
    wait_s: float = 5


class AskLog(Call[tuple[int, list[str]]]):
    """The count of lines so far, and those after `count`."""

    count: int | None = None
    wait_s: float = 0


class AskModel(Call[bytes]):
    listing: str


class AddListing(Call[None]):
    """Unless it is detached, it is stopped when the connection ends."""

    listing: Listing


class StopListing(Call[None]):
    listing: str
    wait_s: float


class RemoveMember(Call[None]):
    member: str


class MergeRoster(Call[None]):
    roster: Roster


class Depart(Call[None]):
    """The daemon tells the others, and ends."""

    absence: str


# Each of these holds for as long as its connection.


class TellServer(Call[None]):
    listing: str
    note: ServerNote


class TellFront(Call[None]):
    note: FrontNote


class LendPort(Call[None]):
    """Another server of ours wants the API's port. It is answered once the front has let go."""


class BeginLeaving(Call[None]):
    pass


def check_room(new: Listing, listings: list[Listing]) -> None:
    """A machine has one port, with a listing at each route."""
    for other in listings:
        if other.route == new.route:
            raise ConfigError(
                f"the cluster already serves {other.name} at the route {new.route}: run "
                "`stagecoach stop`, or choose another with --route-prefix"
            )
        for key in ADDRESS_KEYS if other.origin == new.origin else ():
            if (theirs := other.settings.get(key)) != new.settings.get(key):
                raise ConfigError(
                    f"this machine answers for {other.name}, with "
                    f"{f'the {key} {theirs}' if theirs else f'no {key} given'}: do the same for "
                    "this one, or run `stagecoach stop`"
                )


def member_view(node: Node, member: Member) -> MemberView:
    news = node.news.get(member.id)
    presence = node.presence if member.id == node.me else news.presence if news else None
    known = presence or Presence()
    return MemberView(
        member.id,
        member.name,
        member.host,
        bool(node.term and node.term.head == member.id),
        *_state(node, member, presence),
        member.versions,
        known.cores,
        known.memory_bytes,
        known.front.urls if known.front else [],
        known.front.bytes_per_s if known.front else None,
    )


def _state(node: Node, member: Member, presence: Presence | None) -> tuple[State, str]:
    if member.absence:
        state: State = "refused" if member.absence.startswith(REFUSED) else "left"
        return state, member.absence.removeprefix(REFUSED)
    if not presence:
        if not (loss := node.losses.get(member.id)):
            return "starting", "it has not been asked yet"
        return "gone", f"{loss.why}, since {time.strftime('%F %T', time.localtime(loss.time))}"
    if presence.is_upgraded:
        return "upgraded", "its code has changed since it joined: run `down` and `join` there"
    if presence.term != node.term:
        return "apart", "it follows another head" if presence.term else "it has no head yet"
    if why := mismatch(node, member):
        return "refused", why
    if presence.has_ray:
        return "ready", presence.front.problem if presence.front else ""
    return ("failing", presence.problem) if presence.problem else ("starting", "Ray is starting")


def mismatch(node: Node, member: Member) -> str:
    """Why the member cannot work with the head, if it cannot."""
    return member.mismatch(node.roster.members[node.term.head]) if node.term else ""


def ray_address(node: Node) -> str | None:
    term = node.term
    return head_address(term.host, term.port) if term and node.presence.has_ray else None

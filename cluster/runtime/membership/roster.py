"""What every member stores of its cluster: who belongs, the secrets, and the models to serve.

Any member may change its copy, even while cut off. `merged` loses no removal and no stop, and
gives both sides the same result, so copies agree once they have met, with no quorum.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

MOST_MEMBERS = 64  # Each watches all the others.
_T = TypeVar("_T")


class Member(Struct, frozen=True):
    """Once it has been admitted, only the machine itself changes this."""

    id: str
    certificate: str
    name: str
    host: str
    port: int  # Its daemon's.
    versions: dict[str, str]
    order: int = 0  # Of joining. The first that answers becomes the head.
    after: frozenset[str] = frozenset()  # Its token was made after these machines' removals.
    revision: int = 0
    absence: str = ""  # Why it takes no part, if it has left or was refused.

    @property
    def rank(self) -> tuple[int, str]:
        return self.order, self.id

    def mismatch(self, other: "Member") -> str:
        """Why the two cannot share a Ray, if they cannot."""
        for name, theirs in other.versions.items():
            if (own := self.versions.get(name, "missing")) != theirs:
                return f"{self.name} has {name} {own} and {other.name} has {theirs}"
        return ""


class Secrets(Struct, frozen=True):
    pin: str  # The fingerprint of `certificate`, which is the cluster's authority.
    token: str
    certificate: str
    key: str
    excluded: frozenset[str]  # They were made after these machines' removals.

    def __repr__(self) -> str:
        return f"Secrets({self.pin})"


class Listing(Struct, frozen=True):
    """One `stagecoach serve`."""

    id: str
    name: str
    route: str
    settings: dict[str, Any]  # The flat keys that were given. It may hold the API key.
    model: bytes  # As it was pinned.
    origin: str  # The member on which the command ran. Only there does its address apply.
    is_detached: bool
    time: float
    shutdown_wait: float
    number: int = 0  # Higher than that of any listing that its origin knew of.

    def __repr__(self) -> str:
        return f"Listing({self.id}, {self.name})"


class Roster(Struct, frozen=True):
    secrets: Secrets
    members: dict[str, Member]
    tokens: frozenset[str]  # Every one that the cluster has had. Only the latest admits a machine.
    # For each removed machine, the members that were known when it was removed.
    removals: dict[str, frozenset[str]] = {}
    listings: dict[str, Listing] = {}
    # Listings that have been ready, and so are never given up, with the context that they had.
    served: dict[str, int] = {}
    stopped: dict[str, float] = {}  # Listings, and the seconds that their open requests may have.

    def __repr__(self) -> str:
        return f"Roster({self.secrets}, {list(self.members)}, {list(self.listings)})"

    def is_member(self, machine: str) -> bool:
        """Not if it came in elsewhere with a token that a removal had made void."""
        member = self.members.get(machine)
        return bool(member and machine not in self.removals) and all(
            machine in known or (member and removed in member.after)
            for removed, known in self.removals.items()
        )

    @property
    def in_order(self) -> list[Member]:
        members = (member for id_, member in self.members.items() if self.is_member(id_))
        return sorted(members, key=lambda member: member.rank)

    @property
    def are_secrets_stale(self) -> bool:
        return not self.secrets.excluded.issuperset(self.removals)

    def merged(self, other: Self) -> Self:
        """Of two listings at one route, the later stays."""
        stopped = _joined(self.stopped, other.stopped, min)
        listings = self.listings | other.listings
        by_age = sorted(listings.values(), key=lambda one: (one.number, one.time, one.id))
        latest = {listing.route: listing.id for listing in by_age if listing.id not in stopped}
        return replace(
            self,
            secrets=max(self.secrets, other.secrets, key=lambda s: (len(s.excluded), s.pin)),
            members=_joined(self.members, other.members, _later),
            tokens=self.tokens | other.tokens,
            removals=_joined(self.removals, other.removals, frozenset.intersection),
            listings={id_: listings[id_] for id_ in latest.values()},
            served=_joined(self.served, other.served, max),
            stopped=dict.fromkeys(listings.keys() - latest.values(), 0.0) | stopped,
        )

    def with_member(self, member: Member) -> Self:
        return replace(self, members=_joined(self.members, {member.id: member}, _later))

    def with_changed(self, machine: str, **changes: object) -> Self:
        old = self.members[machine]
        if (new := replace(old, **changes)) == old:
            return self
        return self.with_member(replace(new, revision=old.revision + 1))

    def with_admitted(self, member: Member) -> Self:
        if old := self.members.get(member.id):
            own = {"order": old.order, "after": old.after, "revision": old.revision + 1}
        else:
            order = 1 + max(other.order for other in self.members.values())
            own = {"order": order, "after": self.secrets.excluded}
        return self.with_member(replace(member, **own))

    def with_removed(self, machine: str) -> Self:
        known = frozenset(member.id for member in self.in_order)
        return replace(self, removals=self.removals | {machine: known})

    def with_secrets(self, secrets: Secrets) -> Self:
        return replace(self, secrets=secrets, tokens=self.tokens | {secrets.token})

    def with_listing(self, listing: Listing) -> Self:
        numbered = replace(listing, number=1 + len(self.listings) + len(self.stopped))
        return self.merged(replace(self, listings={listing.id: numbered}))

    def with_served(self, listing: str, max_model_len: int) -> Self:
        return replace(self, served={listing: max_model_len} | self.served)

    def with_stopped(self, listing: str, wait_s: float) -> Self:
        return self.merged(replace(self, stopped={listing: wait_s}))


def _joined(
    one: Mapping[str, _T], other: Mapping[str, _T], choose: Callable[[_T, _T], _T]
) -> dict[str, _T]:
    both = {key: choose(one[key], other[key]) for key in one.keys() & other.keys()}
    return {**one, **other, **both}


def _later(one: Member, other: Member) -> Member:
    """Two with one revision come only from a state folder that was restored, or two admissions."""
    return max(one, other, key=lambda m: (m.revision, m.order, m.absence, m.host, m.port, m.name))

"""Whom a member follows, as a pure function of what it hears.

Serving changes no shared state, so two heads do no harm and no vote is needed. A member leaves a
head only when that head is lost or has stepped down, so a network in which some pairs are cut
does not flap.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from cluster.runtime.membership.presence import News, Presence, Term
from cluster.runtime.membership.roster import Roster

# How long a head must stay lost. A new one costs every stream a replay, and a hiccup nothing.
GRACE_S = 5.0
# A member that has lost several others at once is probably the one that is cut off. While it keeps
# its Ray, the others can take it back with its weights and KV.
ALONE_GRACE_S = 20.0


class Choice(NamedTuple):
    term: Term | Literal["lead"] | None
    outlasts: frozenset[Term] = frozenset()


class Outlook(NamedTuple):
    me: str
    roster: Roster
    news: Mapping[str, News]  # From each member that answers, and from itself.
    lost_s: Mapping[str, float]  # For how long each that had answered has not.
    has_asked_all: bool


def choose(outlook: Outlook) -> Choice:
    me, news = outlook.me, outlook.news
    own = news[me].presence
    heads = {id_: term for id_, one in news.items() if (term := _led_by(id_, one.presence))}
    heads.pop(me, None)
    if term := _led_by(me, own):
        return _as_head(outlook, term, heads) if own.can_lead else Choice(None)
    if own.term and own.term.head in heads:
        return Choice(heads[own.term.head])
    if own.term and (lost_s := outlook.lost_s.get(own.term.head)) is not None:
        together = sum(abs(other - lost_s) <= GRACE_S for other in outlook.lost_s.values())
        if lost_s < (ALONE_GRACE_S if together > 1 and len(news) == 1 else GRACE_S):
            return Choice(own.term)
    if heads:
        return Choice(heads[max(heads, key=lambda head: _strength(outlook, head))])
    return Choice("lead" if outlook.has_asked_all and _first_free(outlook) == me else None)


def _led_by(member: str, presence: Presence) -> Term | None:
    return presence.term if presence.term and presence.term.head == member else None


def _as_head(outlook: Outlook, term: Term, rivals: Mapping[str, Term]) -> Choice:
    """Of two heads only the newer judges, or each might yield to the other."""
    outlasts = set()
    for rival, theirs in rivals.items():
        if (theirs.number, rival) > (term.number, outlook.me):
            if term in outlook.news[rival].presence.outlasts:
                return Choice(theirs)
        elif theirs in outlook.news[outlook.me].presence.outlasts:
            outlasts.add(theirs)
        elif _strength(outlook, rival) >= _strength(outlook, outlook.me):
            return Choice(theirs)
        else:
            outlasts.add(theirs)
    return Choice(term, frozenset(outlasts))


def _strength(outlook: Outlook, head: str) -> tuple[int, int, float]:
    """The side that serves more models, then the larger, then the one that was used last."""
    news = outlook.news[head]
    ready = sum(note.state == "ready" for note in news.presence.servers.values())
    followers = sum(other.presence.term == news.presence.term for other in outlook.news.values())
    return ready, followers, -news.idle_s


def _first_free(outlook: Outlook) -> str | None:
    """One that still reaches a head, which this member does not, will stay with it."""
    for member in outlook.roster.in_order:
        if (news := outlook.news.get(member.id)) and (its := news.presence).can_lead:
            head = its.term and its.term.head
            if head in outlook.news or head not in its.reaches:
                return member.id
    return None

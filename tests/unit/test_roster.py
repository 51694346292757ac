"""Copies of the roster agree once they have met, whatever each side did while apart."""

import random

import pytest

from cluster.runtime.membership.roster import Listing, Member, Roster, Secrets


def member(name):
    return Member(name, "", name, "10.0.0.1", 6379, {})


def listing(name, route="/", time=0.0):
    return Listing(name, name, route, {}, b"", "a", True, time, 25)


def rotated(roster, pin):
    return roster.with_secrets(Secrets(pin, "", "", "", frozenset(roster.removals)))


def cluster(names):
    roster = Roster(Secrets("0", "", "", "", frozenset()), {"a": member("a")}, frozenset("0"))
    for name in names[1:]:
        roster = roster.with_admitted(member(name))
    return roster


def names(roster):
    return "".join(one.id for one in roster.in_order)


def changed(roster, draw, label):
    """As one of its machines might change it."""
    someone, served = draw.choice(list(roster.members)), draw.choice([*roster.listings, "none"])
    return draw.choice(
        [
            roster.with_admitted(member(label)),
            roster.with_changed(someone, host=label),
            roster.with_removed(someone),
            rotated(roster, label) if roster.are_secrets_stale else roster,
            roster.with_listing(listing(label, draw.choice("/x"), draw.random())),
            roster.with_served(served, draw.randrange(1, 9)),
            roster.with_stopped(served, draw.randrange(3)),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_copies_agree_and_no_removal_or_stop_is_lost(seed):
    draw, copies = random.Random(seed), [cluster("abc")] * 4
    removed, stopped = set(), set()
    for step in range(60):
        one, other = draw.sample(range(4), 2)
        if draw.random() < 0.3:
            assert copies[one].merged(copies[other]) == copies[other].merged(copies[one])
            copies[one] = copies[one].merged(copies[other])
        else:
            copies[one] = changed(copies[one], draw, f"n{step}")
        removed |= copies[one].removals.keys()
        stopped |= copies[one].stopped.keys()
    for index in [*range(4)] * 2:
        copies[(index + 1) % 4] = copies[(index + 1) % 4].merged(copies[index])
    assert all(copy == copies[0] == copy.merged(copy) for copy in copies)
    assert not any(map(copies[0].is_member, removed))
    assert not stopped & copies[0].listings.keys()
    assert len({one.route for one in copies[0].listings.values()}) == len(copies[0].listings)


def test_who_came_in_with_a_void_token_is_no_member_after_the_merge():
    here = there = cluster("abc")
    here = rotated(here.with_removed("c"), "1").with_admitted(member("d"))
    there = there.with_admitted(member("e"))
    assert names(there) == "abce" and names(there.merged(here)) == "abd"


def test_removals_on_both_sides_call_for_secrets_that_neither_machine_has():
    here, there = (rotated(cluster("abcd").with_removed(gone), gone) for gone in "cd")
    assert not here.are_secrets_stale and here.merged(there).are_secrets_stale
    assert not rotated(here.merged(there), "new").merged(there).are_secrets_stale


def test_a_listing_that_replaced_another_wins_whatever_the_clocks_say():
    before = cluster("ab").with_listing(listing("old", time=9e9))
    after = before.with_stopped("old", 0).with_listing(listing("new", time=0))
    assert list(before.merged(after).listings) == ["new"]


def test_of_two_listings_made_apart_the_later_has_the_route():
    here = cluster("ab").with_listing(listing("early", time=1)).with_listing(listing("x", "/x"))
    there = cluster("ab").with_listing(listing("late", time=2))
    assert here.merged(there).listings.keys() == {"late", "x"}

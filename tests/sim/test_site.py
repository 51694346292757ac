"""Daemons, fronts and engines together. `site/simulation.py` has the checks."""

import asyncio
import logging
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from cluster.runtime.membership import election
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.roster import Roster
from serving.engines.client import Engines
from serving.engines.remote import RemoteEngine
from tests.sim.simulation import SimulationError, simulate
from tests.sim.site.faults import KINDS
from tests.sim.site.simulation import Site
from tests.sim.test_scenarios import in_virtual_time


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "stagecoach")


def test_faults_of_heads_networks_and_power_lose_no_token_and_end_in_one_cluster():
    counts = sum((simulate(seed, is_site=True) for seed in range(8)), Counter())
    reached = *KINDS, "streams resumed on another engine", "checks while faults last"
    assert [name for name in reached if counts[name] < 2] == []


@pytest.mark.slow
def test_a_seed_replays_exactly_in_any_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "benchmarks.simulate", "--seed=3", "--kinds=site"]
        options = {"env": os.environ | {"PYTHONHASHSEED": hash_seed}, "text": True}
        root = Path(__file__).parents[2]
        return subprocess.check_output(command, cwd=root, stderr=subprocess.STDOUT, **options)

    log = replay("1")
    assert log == replay("2") and log.count("FAULT") == 40 and "is the head" in log


async def three_machines():
    await (site := Site(0, count=3)).start()
    await site.settle()
    return site


def terms(site):
    return {computer.daemon.node.term for computer in site.running}


@in_virtual_time
async def test_the_next_member_takes_over_and_the_old_head_returns_as_a_member():
    site = await three_machines()
    site.computers[0].stop(has_power=False)
    await site.until_all_serve("without the head")
    [term] = terms(site)
    site.computers[0].boot()
    await site.settle()
    assert term.head == "m1" and terms(site) == {term}


@pytest.mark.parametrize("seconds", [1, 4, 12, 100])
@pytest.mark.parametrize("others", [slice(1), slice(2)], ids=["from the head", "from all"])
@in_virtual_time
async def test_a_member_that_is_cut_off_never_costs_the_others_their_head(seconds, others):
    site = await three_machines()
    before = terms(site)
    site.faults.cut(site.computers[2:], site.computers[others])
    site.faults.hold()
    await asyncio.sleep(seconds)
    if seconds == 100:
        await site.until_all_serve("while it is cut off")
    await site.settle()
    assert terms(site) == before


@in_virtual_time
async def test_a_member_whose_disk_is_full_still_takes_over():
    site = await three_machines()
    site.computers[1].is_disk_full = True
    node = site.computers[0].daemon.node
    node.update(node.roster.with_removed("m2"))
    await asyncio.sleep(20)
    site.computers[0].stop(has_power=False)
    await site.until_all_serve("without the head")
    assert [term.head for term in terms(site)] == ["m1"]


@in_virtual_time
async def test_the_last_member_leads_once_it_has_removed_a_head_whose_ray_it_never_joined():
    await (site := Site(0, count=2)).start()
    member = site.computers[1]
    member.rays_fail = 1
    member.daemon.duties.crash.set()
    await asyncio.sleep(6)
    member.rays_fail, node = 0, member.daemon.node
    site.computers[0].stop(has_power=False)
    node.update(node.roster.with_removed("m0"))
    await site.until_all_serve("alone")


def taken_but_not_kept(engines, outputs):
    return outputs


def merged_without_removals(roster, other, merged=Roster.merged):
    return replace(merged(roster, other), removals=roster.removals)


def merged_without_stops(roster, other, merged=Roster.merged):
    return merged(replace(roster, stopped={}), other)


def never_yielding(outlook, term, rivals):
    return election.Choice(term)


def first_in_order(outlook):
    return next(member.id for member in outlook.roster.in_order if member.id in outlook.news)


def first_always_leads(outlook, choose=election.choose):
    choice = choose(outlook)
    is_led = isinstance(choice.term, election.Term) and choice.term.head != outlook.me
    return election.Choice("lead") if is_led and first_in_order(outlook) == outlook.me else choice


# Each with the check that must catch it.
BUGS = {
    "a resumed stream starts over": (Engines, "_taken", taken_but_not_kept, "has changed"),
    "a lost engine's streams are not told": (RemoteEngine, "_fail", lambda *_: None, "not go on"),
    "a merge drops the other's removals": (
        Roster, "merged", merged_without_removals, "rosters differ|removal is lost|unremoved",
    ),
    "a merge drops its own stops": (Roster, "merged", merged_without_stops, "server is back"),
    "a removal changes no secret": (Node, "_is_outdated", lambda *_: False, "knows the secrets"),
    "no head yields": (election, "_as_head", never_yielding, "not one cluster"),
    "a member waits for one that follows a head": (
        election, "_first_free", first_in_order, "not go on while the faults last",
    ),
    "the first member takes the lead back": (
        election, "choose", first_always_leads, "flap|not one cluster|not go on",
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *patch, check = BUGS[bug]
    monkeypatch.setattr(*patch)
    failures = []
    for seed in range(40):  # Another check may catch it in an earlier seed.
        try:
            simulate(seed, is_site=True)
        except SimulationError as error:
            if re.search(rf"(?s)^seed {seed}: .*({check}).*--kinds site", str(error)):
                return
            failures.append(error)
    pytest.fail(f"no seed failed that check, and {len(failures)} failed others: {failures[:3]}")

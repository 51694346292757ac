"""A front's client and an engine's port, over simulated pipelines."""

import asyncio
from contextlib import aclosing

import pytest

from cluster.engine_client import Steering, Submission
from cluster.errors import ConfigError, GenerationError, PipelineError
from cluster.messages import Sampling
from serving.deploy.shutdown import Shutdown
from serving.engines.client import Engines, Whereabouts
from serving.engines.messages import Generate, Tokens
from tests.sim.test_scenarios import in_virtual_time, started
from tests.support.wires import Site, Sites

A, B = (Whereabouts(host, "pin", {0: 1}, True) for host in "ab")
LENGTH = 60


async def fronted(hosts="ab", **settings):
    sites = Sites({(host, 1): Site((await started(**settings))[1]) for host in hosts})
    engines = Engines(sites["a", 1].pipeline.settings, "/", sites.connect)
    engines.follow(A)
    await engines.available()
    return engines, sites, *sites.values()


def submission(id_):
    asked = [5, 6, 7], 3 + LENGTH, Sampling(), frozenset(), Steering(), None, (), None, "", 0
    return Submission(id_, *asked)


async def answer(engine, id_=1):
    tokens = []
    async with aclosing(engine.generate([submission(id_)])) as stream:
        async for outputs in stream:
            tokens += [output.sample.token_id for output in outputs]
            if outputs[-1].finish:
                break
    return tokens


async def midway(engines, site):
    asking = asyncio.create_task(answer(engines))
    while len(site.of_kind(Tokens)) < 5:
        await asyncio.sleep(0.001)
    assert not asking.done()
    return asking


@pytest.mark.parametrize("fault", ["dies", "silent", "yields", "secrets", "closes", "hiccup"])
@in_virtual_time
async def test_a_stream_goes_on_whatever_ends_its_engine(fault):
    engines, sites, first, second = await fronted()
    asking, expected, then = await midway(engines, first), answer(second.pipeline), B
    if fault == "dies":
        del sites["a", 1]
        first.hang_up()
    elif fault == "closes":
        first.pipeline.close("it makes way")
    elif fault == "secrets":
        first.is_silent, sites["a", 1], then = True, second, A._replace(pin="new")
    elif fault == "hiccup":  # The engine has the old submission still, under the same id.
        first.ends[0][0].inbox.put_nowait(None)
        first.ends[0][0].close, then = lambda: None, A
    first.is_silent |= fault == "silent"
    if fault in ("dies", "closes"):
        await asyncio.sleep(5)
        assert engines.status().state == "recovering" and "has ended" in engines.status().detail
    engines.follow(then)
    assert await asking == await expected
    [resumed] = (first if fault == "hiccup" else second).of_kind(Generate)[-1].whole()
    assert 0 < len(resumed.answered) < LENGTH and engines.status().state == "ready"


@in_virtual_time
async def test_a_step_is_one_message_and_an_idle_engine_sends_none():
    engines, _, site = await fronted("a", stages=1)
    await asyncio.gather(*(answer(engines, id_) for id_ in range(8)))
    assert len(site.of_kind(Tokens)) <= site.pipeline.describe()["steps"] < 2 * LENGTH
    await asyncio.sleep(1)
    site.carried.clear()
    engines.follow(A._replace(ports={}))  # The daemon's hiccup is not the engine's.
    await asyncio.sleep(30)
    assert not site.carried and engines.status() == site.pipeline.status()
    [replica] = await engines.look(with_trace=True)
    assert replica.describe()["steps"] == site.pipeline.describe()["steps"]
    assert replica.trace() == site.pipeline.trace()


@in_virtual_time
async def test_requests_wait_for_a_head_for_as_long_as_for_a_recovery():
    engines, _, _ = await fronted("a", recovery_wait=100)
    engines.follow(Whereabouts(None, "pin", {}, True, "the members are choosing a head"))
    waiting = [asyncio.create_task(one) for one in (engines.available(), answer(engines))]
    await asyncio.sleep(99)
    [replica] = await engines.look()
    assert not any(one.done() for one in waiting) and replica.describe()["state"] == "recovering"
    for one in waiting:
        with pytest.raises(PipelineError, match="head at a is gone; the members are choosing"):
            await asyncio.wait_for(one, 3)


@in_virtual_time
async def test_a_first_start_refuses_requests_and_another_models_engine_is_not_used():
    _, pipeline = await started()
    engines = Engines(pipeline.settings, "/", Sites({("a", 1): Site(pipeline, "/other")}).connect)
    engines.follow(A._replace(was_served=False))
    await asyncio.sleep(2)
    with pytest.raises(PipelineError, match=r"\(starting\): another model's engine"):
        await engines.available()


@in_virtual_time
async def test_a_request_that_ends_every_engine_is_given_up():
    engines, _, site = await fronted("a")
    site.pipeline.submit = lambda *_: site.hang_up()
    with pytest.raises(GenerationError, match="10 engines in turn"):
        await answer(engines)


@in_virtual_time
async def test_replicas_share_the_load_take_over_and_change_one_by_one():
    _, sites, first, second = await fronted(stages=2)
    sites["a", 2] = second
    engines = Engines(first.pipeline.settings.updated(replicas=2), "/", sites.connect)
    engines.follow(A._replace(ports={0: 1, 1: 2}))
    await asyncio.sleep(1)
    answers = await asyncio.gather(*(answer(engines, id_) for id_ in range(6)))
    assert [len(site.of_kind(Generate)) for site in (first, second)] == [3, 3]
    replicas = await engines.look()
    await replicas[1].repartition({"layers": [2, 4]})
    assert [replica.describe()["moves"] for replica in replicas] == [0, 1]
    with pytest.raises(ConfigError):
        await replicas[0].repartition({"layers": [2, 400]})
    first.carried.clear()
    asking = await midway(engines, first)
    first.pipeline.close()
    assert await asking == answers[0] and engines.status().state == "ready"


@in_virtual_time
async def test_an_engine_that_is_stopping_stays_for_a_fronts_last_requests():
    engines, _, site = await fronted("a")
    site.pipeline.stop_admitting("open requests have 25 s to finish")
    assert site.port.is_in_use()
    await asyncio.sleep(0.5)
    assert engines.status().state == "recovering"  # It has not heard that the listing has stopped.
    engines.stop_admitting("open requests have 25 s to finish")
    with pytest.raises(PipelineError, match="stopping"):
        await engines.available()
    await asyncio.sleep(10)
    assert site.port.is_in_use() and len(await answer(engines)) == LENGTH
    await Shutdown(engines).begin(0)
    await asyncio.sleep(0.1)
    assert not site.port.is_in_use()

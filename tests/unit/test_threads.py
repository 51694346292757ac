"""A request's blocking work queues by its cost, and ends when the request does."""

import asyncio
import random
import threading
import time

import pytest

from serving.core import threads
from serving.core.threads import HUGE, LARGE, checkpoint, costing, in_thread

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def cancel(tasks):
    """And wait until every lane is whole again."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await until(lambda: [lane._free for lane in threads._LANES] == [4, 2, 1])


def start(count, size, work):
    return [asyncio.create_task(in_thread(size, work, number)) for number in range(count)]


async def test_small_jobs_with_costly_steps_hold_up_no_other_and_end_with_their_requests():
    arrived, began, release = [], [], threading.Event()

    def seven_images(number):
        arrived.append(number)
        for _ in range(7):
            with costing(HUGE):
                began.append(number)
                release.wait(60)

    tasks = start(12, 100, seven_images)
    await until(lambda: len(arrived) == 12 and began)
    assert [await in_thread(size, str, "hi") for size in (2, LARGE)] == ["hi", "hi"]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    release.set()
    await cancel(tasks)
    assert len(began) == 1


async def test_a_job_of_one_costly_step_does_not_wait_for_all_of_another_s():
    order, release = [], threading.Event()

    def steps(name, count):
        for _ in range(count):
            with costing(HUGE):
                order.append(name)
                release.wait(60)

    many = asyncio.create_task(in_thread(1, steps, "many", 9))
    await until(lambda: order)
    one = asyncio.create_task(in_thread(1, steps, "one", 1))
    await until(lambda: threads._LANES[2]._waiting)
    release.set()
    await asyncio.gather(many, one)
    assert order == ["many", "one"] + ["many"] * 8


async def test_jobs_that_prove_costly_leave_the_lane_of_small_ones(monkeypatch):
    monkeypatch.setattr(threads, "_SIZE_PER_CPU_S", LARGE * 200)
    began = []

    def endless(number):
        began.append(number)
        while True:
            checkpoint()

    tasks = start(6, 1, endless)
    await until(lambda: len(began) == 6)
    assert await in_thread(2, str, "hi") == "hi"
    await cancel(tasks)


async def test_no_lane_is_overfull_or_loses_a_place_however_jobs_end():
    draw, inside, most = random.Random(0), [], []

    def work(number):
        for _ in range(number % 3):
            with costing(HUGE):
                inside.append(number)
                most.append(len(inside))
                time.sleep(0.0002)
                inside.remove(number)
                if number % 5 == 0:
                    raise ValueError(number)
        return number

    for size in 1, LARGE, HUGE:
        tasks = start(150, size, work)
        for task in draw.sample(tasks, 60):
            await asyncio.sleep(draw.random() / 2000)
            task.cancel()
        for number, result in enumerate(await asyncio.gather(*tasks, return_exceptions=True)):
            fails = number % 3 and number % 5 == 0
            assert tasks[number].cancelled() or repr(result) == repr(
                ValueError(number) if fails else number
            )
        await cancel(tasks)
    assert max(most) == 1

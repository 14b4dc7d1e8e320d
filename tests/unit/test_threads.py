"""Heavy work cannot fill the threads that others need, and ends when its caller leaves."""

import asyncio
import threading
from contextlib import suppress

import pytest

from gateway.core.checkpoint import checkpoint
from gateway.resources.cancelling import cancel_for_good
from gateway.resources.threads import Workshop
from tests.support.waiting import DEADLINE


class Endless:
    """Work that runs until it is abandoned."""

    def __init__(self):
        self.running = set()

    def __call__(self):
        self.running.add(threading.get_ident())
        try:
            while not threading.Event().wait(0.001):
                checkpoint()
        finally:
            self.running.remove(threading.get_ident())

    async def until_running(self, count):
        async with asyncio.timeout(DEADLINE):
            while len(self.running) != count:
                await asyncio.sleep(0.005)


@pytest.mark.parametrize(("heavy", "busy", "other"), [(100, 5, "other"), (4, 4, "greedy")])
async def test_quick_work_passes_heavy_work_which_ends_with_its_callers(heavy, busy, other):
    workshop, endless = Workshop(), Endless()
    tasks = [asyncio.create_task(workshop.lane("greedy").run(endless)) for _ in range(heavy)]
    try:
        await endless.until_running(busy)
        async with asyncio.timeout(DEADLINE):
            assert await workshop.lane(other).run(sum, [1, 2]) == 3
            assert await workshop.lane("greedy").run(sum, [2, 3], judges=True) == 5
            assert await workshop.lane(None).run(sum, [3, 4]) == 7
        assert len(endless.running) == busy
    finally:
        for task in tasks:
            task.cancel()
    await endless.until_running(0)
    again = [asyncio.create_task(workshop.lane("greedy").run(endless)) for _ in range(20)]
    try:
        await endless.until_running(5)  # so no turn was lost
    finally:
        for task in again:
            task.cancel()
    await endless.until_running(0)


async def test_a_caller_that_leaves_can_be_made_to_wait_for_its_thread():
    started, ended = threading.Event(), threading.Event()
    lane = Workshop().lane("key")
    task = asyncio.create_task(lane.run(lambda: started.set() or ended.wait(), outwait=True))
    try:
        await asyncio.to_thread(started.wait)
        task.cancel()
        assert not (await asyncio.wait([task], timeout=0.05))[0]
    finally:
        ended.set()
    await asyncio.wait([task], timeout=DEADLINE)
    assert task.cancelled()


async def test_a_task_that_loses_a_cancellation_is_ended_all_the_same():
    async def watch():
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.Future()

    task = asyncio.create_task(watch())
    await asyncio.sleep(0)
    cancel_for_good(task)
    await asyncio.wait([task], timeout=DEADLINE)
    assert task.cancelled()

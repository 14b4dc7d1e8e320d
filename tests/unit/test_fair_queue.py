"""Who gets the next place."""

import asyncio
import random
from collections import Counter

import pytest

from gateway.access import fair
from gateway.access.fair import FairQueue
from gateway.access.queue import RequestQueue, model_is_full
from gateway.config.settings import ModelOptions
from gateway.core.errors import GatewayError
from gateway.resources.turnstile import Turnstile


class Callers:
    """Callers of a queue, whose answers end when the test says so."""

    def __init__(self, queue):
        self.queue = queue
        self.running = []  # (key, place), in the order in which they started
        self.tasks = []

    async def call(self, key, count=1, priority=0, options=None):
        async def enter():
            share = self.queue.arrive(key, priority)
            place = self.queue.take(share) or await (
                self.queue.wait_briefly(share, options, model_is_full)
                if options
                else self.queue.wait(share)
            )
            self.running.append((key, place))

        self.tasks += [asyncio.create_task(enter()) for _ in range(count)]
        await asyncio.sleep(0)

    async def finish(self, tokens=100, which=0):
        key, place = self.running.pop(which)
        self.queue.leave(place, tokens(key) if callable(tokens) else tokens)
        await asyncio.sleep(0)
        return key

    def holding(self):
        return Counter(key for key, _ in self.running)


async def test_a_higher_priority_goes_first_whatever_it_has_used():
    callers = Callers(FairQueue(1))
    await callers.call("urgent", priority=1)
    await callers.call("batch", 3)
    await callers.call("urgent", 2, priority=1)
    order = [await callers.finish(10**6) for _ in range(6)]
    assert order == ["urgent"] * 3 + ["batch"] * 3


@pytest.mark.parametrize("arrivals", [("heavy", "light"), ("light", "heavy")])
async def test_among_equals_the_key_that_has_used_less_goes_first(arrivals):
    callers = Callers(FairQueue(1))
    await callers.call("heavy")
    await callers.finish(5000)
    await callers.call("third")
    for key in arrivals:
        await callers.call(key)
    assert [await callers.finish() for _ in range(3)] == ["third", "light", "heavy"]


@pytest.mark.parametrize("seed", range(20))
async def test_backlogged_keys_get_equal_tokens_whatever_their_sizes_and_past(seed):
    chance = random.Random(seed)
    places = chance.choice([1, 4, 16])
    sizes = {key: chance.choice([20, 100]) for key in "ab"}
    callers = Callers(FairQueue(places))
    for _ in range(chance.choice([0, 300])):  # a long time alone must not starve it later
        await callers.call("a")
        await callers.finish(sizes.get)
    await callers.call("a", 10 * places + 10)
    await callers.call("b", places + 1)
    used = Counter()
    for _ in range(1500):
        key = await callers.finish(sizes.get, chance.randrange(len(callers.running)))
        used[key] += sizes[key]
        await callers.call(key)
        assert callers.queue.held == places
    assert max(used.values()) / min(used.values()) < 1.2


async def test_a_key_makes_up_for_the_turns_that_it_spent_at_another_gateway():
    callers = Callers(FairQueue(2))
    await callers.call("many", 40)
    await callers.call("few")
    while await callers.finish() != "few":
        pass
    for _ in range(4):
        assert await callers.finish() == "many"
    await callers.call("few", 8)
    order = [await callers.finish() for _ in range(7)]
    assert order == ["many"] * 2 + ["few"] * 5


async def test_a_light_key_that_was_alone_does_not_wait_behind_a_new_flood():
    callers = Callers(FairQueue(4))
    for _ in range(100):
        await callers.call("light")
        await callers.finish()
    await callers.call("flood", 64)
    await callers.call("light")
    for _ in range(3):
        await callers.finish()
    assert callers.holding()["light"] == 1


async def test_the_last_eighth_is_kept_while_another_key_has_called_lately(monkeypatch):
    callers = Callers(FairQueue(23))
    await callers.call("other")
    await callers.finish()
    await callers.call("batch", 40)
    assert callers.holding() == {"batch": 21}
    await callers.call("other", 3)
    assert callers.holding() == {"batch": 21, "other": 2}
    for _ in range(3):
        await callers.finish(which=-1)
    assert callers.holding() == {"batch": 21}
    later = fair.monotonic() + 61
    monkeypatch.setattr(fair, "monotonic", lambda: later)
    await callers.finish()
    assert callers.holding() == {"batch": 23}


async def test_abandoning_answers_earns_no_advantage():
    callers = Callers(FairQueue(1))
    await callers.call("honest")
    await callers.finish()
    await callers.call("honest", 50)
    await callers.call("leaver", 50)
    turns = Counter()
    for _ in range(40):
        key, place = callers.running.pop()
        callers.queue.leave(place, *((100, True) if key == "honest" else (0, False)))
        turns[key] += 1
        await asyncio.sleep(0)
    assert abs(turns["honest"] - turns["leaver"]) <= 2


async def test_a_full_queue_makes_room_for_another_key():
    options = ModelOptions(max_queue=3, queue_timeout=60)
    callers = Callers(RequestQueue(1))
    await callers.call("flood", 5, options=options)
    await callers.call("other", options=options)
    await asyncio.sleep(0)
    refused = [one.done() and isinstance(one.exception(), GatewayError) for one in callers.tasks]
    assert refused == [False, False, False, True, True, False]
    assert [await callers.finish() for _ in range(4)] == ["flood", "other", "flood", "flood"]


@pytest.mark.parametrize("seed", range(20))
async def test_no_place_is_lost_whenever_callers_leave(seed):
    chance, callers = random.Random(seed), Callers(RequestQueue(3))
    options = ModelOptions(max_queue=5, queue_timeout=60)
    for _ in range(300):
        await callers.call(chance.choice("abc"), chance.randrange(3), chance.randrange(2), options)
        waiting = [task for task in callers.tasks if not task.done()]
        steps = [lambda: callers.queue.resize(chance.randrange(1, 5))]
        steps += [task.cancel for task in chance.sample(waiting, min(2, len(waiting)))]
        if callers.running:
            steps.append(lambda: callers.queue.leave(callers.running.pop()[1], 10))
        for step in chance.sample(steps, len(steps)):  # all in one turn of the event loop
            step()
    for task in callers.tasks:
        task.cancel()
    await asyncio.gather(*callers.tasks, return_exceptions=True)
    assert (callers.queue.held, callers.queue.waiting) == (len(callers.running), 0)


async def test_a_burst_passes_the_turnstile_in_order_and_over_many_turns():
    turnstile, passed, per_turn = Turnstile(), [], []

    async def enter(number):
        await turnstile.enter(100)
        passed.append(number)

    tasks = [asyncio.create_task(enter(number)) for number in range(200)]
    while not all(task.done() for task in tasks):
        before = len(passed)
        await asyncio.sleep(0)
        per_turn.append(len(passed) - before)
    assert passed == list(range(200)) and max(per_turn) == 16

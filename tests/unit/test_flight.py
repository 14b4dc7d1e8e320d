"""One generation, read by several requests at their own paces."""

import asyncio
import random
from contextlib import aclosing

import pytest

from gateway.core.errors import GatewayError, backend_error
from gateway.core.events import Delta, Finish, Token, fold
from gateway.core.messages import Text
from gateway.core.usage import UsageMeter
from gateway.pipeline.flight import Flight
from gateway.resources.memory import Holding, Memory


class Run:
    def __init__(self, count, max_bytes=10**6, choices=1, error=None):
        self.deltas = [Delta(n % choices, [Text(f"{n},")], [Token(f"{n},")]) for n in range(count)]
        self.deltas += [Delta(n, finish=Finish("eos", 1, 1)) for n in range(choices)]
        self.made = 0
        self.stored = None
        self.flight = Flight(True, max_bytes, UsageMeter(choices), Holding(Memory(), max_bytes))
        self.pump = self.flight.start(self._source(error), self._store)

    async def _source(self, error):
        for delta in self.deltas:
            await asyncio.sleep(0)
            if error and delta.finish:
                raise error
            self.made += 1
            yield delta

    async def _store(self, choices):
        self.stored = choices


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def read_all(deltas):
    return [delta async for delta in deltas]


@pytest.mark.parametrize("seed", range(40))
async def test_every_reader_gets_the_whole_answer_or_an_error(seed):
    chance = random.Random(seed)
    max_bytes = chance.choice([1, 5000, 20_000, 10**6])
    run = Run(300, max_bytes, choices=chance.choice([1, 3]))

    async def read(late, pace):
        await turns(late)
        if not run.flight.open:
            return None
        got = []
        try:
            async with aclosing(run.flight.read()) as deltas:
                async for delta in deltas:
                    got.append(delta)
                    await turns(chance.randint(0, pace))
        except GatewayError:
            assert max_bytes < 10**6
            for part, whole in zip(fold(got), fold(run.deltas), strict=False):
                assert whole.text.startswith(part.text)
            return None
        assert fold(got) == fold(run.deltas)
        return True

    plans = [(0, 5), *((chance.randint(0, 400), chance.choice([0, 3, 60])) for _ in range(5))]
    assert any(await asyncio.gather(*(read(*plan) for plan in plans)))
    await run.pump
    assert run.stored == (fold(run.deltas) if max_bytes == 10**6 else None)


async def test_it_runs_only_a_little_ahead_of_its_fastest_reader():
    run = Run(1000)
    async with aclosing(run.flight.read()) as slow:
        await anext(slow)
        await turns(2000)
        assert run.made < 40
        assert fold(await read_all(run.flight.read())) == fold(run.deltas)
        assert len(await read_all(slow)) < 40  # what waited for it was folded


async def test_a_stalled_reader_is_dropped_once_it_is_a_whole_buffer_behind():
    run = Run(1000, max_bytes=20_000)
    async with aclosing(run.flight.read()) as stalled:
        await anext(stalled)
        assert fold(await read_all(run.flight.read())) == fold(run.deltas)
        with pytest.raises(GatewayError, match="too far behind"):
            await anext(stalled)


async def test_a_lone_reader_is_never_dropped():
    run = Run(100, max_bytes=1)
    got = []
    async for delta in run.flight.read():
        got.append(delta)
        await turns(50)
    assert fold(got) == fold(run.deltas)


async def test_it_is_cancelled_when_its_last_reader_leaves():
    run = Run(1000)
    first, second = run.flight.read(), run.flight.read()
    await anext(first), await anext(second)
    await first.aclose()
    await turns(5)
    assert not run.pump.done()
    await second.aclose()
    await asyncio.wait([run.pump])
    assert run.pump.cancelled() and not run.flight.open and run.stored is None


async def test_each_reader_gets_an_error_of_its_own_and_nothing_is_stored():
    run = Run(100, error=backend_error("failed"))
    readers = (read_all(run.flight.read()) for _ in range(2))
    first, second = await asyncio.gather(*readers, return_exceptions=True)
    assert first.code == second.code == "backend_error" and first is not second
    assert run.stored is None

"""Runs the choices of a request side by side, and refuses an answer that is wholly empty."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas


async def merged(choice: Callable[[int], Deltas], count: int, at_once: int) -> Deltas:
    """The first failure ends them all."""
    queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(at_once)
    waiting = iter(range(count))

    async def work() -> None:
        try:
            for index in waiting:
                async with aclosing(choice(index)) as deltas:
                    async for delta in deltas:
                        await queue.put(delta)
        except Exception as error:  # raised again by the reader
            await queue.put(error)

    workers = [asyncio.create_task(work()) for _ in range(min(count, at_once))]
    try:
        while count:
            delta = await queue.get()
            if isinstance(delta, Exception):
                raise delta
            count -= delta.finish is not None
            yield delta
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


async def first_substance(deltas: Deltas, allow_empty: bool) -> list[Delta]:
    """Read up to the first delta that makes an answer, so that an early failure is a status."""
    held = []
    async for delta in deltas:
        held.append(delta)
        if delta.text or (delta.finish and not delta.finish.empty):
            return held
    if not allow_empty:
        raise GatewayError(
            "empty_output",
            "The model ended its answer without any text. Change the prompt, raise the "
            "temperature or the token limit, or set on_empty: allow for this model.",
        )
    for delta in held:
        if delta.finish:
            delta.finish.cacheable = False
    return held

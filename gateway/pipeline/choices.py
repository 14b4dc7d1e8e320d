"""Runs the choices of a request side by side, and refuses an answer that is wholly empty."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas, fold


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


async def until_substance(deltas: Deltas, allow_empty: bool) -> Deltas:
    """Read up to the first delta that makes an answer. Until then only thoughts are passed on.

    That keeps a stream's status open, so that an early failure is a real 4xx or 5xx.
    """
    held: list[Delta] = []
    async for delta in deltas:
        held.append(delta)
        if delta.text or delta.calls or (delta.finish and not delta.finish.empty):
            break
        if delta.reasoning and not delta.finish:
            own = [one for one in held if one.index == delta.index]
            held = [one for one in held if one.index != delta.index]
            yield fold(own)[0]
    else:
        if not allow_empty:
            raise GatewayError(
                "empty_output",
                "The model ended its answer without any text. Change the prompt, raise the "
                "temperature or the token limit, or set on_empty: allow for this model.",
            )
        for delta in held:
            if delta.finish:
                delta.finish.cacheable = False
    for delta in held:
        yield delta

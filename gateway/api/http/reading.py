"""Receives a request's JSON and has it read, within the memory budget."""

from collections.abc import Callable
from typing import TypeVar

from gateway.api.http.body import Marks, parse_json, survey
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.request import Json
from gateway.resources.threads import judge_in_thread, take_turn_to_judge

T = TypeVar("T")

_LIGHT_BYTES = 4 * 1024  # the turn that the router took covers this much
_MOST_INLINE_BYTES, _MOST_INLINE_VALUES = 256 * 1024, 8192


async def read_json(
    exchange: Exchange, settings: Settings, read: Callable[[Json], T], growth: int = 0
) -> T:
    """`read` validates the JSON. It may be run in a thread.

    A body that is slow to read leaves its memory, and `growth` times as much again, reserved for
    what is made of it. So it is refused before that work, and not after it.
    """
    body = await exchange.body()
    if len(body) > LARGE_BODY_BYTES:
        exchange.watch(heartbeats=False)
    if len(body) > _MOST_INLINE_BYTES:
        size, marks = await judge_in_thread(survey, body, settings)
    else:
        if len(body) > _LIGHT_BYTES:
            await take_turn_to_judge(len(body))
        size, marks = survey(body, settings)
    exchange.holding.add(size)
    if _is_quick(body, marks):
        return read(parse_json(body, settings, marks))

    def parse() -> T:
        payload = parse_json(body, settings, marks)
        checkpoint()
        return read(payload)

    exchange.is_heavy = True
    exchange.holding.add(growth * len(body))
    result = await judge_in_thread(parse)
    exchange.holding.put_aside((1 + growth) * len(body))
    return result


def _is_quick(body: bytes, marks: Marks | None) -> bool:
    """A long text costs little to read. It is the number of values that takes the time."""
    if marks is None or len(body) <= LARGE_BODY_BYTES:
        return True
    return len(body) <= _MOST_INLINE_BYTES and marks.brackets + marks.commas <= _MOST_INLINE_VALUES

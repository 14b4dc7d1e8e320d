"""Receives a request's JSON and has it read, within the memory budget."""

from collections.abc import Callable
from typing import TypeVar

from gateway.api.http.body import parse_json, survey
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.request import Json
from gateway.resources.threads import judge_in_thread, take_turn_to_judge

T = TypeVar("T")

_LIGHT_BYTES = 4 * 1024  # the turn that the router took covers this much
_SURVEYED_INLINE_BYTES = 256 * 1024


async def read_json(exchange: Exchange, settings: Settings, read: Callable[[Json], T]) -> T:
    """`read` validates the JSON. It may be run in a thread."""
    body = await exchange.body()
    if len(body) <= LARGE_BODY_BYTES:
        if len(body) > _LIGHT_BYTES:
            await take_turn_to_judge(len(body))
        size, marks = survey(body, settings)
        exchange.holding.add(size)
        return read(parse_json(body, settings, marks))

    def parse() -> T:
        payload = parse_json(body, settings, marks)
        checkpoint()
        return read(payload)

    exchange.watch(heartbeats=False)
    if len(body) <= _SURVEYED_INLINE_BYTES:
        size, marks = survey(body, settings)
    else:
        size, marks = await judge_in_thread(survey, body, settings)
    exchange.holding.add(size)
    result = await judge_in_thread(parse)
    exchange.holding.remove(len(body))
    return result

"""Receives a request's JSON and has it read, within the memory budget."""

from collections.abc import Callable
from typing import TypeVar

from gateway.api.http.body import parse_json, parsed_size
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.request import Json
from gateway.resources.threads import in_thread, take_turn

T = TypeVar("T")

_LIGHT_BYTES = 4 * 1024  # the turn that the router took covers this much
_SIZED_INLINE_BYTES = 256 * 1024


async def read_json(exchange: Exchange, settings: Settings, read: Callable[[Json], T]) -> T:
    """`read` validates the JSON. It may be run in a thread."""
    body = await exchange.body()
    if len(body) <= LARGE_BODY_BYTES:
        if len(body) > _LIGHT_BYTES:
            await take_turn(len(body))
        exchange.holding.add(parsed_size(body, settings))
        return read(parse_json(body, settings))

    def parse() -> T:
        payload = parse_json(body, settings)
        checkpoint()
        return read(payload)

    exchange.watch(heartbeats=False)
    exchange.holding.add(await _parsed_size(body, settings))
    result = await in_thread(parse)
    exchange.holding.remove(len(body))
    return result


async def _parsed_size(body: bytes, settings: Settings) -> int:
    if len(body) <= _SIZED_INLINE_BYTES:
        return parsed_size(body, settings)
    return await in_thread(parsed_size, body, settings)

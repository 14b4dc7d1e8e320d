"""Receives a request's JSON and has it read, within the memory budget."""

from collections.abc import Callable
from typing import TypeVar

from gateway.api.http.body import parse_json, parsed_size
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange
from gateway.config.settings import Settings
from gateway.core.checkpoint import checkpoint
from gateway.core.request import Json
from gateway.resources.threads import current_lane, in_thread

T = TypeVar("T")


async def read_json(exchange: Exchange, settings: Settings, read: Callable[[Json], T]) -> T:
    """`read` validates the JSON. It may be run in a thread."""
    body = await exchange.body()
    if len(body) <= LARGE_BODY_BYTES:
        exchange.holding.add(parsed_size(body, settings))
        if lane := current_lane.get():
            await lane.turnstile.enter(len(body))
        return read(parse_json(body, settings))

    def parse() -> T:
        payload = parse_json(body, settings)
        checkpoint()
        return read(payload)

    exchange.watch(heartbeats=False)
    exchange.holding.add(await in_thread(parsed_size, body, settings))
    result = await in_thread(parse)
    exchange.holding.remove(len(body))
    return result

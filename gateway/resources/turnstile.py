"""Spreads one key's work over turns of the event loop."""

import asyncio
from collections import deque

# Work is weighed in the bytes that it reads. Even starting a request has a cost.
_LEAST_WEIGHT = 4 * 1024
WHOLE_TURN = 64 * 1024
_TURNS_OF_REST = 3  # after a whole one. A token may take as many from its backend to its client


class Turnstile:
    """A turn runs all that is ready. So a thousand new requests would delay every other's token."""

    def __init__(self, turns_of_rest: int = _TURNS_OF_REST) -> None:
        self._turns_of_rest = turns_of_rest
        self._weight = 0  # of those that have passed in this turn
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()

    async def enter(self, size: int) -> None:
        weight = _LEAST_WEIGHT + size
        if not self._weight:
            asyncio.get_running_loop().call_soon(self._next_turn)
        if self._weight < WHOLE_TURN:
            self._weight += weight
        else:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append((turn, weight))
            await turn

    def _next_turn(self, rested: int = 0) -> None:
        if self._weight >= WHOLE_TURN and rested < self._turns_of_rest:
            asyncio.get_running_loop().call_soon(self._next_turn, rested + 1)
            return
        self._weight = 0
        while self._waiting and self._weight < WHOLE_TURN:
            turn, weight = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
                self._weight += weight
        if self._weight:
            asyncio.get_running_loop().call_soon(self._next_turn)

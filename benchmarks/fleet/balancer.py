"""The load balancer's part: it follows /readyz, and resends only what no gateway took."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import NoReturn

from benchmarks.client import Client, Failure, Reply, fetch
from benchmarks.lab import PATIENCE, Process
from benchmarks.load import Question

REFUSED, TURNED_AWAY = "Resent: connection refused", "Resent: 503 while shutting down"


class Balancer:
    def __init__(self, gateways: Sequence[Process]) -> None:
        self.resent = Counter({REFUSED: 0, TURNED_AWAY: 0})
        self._ready = {gateway.port: Client(gateway.port) for gateway in gateways}
        self._turns = itertools.count()

    async def follow(self, gateway: Process) -> NoReturn:
        while True:
            try:
                ready = (await fetch(gateway.port, "/readyz")).status == 200
            except ConnectionError:
                ready = False
            if ready:
                self._ready.setdefault(gateway.port, Client(gateway.port))
            elif client := self._ready.pop(gateway.port, None):
                client.close_idle()
            await asyncio.sleep(0.1)

    async def send(self, asked: Question) -> Reply:
        give_up = monotonic() + PATIENCE
        while monotonic() < give_up:
            if not (clients := list(self._ready.values())):
                raise Failure("no gateway is ready")
            try:
                reply = await clients[next(self._turns) % len(clients)].send(asked.path, asked.body)
            except ConnectionRefusedError:
                self.resent[REFUSED] += 1
                continue
            if not (reply.status == 503 and b"shutting down" in reply.body):
                return reply
            self.resent[TURNED_AWAY] += 1
        raise Failure("no gateway takes requests")

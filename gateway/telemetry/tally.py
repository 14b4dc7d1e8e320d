"""Adds up the changes to metrics within one turn of the event loop, and applies them together."""

import asyncio

from prometheus_client import Counter, Gauge


class Tally:
    """An update of a metric takes a lock, and costs many times as much as an addition."""

    def __init__(self) -> None:
        self._changes: dict[Counter | Gauge, int] = {}

    def add(self, metric: Counter | Gauge, amount: int) -> None:
        changes = self._changes
        if not changes:
            asyncio.get_running_loop().call_soon(self.apply)
        changes[metric] = changes.get(metric, 0) + amount

    def apply(self) -> None:
        changes, self._changes = self._changes, {}
        for metric, amount in changes.items():
            metric.inc(amount)

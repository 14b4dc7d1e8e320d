"""Adds up the changes to metrics, and applies them together before they are read."""

import asyncio

from prometheus_client import Counter, Gauge


class Tally:
    """An update of a metric takes a lock, and costs many times as much as an addition."""

    def __init__(self, is_shared: bool) -> None:
        """If another worker may be scraped for them, they are applied in each turn of the loop."""
        self._is_shared = is_shared
        self._changes: dict[Counter | Gauge, int] = {}

    def add(self, metric: Counter | Gauge, amount: int) -> None:
        changes = self._changes
        if self._is_shared and not changes:
            asyncio.get_running_loop().call_soon(self.apply)
        changes[metric] = changes.get(metric, 0) + amount

    def apply(self) -> None:
        changes, self._changes = self._changes, {}
        for metric, amount in changes.items():
            metric.inc(amount)

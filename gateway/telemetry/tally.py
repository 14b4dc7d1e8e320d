"""Adds up the changes to metrics, and applies them together before they are read."""

import asyncio
from collections import defaultdict

from prometheus_client import Counter, Gauge, Histogram

_MOST_OBSERVED = 128  # they take a fraction of a millisecond to apply


class Tally:
    """An update of a metric takes a lock, and costs many times as much as an addition."""

    def __init__(self, is_shared: bool) -> None:
        """If another worker may be scraped for them, they are applied in each turn of the loop."""
        self._is_shared = is_shared
        self._changes: defaultdict[Counter | Gauge, int] = defaultdict(int)
        self._observed: list[tuple[Histogram, float]] = []

    def add(self, metric: Counter | Gauge, amount: int) -> None:
        if self._is_shared and not self._changes:
            asyncio.get_running_loop().call_soon(self.apply)
        self._changes[metric] += amount

    def observe(self, metric: Histogram, value: float) -> None:
        """Many in a row cost less than the same number between other work."""
        if self._is_shared and not self._observed:
            asyncio.get_running_loop().call_soon(self.apply)
        self._observed.append((metric, value))
        if len(self._observed) >= _MOST_OBSERVED:
            self.apply()

    def apply(self) -> None:
        for metric, amount in self._changes.items():
            metric.inc(amount)
        for histogram, value in self._observed:
            histogram.observe(value)
        self._changes.clear()
        self._observed.clear()

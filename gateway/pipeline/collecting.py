"""Reads a whole answer."""

from gateway.core.events import Delta, Deltas, compact, fold

_FOLD_EVERY = 256  # deltas; folded, an answer takes a fraction of the memory


async def collect(deltas: Deltas) -> list[Delta]:
    """One delta per choice, in index order."""
    folded: list[Delta] = []
    latest: list[Delta] = []
    async for delta in deltas:
        latest.append(delta)
        if len(latest) == _FOLD_EVERY:
            folded += compact(latest)
            latest = []
    return fold(folded + latest)

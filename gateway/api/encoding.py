"""Long lists in a reply. One call of the encoder holds the GIL, so each is given only a slice."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import orjson

from gateway.core.checkpoint import checkpoint

T = TypeVar("T")

_SLICE = 256


def encoded_items(items: Sequence[T], shape: Callable[[T], object], at_once: int = _SLICE) -> bytes:
    """The JSON of each item's shape, with commas and without brackets."""
    slices = []
    for start in range(0, len(items), at_once):
        checkpoint()
        slices.append(orjson.dumps([*map(shape, items[start : start + at_once])])[1:-1])
    return b",".join(slices)


def as_list(runs: Iterable[bytes]) -> orjson.Fragment:
    """One list, of runs that `encoded_items` made."""
    return orjson.Fragment(b"[%s]" % b",".join(filter(None, runs)))


def listed(items: Sequence[T], shape: Callable[[T], object], at_once: int = _SLICE) -> object:
    """What encodes as the list of the items' shapes."""
    if len(items) <= at_once:
        return [*map(shape, items)]
    return as_list([encoded_items(items, shape, at_once)])

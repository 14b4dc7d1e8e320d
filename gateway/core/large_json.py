"""JSON of many megabytes, without a long stall or a large reservation of memory.

One call of a JSON library holds Python's lock to its end. To write, orjson also reserves ten or
more times the memory that it needs, and crashes the process if that is refused.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import orjson

from gateway.core.checkpoint import checkpoint

T = TypeVar("T")

LARGE_BYTES = 512 * 1024
_SLICE = 256  # items of a long list that are read or written in one call
_DEEPEST_SPLIT = 8  # each level scans all that is below it again
_MARK = re.compile(rb"\S")
_NOT_FLAT = re.compile(rb'["\[{]')

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


def loads(data: bytes) -> Any:
    """As `orjson.loads`, with the same errors."""
    if len(data) > LARGE_BYTES:
        try:
            return _in_pieces(memoryview(data), 0)
        except (ValueError, RecursionError):
            pass
    return orjson.loads(data)


def _in_pieces(data: memoryview, depth: int) -> Any:
    checkpoint()
    if len(data) <= LARGE_BYTES:
        return orjson.loads(data)
    kind = first[0] if (first := _MARK.search(data)) else b""
    if kind == b'"':
        return msgspec.json.decode(data)
    if kind == b"[" and depth and not _NOT_FLAT.search(data, 1):
        return _numbers(bytes(data[1:-1]))
    if kind == b"[" and depth < _DEEPEST_SPLIT:
        return _list(_items(data), depth + 1)
    if kind == b"{" and depth < _DEEPEST_SPLIT:
        return {
            name: _in_pieces(memoryview(one), depth + 1) for name, one in _members(data).items()
        }
    return orjson.loads(data)


def _list(items: list[msgspec.Raw], depth: int) -> list[Any]:
    """Small items are read many at a time."""
    values: list[Any] = []
    for start in range(0, len(items), _SLICE):
        some = items[start : start + _SLICE]
        if sum(map(len, some)) <= LARGE_BYTES:
            checkpoint()
            values += orjson.loads(b"[%s]" % b",".join(some))
        else:
            values += [_in_pieces(memoryview(one), depth) for one in some]
    return values


def _numbers(listed: bytes) -> list[Any]:
    """The inside of a list that is known to be valid."""
    values: list[Any] = []
    start = 0
    while start < len(listed):
        checkpoint()
        end = listed.find(b",", start + LARGE_BYTES // 8)
        end = len(listed) if end < 0 else end
        values += orjson.loads(b"[%s]" % listed[start:end])
        start = end + 1
    return values


def _fragment(value: object) -> msgspec.Raw:
    return msgspec.Raw(bytes(memoryview(orjson.dumps(value))))


# As `orjson.dumps`, except that an exponent has no plus sign.
dumps = msgspec.json.Encoder(enc_hook=_fragment).encode


def encoded(value: object) -> orjson.Fragment:
    """Stands for the value inside a larger one, whose objects then need not all exist at once."""
    checkpoint()
    return orjson.Fragment(dumps(value))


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

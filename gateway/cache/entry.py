"""The stored form of an answer: a JSON list with one folded `Delta` per choice."""

import orjson
from pydantic import TypeAdapter, ValidationError

from gateway.core.events import Delta

_entry = TypeAdapter(list[Delta])


def dump_entry(choices: list[Delta]) -> bytes:
    # orjson's result keeps its whole working buffer, many times the size of a short answer.
    return bytes(memoryview(orjson.dumps(choices)))


def load_entry(data: bytes, count: int) -> list[Delta] | None:
    """None unless it holds `count` finished choices."""
    try:
        choices = _entry.validate_json(data)
    except ValidationError:
        return None
    whole = all(choice.finish and choice.index == place for place, choice in enumerate(choices))
    return choices if whole and len(choices) == count else None

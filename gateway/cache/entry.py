"""The stored form of an answer: a JSON list with one folded `Delta` per choice."""

from msgspec import json

from gateway.core.events import Delta

_encoder, _decoder = json.Encoder(), json.Decoder(list[Delta])


def dump_entry(choices: list[Delta]) -> bytes:
    return _encoder.encode(choices)


def load_entry(data: bytes, count: int) -> list[Delta] | None:
    """None unless it holds `count` finished choices."""
    try:
        choices = _decoder.decode(data)
    except (ValueError, RecursionError):
        return None
    whole = all(choice.finish and choice.index == place for place, choice in enumerate(choices))
    return choices if whole and len(choices) == count else None

"""The stored form of an answer, version 1: a JSON list with one object for each choice."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, json

from gateway.core.events import Delta, Finish, Part, Token, ToolCallPart
from gateway.core.messages import Reasoning, Text

_Kind = Literal["reasoning", "text", "call"]
_KINDS: dict[type, _Kind] = {Reasoning: "reasoning", Text: "text", ToolCallPart: "call"}


class _StoredChoice(Struct, omit_defaults=True):
    index: int
    text: str = ""
    tokens: Sequence[Token] = ()
    finish: Finish | None = None
    echo: str = ""
    prefill: Sequence[Token] = ()
    reasoning: str = ""
    calls: Sequence[ToolCallPart] = ()
    # Each part's kind and length. Without it, the order is reasoning, text, calls.
    order: Sequence[tuple[_Kind, int]] = ()


_encoder, _decoder = json.Encoder(), json.Decoder(list[_StoredChoice])


def dump_entry(choices: list[Delta]) -> bytes:
    return _encoder.encode([_stored(choice) for choice in choices])


def load_entry(data: bytes, count: int) -> list[Delta] | None:
    """None unless it holds `count` finished choices."""
    try:
        choices = [_loaded(choice) for choice in _decoder.decode(data)]
    except (ValueError, RecursionError, IndexError):
        return None
    whole = all(choice.finish and choice.index == place for place, choice in enumerate(choices))
    return choices if whole and len(choices) == count else None


def _stored(choice: Delta) -> _StoredChoice:
    stored = _StoredChoice(
        choice.index, choice.text, choice.tokens, choice.finish, choice.echo, choice.prefill
    )
    if len(choice.parts) > bool(stored.text):
        stored.reasoning, stored.calls = choice.reasoning, choice.calls
        stored.order = [(_KINDS[type(part)], len(part.text)) for part in choice.parts]
    return stored


def _loaded(stored: _StoredChoice) -> Delta:
    parts = list(_in_stored_order(stored)) if stored.order else _in_usual_order(stored)
    return Delta(stored.index, parts, stored.tokens, stored.finish, stored.echo, stored.prefill)


def _in_usual_order(stored: _StoredChoice) -> list[Part]:
    parts: list[Part] = [Reasoning(stored.reasoning)] if stored.reasoning else []
    if stored.text:
        parts.append(Text(stored.text))
    parts += stored.calls
    return parts


def _in_stored_order(stored: _StoredChoice) -> Iterator[Part]:
    reasoning, text, calls = stored.reasoning, stored.text, list(stored.calls)
    for kind, length in stored.order:
        if kind == "reasoning":
            yield Reasoning(reasoning[:length])
            reasoning = reasoning[length:]
        elif kind == "text":
            yield Text(text[:length])
            text = text[length:]
        else:
            yield calls.pop(0)
